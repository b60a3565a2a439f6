"""Functions derived from other functions, each given as the way to make its graph for any input types."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from .._autodiff.cotangents import or_zero
from .._autodiff.cut import join
from .._autodiff.refusals import Blocked, Blocker
from .._autodiff.tangents import jvp
from .._batching import Batch, batch_nodes
from .._ir.dims import fresh_dim
from .._ir.graph import Graph, building, placeholder
from .._ir.types import Type
from ..errors import InputError

GraphMaker = Callable[[Sequence[Type]], Graph]


def pullback(function: GraphMaker, reached: Sequence[int], seeded: Sequence[int]) -> GraphMaker:
    """From the inputs and the gradients of the `seeded` outputs, to the gradients of the `reached` inputs.

    It repeats the forward pass: to a further derivative, saved values would be constants.
    """

    def make(types: Sequence[Type]) -> Graph:
        count = len(types) - len(seeded)
        joint = join(function(types[:count]), reached, seeded)
        # With static shapes, an input of which only the shape is read is no longer reached.
        found = dict(zip(joint.reached, joint.graph.outputs[joint.output_count :], strict=True))
        inputs = joint.graph.inputs + ([] if found else list(map(placeholder, types[count:])))
        with building(joint.graph.opsets):
            graph = Graph(inputs, [or_zero(found.get(position), inputs[position]) for position in reached])
        _refuse_redrawing(graph)
        return graph

    return make


def pushforward(function: GraphMaker, moved: Sequence[int], seeded: Sequence[int]) -> GraphMaker:
    """From the inputs and the tangents of the `moved` ones, to the tangents of the `seeded` outputs."""

    def make(types: Sequence[Type]) -> Graph:
        forward = function(types[: len(types) - len(moved)])
        wrt = [forward.inputs[position] for position in moved]
        with building(forward.opsets):
            values, push_forward = jvp([forward.outputs[position] for position in seeded], wrt)
            tangents = [placeholder(x.type) for x in wrt]
            graph = Graph([*forward.inputs, *tangents], list(map(or_zero, push_forward(tangents), values)))
        _refuse_redrawing(graph)
        return graph

    return make


def vectorised(function: GraphMaker, stacked: Collection[int], may_draw: bool) -> GraphMaker:
    """With a new first axis on the `stacked` inputs and on every output."""

    def make(types: Sequence[Type]) -> Graph:
        shapes = [type_.shape and type_.shape[position in stacked :] for position, type_ in enumerate(types)]
        example = function(list(map(Type.with_shape, types, shapes)))
        if not may_draw and any(node.is_random for node in example.nodes()):
            raise InputError("the model draws other random numbers for each example; pass randomness='different'")
        size = next((shape[0] for position in stacked if (shape := types[position].shape)), fresh_dim())
        stacks = {
            x: placeholder(x.type.with_shape(None if x.type.shape is None else (size, *x.shape)), x.name)
            for position, x in enumerate(example.inputs)
            if position in stacked
        }
        with building(example.opsets):
            batched = batch_nodes(Batch(next(iter(stacks.values()))), example.nodes(), stacks, example.outputs)
            return Graph([stacks.get(x, x) for x in example.inputs], list(map(batched.stack, example.outputs)))

    return make


def _refuse_redrawing(graph: Graph) -> None:
    reason = "not implemented: this derivative repeats the forward pass, and would draw its random numbers again"
    if origins := [node.blamed for node in graph.nodes() if node.is_random]:
        raise Blocked([Blocker(origin.node, origin.op_type, reason) for origin in origins])

"""Small random models, each with the same computation in torch."""

from contextlib import suppress

import numpy as np
import torch
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper
from torch.nn import functional

# Every model must serve all of these. "b" and "t" broadcast against "B" and "T" in some runs only.
SIZES = [{"B": 2, "T": 3, "b": 2, "t": 1}, {"B": 3, "T": 4, "b": 1, "t": 4}, {"B": 1, "T": 1, "b": 1, "t": 1}]
INPUT_SHAPES = [("B", "T", 4), ("b", "t", 4), ("B", "T", 1), ("t", 4), ("b", 1, 4), ("B", 4, "T"), (4, 4)]
WEIGHT_SHAPES = [(4, 4), (4,), (), (1, 4), (4, 1), (4, 3)]

UNARY = {
    "Abs": torch.abs,
    "Erf": torch.erf,
    "Gelu": functional.gelu,
    "Identity": torch.clone,
    "LeakyRelu": functional.leaky_relu,
    "Neg": torch.neg,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Softplus": functional.softplus,
    "Tanh": torch.tanh,
}
BINARY = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Max": torch.maximum, "MatMul": torch.matmul}
REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceMax": torch.amax,
    "ReduceLogSumExp": torch.logsumexp,
}


class RandomModel:
    """`runs` holds, for each entry of SIZES, every tensor by name as torch computes it."""

    def __init__(self, seed, steps=12):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers, self.runs = [], [], [{} for _ in SIZES]
        self.inputs = {f"x{i}": self.pick(INPUT_SHAPES) for i in range(3)}
        self.weights = [f"w{i}" for i in range(3)]
        for name, shape in self.inputs.items():
            for run, sizes in zip(self.runs, SIZES, strict=True):
                run[name] = torch.tensor(self.draw([sizes.get(dim, dim) for dim in shape]), requires_grad=True)
        for name in self.weights:
            array = self.draw(self.pick(WEIGHT_SHAPES))
            self.initializers.append(numpy_helper.from_array(array, name))
            for run in self.runs:
                run[name] = torch.tensor(array, requires_grad=True)
        while len(self.nodes) < steps:
            with suppress(RuntimeError, IndexError):  # torch rejects what does not fit
                self.pick(self.MOVES)(self, self.operand(), self.operand())
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [
            name for node in self.nodes for name in node.output if name not in read and name in self.runs[0]
        ]

    def pick(self, options):
        return list(options)[self.rng.integers(len(options))]

    def draw(self, shape):
        return np.asarray(self.rng.uniform(-1, 1, shape), np.float32)

    def operand(self):
        names = [name for name, value in self.runs[0].items() if value.is_floating_point()]
        return self.pick(names[-3:] if self.rng.random() < 0.4 else names)

    def axis(self, x):
        rank = self.runs[0][x].dim()
        if not rank:
            raise IndexError
        return int(self.rng.integers(-rank, rank))

    def constant(self, value, dtype=np.int64):
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def emit(self, op_type, function, operands, constants=(), **attrs):
        results = [function(*(run[name] for name in operands)) for run in self.runs]
        if any(y.dim() > 4 or not 0 < y.numel() <= 600 or y.float().abs().max() > 50 for y in results):
            raise RuntimeError
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, [*operands, *constants], [name], **attrs))
        for run, result in zip(self.runs, results, strict=True):
            run[name] = result
        return name

    def unary(self, a, _):
        self.emit(*self.pick(UNARY.items()), [a])

    def binary(self, a, b):
        self.emit(*self.pick(BINARY.items()), [a, b])

    def dense(self, a, b):
        product = self.emit("MatMul", torch.matmul, [a, self.pick(self.weights)])
        self.emit("Add", torch.add, [product, self.pick(self.weights)])

    def scaled(self, a, _):
        factor = self.pick([0.5, 1.0, -2.0])
        self.emit("Mul", lambda x: x * factor, [a], [self.constant(factor, np.float32)])

    def divide(self, a, b):
        self.emit("Div", torch.div, [a, self.emit("Exp", torch.exp, [self.emit("Tanh", torch.tanh, [b])])])

    def where(self, a, b):
        flags = self.emit("Greater", lambda x: x > 0.1, [self.operand()], [self.constant(0.1, np.float32)])
        self.emit("Where", torch.where, [flags, a, b])

    def reduce(self, a, _):
        (op_type, function), axis, keep = self.pick(REDUCTIONS.items()), self.axis(a), self.pick([0, 1])
        self.emit(op_type, lambda x: function(x, axis, bool(keep)), [a], [self.constant([axis])], keepdims=keep)

    def softmax(self, a, _):
        axis = self.axis(a)
        op_type, function = self.pick([("Softmax", torch.softmax), ("LogSoftmax", torch.log_softmax)])
        self.emit(op_type, lambda x: function(x, axis), [a], axis=axis)

    def transposed_product(self, a, b):
        perm = self.rng.permutation(self.runs[0][a].dim()).tolist()
        if perm:
            moved = self.emit("Transpose", lambda x: x.permute(perm), [a], perm=perm)
            self.emit("MatMul", torch.matmul, self.pick([[moved, b], [b, moved]]))

    def reshape(self, a, _):
        shape = self.pick([[-1], [-1, 4], [-1, 2, 2], [1, -1, 4]])
        self.emit("Reshape", lambda x: x.reshape(shape), [a], [self.constant(shape)])

    def expand(self, a, b):
        shape = self.emit("Shape", lambda x: torch.tensor(x.shape, dtype=torch.int64), [b])
        self.emit("Expand", lambda x, sizes: x * torch.ones(sizes.tolist()), [a, shape])

    def concat(self, a, b):
        axis = self.axis(a)
        self.emit("Concat", lambda *xs: torch.cat(xs, axis), [a, b], axis=axis)

    def slice(self, a, _):
        axis, start, end, step = self.axis(a), self.pick([0, 1, -2]), self.pick([2, -1, 99]), self.pick([1, 2])
        bounds = [self.constant([value]) for value in (start, end, axis, step)]
        self.emit("Slice", lambda x: x.movedim(axis, 0)[start:end:step].movedim(0, axis), [a], bounds)

    def gather(self, a, _):
        axis, indices = self.axis(a), self.rng.integers(-1, 1, self.pick([1, 4])).tolist()
        self.emit(
            "Gather", lambda x: x.movedim(axis, 0)[indices].movedim(0, axis), [a], [self.constant(indices)], axis=axis
        )

    def cumulate(self, a, _):
        axis = self.axis(a)
        self.emit("CumSum", lambda x: x.cumsum(axis), [a], [self.constant(axis)])

    def normalise(self, a, b):
        def function(x, scale):
            return functional.layer_norm(x, [4], scale, eps=0.1)

        vectors = [name for name, value in self.runs[0].items() if value.shape == (4,) and value.is_floating_point()]
        if vectors:
            self.emit("LayerNormalization", function, [a, self.pick(vectors)], epsilon=0.1)

    def einsum(self, a, b):
        equation = self.pick(["...i,...i->...", "...ij,...kj->...ik", "bij,bij->bj", "...i,ij->j..."])
        if equation.count("...") == 3 and self.runs[0][a].dim() != self.runs[0][b].dim():
            raise RuntimeError  # ONNX wants every ellipsis to stand for as many axes
        self.emit("Einsum", lambda *xs: torch.einsum(equation, *xs), [a, b], equation=equation)

    MOVES = (unary, unary, binary, binary, binary, dense, scaled, divide, where, reduce, softmax, transposed_product)
    MOVES += (reshape, expand, concat, slice, gather, cumulate, normalise, einsum)

    def onnx(self):
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in self.inputs.items()]
        outputs = [ValueInfoProto(name=name) for name in self.float_outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)

    @property
    def float_outputs(self):
        return [name for name in self.outputs if self.runs[0][name].is_floating_point()]

    def expected(self, run):
        """Gradients to feed in, and torch's for the inputs and weights."""
        outputs = [run[name] for name in self.float_outputs]
        seeds = [torch.tensor(self.draw(y.shape)) for y in outputs]
        variables = [run[name] for name in (*self.inputs, *self.weights)]
        return seeds, torch.autograd.grad(outputs, variables, seeds, materialize_grads=True, retain_graph=True)

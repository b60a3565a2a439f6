"""Following one axis of the inputs through a graph: where it lies in each value, and what mixes its entries.

The axis is usually the rows of a batch or the tokens of a sequence. An entry is one position on it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from . import traits
from .axis_labels import AxisLabels, axis_labels, is_uniform
from .dims import Dim, Shape, product, quotient, symbols_in
from .graph import Graph, Node, Value, ordered_nodes
from .rewriting import behind


class Place(NamedTuple):
    """`axis` is the followed one, merged with axes of `outer` elements before it and `inner` after it."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


class _Track(NamedTuple):
    """What is known of a value that depends on the followed axis."""

    place: Place | None = None
    mixed_by: Node | None = None
    stride: Dim | None = None  # it holds an entry's own number times this, as indices into a flat tensor do
    is_count: bool = False  # it holds sizes, and one of them may be the number of entries


_UNTOUCHED = _Track()
_MADE_TO_SIZE = frozenset({"ConstantOfShape", "Expand", "Range", "Tile"})
_SIZED = traits.RESHAPES | _MADE_TO_SIZE | {"Resize", "Slice"}


def follow(outputs: Iterable[Value], axes: Mapping[Value, int]) -> AxisFlow:
    """Follow the given axis of each of these values, as one axis, through the nodes that `outputs` need.

    Its size may be a symbol or a number. A size of 1 says too little: it fits between any two axes.
    """
    return AxisFlow(ordered_nodes(outputs, stop=axes), axes)


def exact_quotient(size: Dim, divisor: Dim) -> Dim | None:
    result = quotient([size], [divisor])
    return result if product([result, divisor]) == size else None


def reshaped(place: Place, count: Dim, before: Shape, after: Shape) -> Place | None:
    """Where an axis of `count` entries lies once a tensor is reshaped; None if it is cut up, or sizes are unknown."""
    ahead = product([*before[: place.axis], place.outer])
    behind = product([*before[place.axis + 1 :], place.inner])
    # Either side settles it, since the number of elements stays the same.
    for axis, size in enumerate(after):
        outer, inner = exact_quotient(ahead, product(after[:axis])), exact_quotient(behind, product(after[axis + 1 :]))
        if outer and (rest := exact_quotient(size, product([outer, count]))):
            return Place(axis, outer, rest)
        if inner and (rest := exact_quotient(size, product([inner, count]))):
            return Place(axis, rest, inner)
    return None


class AxisFlow:
    """It errs on one side only: what is not shown to keep the entries apart counts as mixing them.

    `mixers` holds each node that does not treat the entries apart, and whether that is certain. It is not for
    an unknown operator, nor where an entry's result depends only on its position or on how many there are.
    """

    def __init__(self, nodes: Sequence[Node], axes: Mapping[Value, int]) -> None:
        self.count: Dim = next((value.shape[axis] for value, axis in axes.items()), 1)
        self.mixers: dict[Node, bool] = {}
        self._tracks: dict[Value, _Track] = {}
        self._sizes: dict[Dim, Dim] = {}  # symbols that turned out to stand for a multiple of the count
        self._symbols = {symbol for value, axis in axes.items() for symbol in symbols_in(value.shape[axis])}
        self._outer: dict[Value, Value] = {}  # what a subgraph's input starts as
        for value, axis in axes.items():
            self._record(value, _Track(Place(axis % value.rank)))
        self._run(nodes)

    def place(self, value: Value) -> Place | None:
        """None if the value does not have the axis, or if that was lost on the way."""
        return self._track(value).place

    def mixed_by(self, value: Value) -> Node | None:
        """None if each entry's part of the value is what that entry gives alone; else the first node to blame."""
        track = self._track(value)
        return track.mixed_by or (value.node if track.stride is not None or track.is_count else None)

    def depends(self, value: Value) -> bool:
        return value in self._tracks

    def _track(self, value: Value | None) -> _Track:
        return self._tracks.get(value, _UNTOUCHED)  # type: ignore[arg-type]

    def _record(self, value: Value, track: _Track) -> None:
        if track == _UNTOUCHED:
            return
        self._tracks[value] = track
        if track.place is not None and value.type.shape and not isinstance(size := value.shape[track.place.axis], int):
            self._sizes.setdefault(size, product([track.place.outer, self.count, track.place.inner]))

    def _shape(self, value: Value) -> Shape:
        return tuple(self._sizes.get(size, size) for size in value.shape)

    def _run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if any(value in self._tracks for value in node.inputs):
                blamed = [by for value in node.inputs if (by := self._track(value).mixed_by)]
                first = None if node.kind in ("Shape", "Size") else min(blamed, key=lambda n: n.serial, default=None)
                for value, track in zip(node.outputs, self._step(node), strict=True):
                    self._record(value, track._replace(mixed_by=first) if first else track)

    def _mixes(self, node: Node, is_certain: bool = False, places: Sequence[Place | None] = ()) -> list[_Track]:
        self.mixers[node] = is_certain
        return [_Track(place, node) for place in places or [None] * len(node.outputs)]

    def _step(self, node: Node) -> list[_Track]:
        if node.kind in ("Shape", "Size"):
            return [self._sizes_of(node)]
        if node.subgraphs:
            return self._through_subgraphs(node)
        tracks = list(map(self._track, node.inputs))
        if node.kind == "CastLike":
            return tracks[:1]
        counts = [position for position, track in enumerate(tracks) if track.is_count]
        if all(track.place is None for track in tracks):
            return self._from_sizes(node) if counts else [_UNTOUCHED] * len(node.outputs)
        if not all(value.is_tensor for value in (*node.operands, *node.outputs)):
            return self._through_sequence(node, tracks)
        results = self._by_labels(node, tracks)
        takes_sizes = node.kind in _SIZED and 0 not in counts and self._keeps_other_sizes(node, results[0].place)
        if counts and not takes_sizes and results[0].stride is None and node not in self.mixers:
            return self._mixes(node, places=[track.place for track in results])
        return results

    # Sizes.

    def _may_be_count(self, size: Any) -> bool:
        if size is None or isinstance(size, int):
            return size is None
        return size in self._sizes or not symbols_in(size).isdisjoint(self._symbols)

    def _sizes_of(self, node: Node) -> _Track:
        track, content = self._track(node.inputs[0]), node.outputs[0].content
        if content is None or any(map(self._may_be_count, content.flat)):
            return _Track(is_count=True)
        # Where the axis was lost, any unknown size may be its own.
        return _Track(mixed_by=track.mixed_by) if track.place is None else _UNTOUCHED

    def _from_sizes(self, node: Node) -> list[_Track]:
        """A node that reads the number of entries, and no entry."""
        y = node.outputs[0]
        if node.kind in _MADE_TO_SIZE and y.content is None and y.type.shape is not None:
            shape = self._shape(y)
            axes = [axis for axis, size in enumerate(shape) if self._may_be_count(size)]
            inner = exact_quotient(shape[axes[0]], self.count) if len(axes) == 1 else None
            if node.kind == "Range":
                return [_Track(Place(0), stride=1)] if shape == (self.count,) else self._mixes(node)
            holds_count = len(node.inputs) > 1 and self._track(node.inputs[0]).is_count
            if inner is None or holds_count or not self._is_uniform(y, axes[0]):
                return self._mixes(node)
            return [_Track(Place(axes[0], 1, inner))]
        if y.content is not None and len(node.outputs) == 1:
            return [_Track(is_count=any(map(self._may_be_count, y.content.flat)))]
        return self._mixes(node) if y.is_float else [_Track(is_count=True)] * len(node.outputs)

    def _keeps_other_sizes(self, node: Node, place: Place | None) -> bool:
        """Whether the count, where a node takes it as a size, sets no axis but the followed one."""
        if node.kind in traits.RESHAPES:
            return True
        if place is None:
            return False
        sizes = [size for value in node.operands[1:] if self._track(value).is_count for size in _elements(value)]
        others = [size for axis, size in enumerate(self._shape(node.outputs[0])) if axis != place.axis]
        return not any(map(self._may_be_count, others)) and (node.kind != "Slice" or sizes == [self.count])

    # Operators on tensors.

    def _by_labels(self, node: Node, tracks: list[_Track]) -> list[_Track]:
        first, labels = tracks[0], axis_labels(node)
        if labels is None:
            x, y = node.inputs[0], node.outputs[0]
            if node.kind not in traits.RESHAPES or first.place is None or None in (x.type.shape, y.type.shape):
                return self._mixes(node)
            place = reshaped(first.place, self.count, self._shape(x), self._shape(y))
            return self._mixes(node) if place is None else [first._replace(place=place)]
        found: dict[int, tuple[Hashable, Dim, Dim]] = {}
        for position, (place, *_) in enumerate(tracks):
            own = labels.inputs[position] if position < len(labels.inputs) else None
            if place is not None and own is None:
                return self._mixes(node)
            if place is not None and own is not None:
                found[position] = (own[place.axis], place.outer, place.inner)
        if picks_own := self._picks_own_entries(node, tracks):
            del found[0]
        kept = [entry for entry in found.values() if entry[0] in labels.outputs[0]]
        label, outer, inner = (kept or list(found.values()))[0]
        places = [Place(list(own).index(label), outer, inner) if label in own else None for own in labels.outputs]
        if label in labels.along and (stacked := self._stacked(node, tracks)):
            return [_Track(stacked)]
        if not kept or label in labels.along or len(set(found.values())) > 1:
            is_moved = label in labels.along and node.kind in _RESIZING
            is_certain = node.kind not in _RESIZING and not node.op_type.startswith("Gather")
            return self._mixes(node, is_certain, [] if is_moved else places)
        stride = None if picks_own else self._stride(node, tracks)
        is_numbered = stride is None and not picks_own and any(track.stride is not None for track in tracks)
        if is_numbered or self._meets_a_table(node, labels, label, found):
            return self._mixes(node, places=places)
        return [_Track(place, stride=stride) for place in places]

    def _meets_a_table(self, node: Node, labels: AxisLabels, label: Hashable, found: Mapping[int, Any]) -> bool:
        """Whether an operand that no entry affects has another value for each position on the axis."""
        return any(
            not self._track(value).mixed_by and not self._is_uniform(value, list(own).index(label))
            for position, (value, own) in enumerate(zip(node.inputs, labels.inputs, strict=False))
            if value is not None and own and label in own and position not in found
        )

    def _is_uniform(self, value: Value, axis: int) -> bool:
        return is_uniform(value, axis, self._outer)

    def _stacked(self, node: Node, tracks: list[_Track]) -> Place | None:
        """Whole copies of the axis, one after the other."""
        first = tracks[0].place
        if first is None or any(track.stride is not None for track in tracks):
            return None
        if node.kind == "Concat" and all(track.place == first for track in tracks):
            return first._replace(outer=product([len(tracks), first.outer]))
        if node.kind == "Tile" and node.inputs[1].data is not None:
            return first._replace(outer=product([node.inputs[1].data[first.axis], first.outer]))
        return None

    # Indexing with each entry's own number, as in x[arange(n), i].

    def _stride(self, node: Node, tracks: list[_Track]) -> Dim | None:
        numbered = [position for position, track in enumerate(tracks) if track.stride is not None]
        if len(numbered) != 1 or node.outputs[0].is_float:
            return None
        stride: Any = tracks[numbered[0]].stride
        if node.kind == "Mul":
            factor = _elements(node.inputs[1 - numbered[0]])
            return product([stride, *factor]) if len(factor) == 1 and not self._may_be_count(factor[0]) else None
        return stride if node.kind in traits.REARRANGING | {"Add", "Cast", "Concat"} else None

    def _picks_own_entries(self, node: Node, tracks: list[_Track]) -> bool:
        """The rest of an index stays within one entry, or that entry could not have run alone."""
        if node.kind not in ("Gather", "GatherND") or (place := tracks[0].place) is None or tracks[0].stride:
            return False
        if place.outer != 1 or tracks[1].stride != place.inner or node.attrs.get("batch_dims"):
            return False
        if node.kind == "Gather":
            return node.attrs.get("axis", 0) % node.inputs[0].rank == place.axis
        indices = node.inputs[1]
        if indices.shape[-1] == 1:
            return place.axis == 0
        indices = behind(indices, ("Cast", "Identity"))
        parts = indices.node.inputs if indices.node is not None and indices.node.kind == "Concat" else ()
        is_by_axis = place.axis < len(parts) == indices.shape[-1] and all(part.shape[-1] == 1 for part in parts)
        return is_by_axis and self._track(parts[place.axis]).stride is not None

    # Sequences, whose place is that of each element, and subgraphs.

    def _through_sequence(self, node: Node, tracks: list[_Track]) -> list[_Track]:
        tensors = {"SequenceConstruct": len(tracks), "SequenceInsert": 2}.get(node.kind, 1)
        is_empty = node.kind == "SequenceInsert" and tracks[0] == _UNTOUCHED and _starts_empty(node.inputs[0])
        places = {track.place for track in tracks[is_empty:tensors]}
        is_plain = all(t == _UNTOUCHED for t in tracks[tensors:]) and all(t.stride is None for t in tracks)
        if len(places) > 1 or (place := places.pop()) is None or not is_plain:
            return self._mixes(node)
        if node.kind in ("SequenceLength", "OptionalHasElement"):
            return [_UNTOUCHED]
        if node.kind in ("SplitToSequence", "ConcatFromSequence"):
            tensor = node.inputs[0] if node.kind == "SplitToSequence" else node.outputs[0]
            axis = node.attrs.get("axis", 0)
            if axis < 0 and tensor.type.shape is None:
                return self._mixes(node)
            axis += len(tensor.type.shape or ()) * (axis < 0)
            if node.attrs.get("new_axis"):
                return [_Track(place._replace(axis=place.axis + (place.axis >= axis)))]
            drops = len(node.inputs) == 1 and not node.attrs.get("keepdims", 1) and place.axis > axis
            return self._mixes(node) if axis == place.axis else [_Track(place._replace(axis=place.axis - drops))]
        return [_Track(place)] if node.op_type in _HOLDING else self._mixes(node)

    def _inside(self, graph: Graph, tracks: Sequence[_Track]) -> list[_Track]:
        for node in graph.nodes():
            for value in node.outputs:
                self._tracks.pop(value, None)
        for value, track in zip(graph.inputs, tracks, strict=True):
            self._tracks.pop(value, None)
            self._record(value, track)
        self._run(graph.nodes())
        return list(map(self._track, graph.outputs))

    def _either(self, node: Node, options: Sequence[tuple[Value, _Track]]) -> _Track:
        """The track of a value that is one of the options."""
        tracks = [track for _, track in options if track != _UNTOUCHED]
        if not tracks:
            return _UNTOUCHED
        result = tracks[0]._replace(mixed_by=next((track.mixed_by for track in tracks if track.mixed_by), None))
        fits = all(track._replace(mixed_by=None) == result._replace(mixed_by=None) for track in tracks)
        for value, track in options:
            if track == _UNTOUCHED and result.place is not None:
                fits &= self._is_uniform(value, result.place.axis) if value.is_tensor else _starts_empty(value)
        return result if fits else _Track(mixed_by=result.mixed_by or self._mixes(node)[0].mixed_by)

    def _through_subgraphs(self, node: Node) -> list[_Track]:
        tracks = list(map(self._track, node.inputs))
        for graph in node.subgraphs:
            self._outer.update(zip(graph.inputs[::-1][: node.captures], node.inputs[::-1], strict=False))
        if node.body is not None:
            return self._inside(node.body, list(map(self._track, node.operands))[: len(node.body.inputs)])
        if node.kind == "If":
            branches = [zip(graph.outputs, self._inside(graph, tracks[1:]), strict=True) for graph in node.subgraphs]
            results = [self._either(node, options) for options in zip(*branches, strict=True)]
            is_steered = tracks[0] != _UNTOUCHED
        elif node.kind in ("Loop", "Scan"):
            results, is_steered = self._iterated(node, tracks)
        else:
            return self._mixes(node)
        return self._mixes(node, places=[track.place for track in results]) if is_steered else results

    def _iterated(self, node: Node, tracks: list[_Track]) -> tuple[list[_Track], bool]:
        """The tracks of a Loop's or a Scan's outputs, and whether the entries decide how often it runs."""
        body, is_loop = node.attrs["body"], node.kind == "Loop"
        end = len(tracks) - node.captures
        carried = range(2 * is_loop, end - node.attrs.get("num_scan_inputs", 0))
        inner, entrywise = [_UNTOUCHED] * carried.start + tracks[carried.start :], []
        for position, axis in zip(
            range(carried.stop, end), node.attrs.get("scan_input_axes") or [0] * end, strict=False
        ):
            if (place := tracks[position].place) is not None:
                axis %= node.inputs[position].rank
                inner[position] = tracks[position]._replace(place=place._replace(axis=place.axis - (place.axis > axis)))
                if place.axis == axis:
                    inner[position] = _UNTOUCHED
                    entrywise.append(tracks[position])
        if entrywise:  # one entry at a time: they meet only through a state, or through what all iterations read
            is_alone = not carried and len(entrywise) == end and all(track == _UNTOUCHED for track in tracks[end:])
            is_alone &= not any(node.attrs.get("scan_input_directions", ())) and not any(t.stride for t in entrywise)
            is_alone &= not any(node.attrs.get("scan_output_directions", ()))
            if not is_alone or len({track.place[1:] for track in entrywise if track.place}) > 1:
                return [_UNTOUCHED] * len(node.outputs), True
        # A state that starts the same for all entries is taken to stay so, until the entries reach it.
        self._outer.update((body.inputs[position], node.inputs[position]) for position in carried)
        while True:
            results = self._inside(body, inner)
            after = [
                self._either(node, [(node.inputs[position], inner[position]), (body.outputs[k], results[k])])
                for k, position in enumerate(carried, is_loop)
            ]
            if after == inner[carried.start : carried.stop]:
                unreached = [body.inputs[position] for position in carried if inner[position] == _UNTOUCHED]
                if not [self._outer.pop(value) for value in unreached if value in self._outer]:
                    break
            inner[carried.start : carried.stop] = after
        stacks = results[is_loop + len(carried) :]
        axes = node.attrs.get("scan_output_axes") or [0] * len(stacks)
        for k, (track, axis, value) in enumerate(zip(stacks, axes, node.outputs[len(carried) :], strict=True)):
            axis += value.rank if axis < 0 else 0
            if entrywise and entrywise[0].place:
                stacks[k] = _Track(entrywise[0].place._replace(axis=axis))
            elif track.place is not None:
                stacks[k] = track._replace(
                    place=track.place._replace(axis=track.place.axis + (track.place.axis >= axis))
                )
        return [*after, *stacks], is_loop and any(track != _UNTOUCHED for track in (*tracks[:2], results[0]))


# Acting along the followed axis, these leave no place for it.
_RESIZING = frozenset({"CenterCropPad", "Concat", "DFT", "Pad", "Resize", "Slice", "Split", "Tile", "TopK"})
_HOLDING = frozenset(
    {"Identity", "Optional", "OptionalGetElement", "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert"}
)


def _elements(value: Value) -> list[Any]:
    return [None] if value.content is None else value.content.reshape(-1).tolist()


def _starts_empty(sequence: Value) -> bool:
    """A body's own sequence has no maker; it is checked against the initial one where the iterations meet."""
    return sequence.node is None or sequence.node.kind == "SequenceEmpty"

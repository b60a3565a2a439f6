"""A file that was exported for training, as it computes under `.eval()`."""

from __future__ import annotations

from .._model.draft import Draft, remove
from .._model.source import Source
from .._model.uses import Uses
from .settling import settled


def in_evaluation_mode(source: Source) -> Source:
    """A Dropout that an input switches stays as it is."""
    draft = Draft(source)
    graph = Uses(Source(draft.proto, {}, False))
    switches, unread = graph.downstream(source.inputs), list[str]()
    for node in graph.nodes:
        proto = node.proto
        if node.op_type == "Dropout" and any(node.input[2:]) and node.input[2] not in switches:
            unread.append(proto.input.pop())
        elif node.op_type == "BatchNormalization" and len(proto.output) > 1:
            remove(proto.attribute, [item for item in proto.attribute if item.name == "training_mode"])
            for statistic, name in zip([*proto.input[3:]] * 2, proto.output[1:], strict=False):
                if name:
                    draft.add_node("Identity", [statistic], [name], node.scope)
                unread.append(name)
            del proto.output[1:]
    if not unread:
        return source
    draft.drop_unread(filter(None, unread))
    return settled(draft, source)

"""Checks for models that are written in ONNX's text syntax."""

import numpy as np
import onnx

from tests.models import parse

from .harness import check_model, check_tuned

CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "last": np.int64(-1),
    "first_axis": np.array([0]),
    "yes": np.True_,
    "half": np.float32(0.5),
}


def model_of(text, opset=18, **initializers):
    used = {name: value for name, value in CONSTANTS.items() if name in text}
    return parse(text, opset, **used, **initializers)


def check(model, second_order=True, **feeds):
    """First and second derivatives against differences, with the runtime's optimiser on and off."""
    model = model_of(model) if isinstance(model, str) else model
    derived, all_feeds = check_model(model, {name: np.asarray(value) for name, value in feeds.items()}, step=2e-3)
    check_tuned(model, derived, all_feeds)
    assert [opset.domain for opset in derived.opset_import] == [""]
    onnx.checker.check_model(derived, full_check=True)
    if second_order:
        onnx.checker.check_model(check_model(derived, all_feeds, step=2e-3, tolerance=2e-2)[0], full_check=True)
    return derived


def nodes_in(graph):
    """Every node, at any depth."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)

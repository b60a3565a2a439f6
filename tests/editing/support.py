"""What must hold of every edited model."""

import onnx

from tests.models import run


def checked_run(model, feeds):
    """The outputs in a plain session, once ONNX's full checker has passed the model."""
    proto = model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    return run(proto, feeds, optimise=True)


def opset(model):
    return next(item.version for item in model.to_proto().opset_import if not item.domain)


def operators(model):
    return [node.op_type for node in model.to_proto().graph.node]

"""Small helpers for making and running ONNX models in tests."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from ortbridge import ModelError
from ortbridge._runtime.session import require_opsets


def parse(text, opset=18, ir_version=9, domains=None, **initializers):
    """A model from ONNX's text syntax, with the keyword arrays as initializers."""
    opsets = ", ".join(f'"{domain}": {version}' for domain, version in {"": opset, **(domains or {})}.items())
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return model


def value_info(name, array, shape=None):
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, dtype, array.shape if shape is None else shape)


def session(model, optimise=False):
    """A plain InferenceSession, which owes nothing to ortbridge."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feeds, optimise=False):
    return session(model, optimise).run(None, feeds)


def randn(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def skip_unless_opset(opset):
    try:
        require_opsets({"": opset})
    except ModelError as error:
        pytest.skip(str(error))

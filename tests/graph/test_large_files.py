"""A large file's weights are read straight into their arrays."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from ortbridge import Model, ModelError
from tests.models import parse, randn


@pytest.fixture(scope="module")
def model():
    stored = {f"W{k}": randn(1024, 1024, seed=k) for k in range(5)}
    stored |= {"small": randn(3), "narrow": randn(128, 128).astype(ml_dtypes.bfloat16), "ids": np.arange(5000)}
    return parse("g (float[N,1024] X) => (float[N,1024] Y) { Y = MatMul(X, W0) }", **stored)


def test_it_is_held_once_and_comes_back_unchanged(model, tmp_path):
    (path := tmp_path / "large.onnx").write_bytes(model.SerializeToString())
    Model(path)  # for what it imports
    tracemalloc.start()
    loaded = Model(path)
    assert tracemalloc.get_traced_memory()[1] < 1.2 * path.stat().st_size
    tracemalloc.stop()
    assert loaded.to_proto() == model


@pytest.mark.parametrize("damage", [lambda data: data[: -(2**21)], lambda data: data[:-1], lambda data: b"\x0f" + data])
def test_damage_is_named(model, tmp_path, damage):
    (path := tmp_path / "large.onnx").write_bytes(damage(model.SerializeToString()))
    with pytest.raises(ModelError, match="truncated, damaged"):
        Model(path)

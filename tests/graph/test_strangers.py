"""Patterns met in files from other producers, rebuilt by hand."""

import numpy as np
import pytest

from ortbridge import trainable_weights
from tests.models import parse, randn

FREQUENCIES = np.float32([1, 0.1, 0.01, 0.001])
ANGLES = np.arange(3, dtype=np.float32)[:, None] * FREQUENCIES
POSITIONS = "p = Cast<to = 1>(P) "
ROTATE = " u = Mul(X, c) v = Mul(X, s) Y = Add(u, v)"
WAVES = " c = Cos(a) s = Sin(a)" + ROTATE
WINDOWS = np.float32([[0, 1, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1]])


def case(name, expected, nodes, **stored):
    model = parse(f"g (float[3, 4] X, int64[3, 1] P) => (float[3, 4] Y) {{ {nodes} }}", **stored)
    return pytest.param(model, expected.split(), id=name)


CASES = [
    case("rotary frequencies", "", POSITIONS + "a = Mul(p, f)" + WAVES, f=FREQUENCIES),
    case(
        "rotary frequencies in a product",
        "",
        POSITIONS + "q = Transpose(p) t = MatMul(f, q) a = Transpose(t)" + WAVES,
        f=FREQUENCIES[:, None],
    ),
    case("learned frequencies", "f", POSITIONS + "a = Mul(p, f)" + WAVES, f=np.float32([0.3, 1.2, 0.1, 0.7])),
    case("snake activation", "f", "a = Mul(X, f) s = Sin(a) Y = Add(X, s)", f=FREQUENCIES),
    case("rotary tables", "", ROTATE, c=np.cos(ANGLES), s=np.sin(ANGLES)),
    case("scaled rotary tables", "", ROTATE, c=1.2 * np.cos(ANGLES), s=1.2 * np.sin(ANGLES)),
    case(
        "rotary tables read by position",
        "",
        "i = Squeeze(P) c = Gather(k, i) s = Gather(z, i)" + ROTATE,
        k=np.cos(ANGLES),
        z=np.sin(ANGLES),
    ),
    case("gates of ones and zeros", "c s", ROTATE, c=np.ones((3, 4), "f"), s=np.zeros((3, 4), "f")),
    case("two scales", "c s", ROTATE, c=1 + np.abs(randn(3, 4)), s=np.sin(ANGLES)),
    case("mask of shifted windows", "", "Y = Add(X, m)", m=-100 * WINDOWS),
    case("finite padding mask", "", "Y = Add(X, m)", m=-1e4 * WINDOWS),
    case("Gemm without a bias, from JAX", "w", "Y = Gemm<beta = 0.0>(X, w, z)", w=randn(4, 4), z=np.float32(0)),
    case("Gemm with a fresh bias", "w b", "Y = Gemm(X, w, b)", w=randn(4, 4), b=np.float32([0])),
    case("large bias", "b", "Y = Add(X, b)", b=np.float32([0, -100, -250, 0])),
]


@pytest.mark.parametrize(("model", "expected"), CASES)
def test_default_weights(model, expected):
    assert list(trainable_weights(model)) == expected

"""Constants that look like weights, weights that look like constants, and their fresh or learned look-alikes."""

import warnings

import numpy as np
import pytest
import torch

import ortbridge
from ortbridge._model.roles import reasons
from ortbridge._model.source import Source
from ortbridge._model.weights import select_weights
from tests.graph.files import in_constant_nodes
from tests.models import parse, randn, run

W, V, POSITIVE = randn(4, 4), randn(4), np.abs(randn(4)) + 0.5
SAMPLES = np.arange(64)
HANN = np.hanning(65)[:64]
SPECTRUM = np.fft.fft(np.eye(64))[:33]
MEL = np.maximum(0, 1 - np.abs(SAMPLES[:, None] - np.geomspace(3, 50, 8)) / np.geomspace(2, 12, 8))
CONSTANT_Q = np.stack([np.hanning(64) ** (k + 1) * np.cos(0.5 * 1.3**k * SAMPLES) for k in range(6)])
BLUR = np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (4, 1, 1, 1))
GRID = np.stack(np.meshgrid(np.arange(4), np.arange(4))).reshape(1, 2, 16) + 0.5
PRIORS = np.repeat(np.abs(randn(4, 2)), 8, axis=0)


def case(title, expected, nodes, **stored):
    stored = {name: np.float32(value) for name, value in stored.items()}
    return pytest.param(parse(f"g (float[N, 4] X, float[N, 4] Z) => (Y) {{ {nodes} }}", **stored), expected, id=title)


def cases():
    layer, convolve = "h = MatMul(X, w) ", "h = Conv(X, k) Y = Conv(h, w)"
    for window, values in {"Hann": HANN, "no": 1, "symmetric Hamming": np.hamming(64)}.items():
        both = np.vstack([SPECTRUM.real, SPECTRUM.imag]) * values
        yield case(f"Fourier basis, {window} window", "w", convolve, k=both[:, None], w=W)
    yield case("sines alone", "w", convolve, k=(SPECTRUM.imag * HANN)[:, None], w=W)
    yield case("a whole Fourier matrix", "w", layer + "Y = MatMul(h, k)", w=W, k=np.fft.fft(np.eye(32)).real)
    yield case("learned filters", "k w", convolve, k=randn(66, 1, 64), w=W)
    shuffled = np.random.default_rng(0).permutation(SPECTRUM.real * HANN) + 0.01 * randn(33, 64)
    yield case("learned band passes", "k w", convolve, k=shuffled[:, None], w=W)
    yield case("constant-Q basis", "w", convolve, k=CONSTANT_Q[:, None], w=W)
    yield case("mel bands", "w", "h = MatMul(X, k) Y = MatMul(h, w)", k=MEL, w=W)
    cosines = np.cos(np.pi / 40 * (SAMPLES[:40, None] + 0.5) * SAMPLES[:13])
    yield case("cosine basis", "w", "h = MatMul(X, k) Y = MatMul(h, w)", k=cosines, w=W)
    angles = SAMPLES[:, None] * 100.0 ** -np.linspace(0, 1, 8)
    yield case("sinusoidal positions", "w", layer + "Y = Add(h, k)", w=W, k=np.hstack([np.sin(angles), np.cos(angles)]))
    yield case("window", "w", layer + "Y = Mul(h, k)", w=W, k=HANN)
    yield case("a basis's zero bias", "w", "h = Conv(X, k, b) Y = Conv(h, w)", k=CONSTANT_Q[:, None], b=[0] * 6, w=W)

    blur = "h = Conv(X, w) Y = Conv<group = 4>(h, k)"
    yield case("blur", "w", blur, w=W, k=BLUR)
    yield case("box blur", "w", blur, w=W, k=np.full((4, 1, 3, 3), 1 / 9))
    yield case("Sobel", "w", blur, w=W, k=np.outer([1, 2, 1], [1, 0, -1])[None, None])
    yield case("dense blur", "w", blur, w=W, k=np.eye(4)[:, :, None, None] * BLUR[0, 0])
    yield case("depthwise layer", "w k", blur, w=W, k=randn(4, 1, 3, 3))
    yield case("starts as the identity", "w k", blur, w=W, k=BLUR.max() == BLUR)
    for fresh in (0, 1, 1e-6):
        yield case(f"fresh kernel of {fresh}", "w k", blur, w=W, k=np.full((4, 1, 3, 3), fresh))
        yield case(f"fresh matrix of {fresh}", "w k", layer + "Y = MatMul(h, k)", w=W, k=np.full((16, 64), fresh))
        yield case(f"fresh scale of {fresh}", "w k", layer + "t = Tanh(h) Y = Mul(t, k)", w=W, k=np.full(16, fresh))
        yield case(f"fresh input scale of {fresh}", "k w", "h = Mul(X, k) Y = MatMul(h, w)", k=np.full(4, fresh), w=W)

    decode = layer + "s = Sigmoid(h) a = Add(s, grid) Y = Mul(a, k)"
    yield case("grid and strides", "w", decode, w=W, grid=GRID, k=np.repeat([8, 16], 8))
    yield case("grid and priors", "w", decode, w=W, grid=GRID, k=PRIORS)
    yield case("ramp", "w", layer + "p = Softmax(h) Y = MatMul(p, k)", w=W, k=np.linspace(-1, 1, 4))
    yield case("whole-numbered bias", "w b", layer + "Y = Add(h, b)", w=W, b=[1, 2, 3, 4])
    normalise = "q = Mul(h, h) v = ReduceMean(q) r = Sqrt(v) n = Div(h, r) s = Mul(n, g) "
    yield case("coarsely rounded scale", "w g", layer + normalise + "Y = Neg(s)", w=W, g=PRIORS.ravel())

    yield case("scaling", "w", "u = Mul(X, a) v = Add(u, b) Y = MatMul(v, w)", a=POSITIVE, b=V, w=W)
    yield case("scaling a logarithm", "w", "l = Log(X) u = Sub(l, b) v = Mul(u, a) Y = Gemm(v, w)", a=V, b=V, w=W)
    yield case("mean image", "w", "u = Sub(X, m) Y = MatMul(u, w)", m=W, w=W)
    yield case("scaling by a convolution", "w", "h = Conv(X, k, b) Y = Conv(h, w)", k=np.eye(4), b=V, w=W)
    yield case("to grey", "w", convolve, k=[0.299, 0.587, 0.114], w=W)
    yield case(
        "scaled features beside learned ones",
        "w v",
        layer + "u = Mul(Z, a) c = Concat<axis = 1>(h, u) Y = MatMul(c, v)",
        w=W,
        a=V,
        v=W,
    )
    yield case("learned positions", "p w", "u = Add(X, p) Y = MatMul(u, w)", p=W, w=W)
    yield case(
        "an elementwise first layer", "a b w", "u = Mul(X, a) v = Add(u, b) r = Relu(v) Y = MatMul(r, w)", a=V, b=V, w=W
    )
    yield case("nothing but a scale", "a", "Y = Mul(X, a)", a=V)
    yield case(
        "a normalisation first", "g b w", f"h = Identity(X) {normalise} t = Add(s, b) Y = MatMul(t, w)", g=V, b=V, w=W
    )

    statistics = {"w": W, "m": V, "v": POSITIVE, "e": 1e-3, "g": V, "b": V}
    inverse = "a = Add(v, e) s = Sqrt(a) r = Reciprocal(s) k = Mul(r, g) "
    keras = inverse + "d = Sub(h, m) p = Mul(d, k) Y = Add(p, b)"
    yield case("Keras's batch norm", "w g b", layer + keras, **statistics)
    yield case(
        "Keras's batch norm first",
        "w g b",
        "h = Identity(X) " + keras.replace("Y =", "y =") + " Y = MatMul(y, w)",
        **statistics,
    )
    frozen = inverse + "c = Mul(m, k) o = Sub(b, c) p = Mul(h, k) Y = Add(p, o)"
    yield case("a frozen batch norm", "w g b", layer + frozen, **statistics)
    divided = "a = Add(v, e) s = Sqrt(a) d = Sub(h, m) n = Div(d, s) p = Mul(n, g) Y = Add(p, b)"
    yield case("batch norm by division", "w g b", layer + divided, **statistics)
    yield case("a folded deviation", "w", layer + "d = Sub(h, m) Y = Div(d, v)", w=W, m=V, v=POSITIVE)
    yield case(
        "offset of a divisive normalisation", "w v", layer + "a = Add(h, v) s = Sqrt(a) Y = Div(X, s)", w=W, v=POSITIVE
    )
    yield case("1 + gamma", "w", layer + "k = Add(h, one) Y = Mul(Z, k)", w=W, one=1)
    yield case("hard swish", "w", layer + "k = Add(h, val_3) Y = Relu(k)", w=W, val_3=3)

    affine = layer + "t = Tanh(h) s = Mul(t, a) Y = Add(s, b)"
    yield case("learned numbers", "w a b", affine, w=W, a=[1.37], b=[0.42])
    yield case("fresh numbers", "w a b", affine, w=W, a=1, b=0)
    for number in (0.125, 0.2, 6, 1e-5, 32**-0.5, 8**-0.25, 384**0.5, 2 * np.pi, 1 / np.log(10), 0.044715, 1.702):
        yield case(f"the factor {number:.4g}", "w", layer + "Y = Mul(h, a)", w=W, a=number)
    loss = layer + "d = Sub(h, Z) q = Mul(d, d) m = ReduceMean(q) Y = Mul(m, loss_weight)"
    yield case("the share of a loss", "w", loss, w=W, loss_weight=0.3)
    yield case("a typed factor", "w", layer + "Y = Mul(h, val_2)", w=W, val_2=0.17)
    yield case("a folded factor", "w val_2", layer + "Y = Mul(h, val_2)", w=W, val_2=0.1734529)
    yield case("a named factor", "w gamma", layer + "Y = Mul(h, gamma)", w=W, gamma=0.1)
    yield case("strength of given noise", "w a", layer + "n = Mul(Z, a) Y = Add(h, n)", w=W, a=0.3)
    yield case(
        "strength of drawn noise", "w a", layer + "z = RandomNormalLike(h) n = Mul(z, a) Y = Add(h, n)", w=W, a=0.3
    )

    yield from blanks()
    yield from gates()

    scaled = "u = Mul(X, {}) v = Add(u, {}) Y = MatMul(v, w)"
    for scale, shift, expected in [
        ("layer_scale", "offset", "layer_scale offset w"),
        ("gamma_1", "offset", "gamma_1 offset w"),
        ("gain", "mean", "gain w"),
        ("scale", "offset", "w"),
        ("input_scale", "offset", "w"),
    ]:
        stored = {scale: V, shift: V, "w": W}
        yield case(f"{scale} and {shift} first", expected, scaled.format(scale, shift), **stored)

    plain = layer + "Y = BatchNormalization(h, running_var, running_mean, running_mean, running_var)"
    fresh = {"w": W, "running_var": np.ones(4), "running_mean": np.zeros(4)}
    yield case("stand-ins merged with statistics", "w", plain, **fresh)
    renamed = plain.replace("Y =", "n =") + " weight = Identity(running_var) Y = LayerNormalization(n, weight)"
    yield case("a fresh scale merged with a statistic", "w running_var", renamed, **fresh)


def blanks():
    """Tensors of one value. The first list of names is fixed in that place, and the second trains."""
    layer = "h = MatMul(X, w) "
    scores = layer + "t = Transpose(h) s = MatMul(h, t) "
    attend = scores + "a = Add(s, K) Y = Softmax(a)"
    for title, nodes, shape, fixed, learned in [
        ("added to scores", attend, (2, 1, 4, 4), "val_83 masked_fill expand", "table"),
        ("added to each head's scores", attend, (1, 2, 4, 4), "zeros", "val_83 unsqueeze"),
        ("given to Attention", layer + "Y = Attention(h, h, h, K)", (1, 1, 4, 4), "val_83", "table"),
        ("added to logits", layer + "a = Add(h, K) Y = Softmax(a)", (1, 4), "zeros_like_1", "val_3 constant b_0"),
        ("joined", layer + "c = Concat<axis = 0>(K, h) Y = Relu(c)", (1, 4), "val_3 new_zeros full_2", "token expand"),
        ("joined and multiplied", "c = Concat<axis = 0>(K, X) Y = MatMul(c, w)", (1, 1), "val_3 ones", "token"),
        ("joined to weights", "c = Concat<axis = 0>(K, w) Y = MatMul(X, c)", (1, 4), "zeros", "val_3"),
        ("a first state", layer + "s = Gemm(K, w) Y = Add(h, s)", (3, 4), "val_3 zeros", "state"),
        ("subtracted from", layer + "Y = Sub(K, h)", (3, 4), "val_3 zeros", "state"),
        ("filled in", layer + "m = Less(h, Z) Y = Where(m, K, h)", (3, 4), "val_3", "mask_token"),
        ("a matrix", layer + "Y = MatMul(h, K)", (4, 4), "ones", "val_3 permute"),
        ("a matrix on the left", layer + "Y = MatMul(K, h)", (4, 4), "ones", "val_3"),
        ("a factor of a matrix", "d = MatMul(K, w) m = Add(w, d) Y = MatMul(X, m)", (4, 4), "zeros", "val_3"),
        ("a convolution's bias", "Y = Conv(X, w, K)", (4,), "", "val_3"),
    ]:
        for name in [*fixed.split(), *learned.split()]:
            expected = f"w {name}" if name in learned.split() else "w"
            yield case(f"{name} {title}", expected, nodes.replace("K", name), w=W, **{name: np.zeros(shape)})
    added = layer + "Y = Add(h, linear_1)"
    yield case("a layer's folded result", "w", added, w=W, linear_1=np.tile(V, (3, 1)))
    yield case("folded learned queries", "w linear_1", added, w=W, linear_1=W)


def gates():
    divide = "Y = Div(h, K)"
    gate = {op: f"g = {op}(K) Y = Mul(h, g)" for op in ("Exp", "Tanh", "Sigmoid", "Softplus")}
    mix = "g = Sigmoid(K) o = CastLike(n, g) r = Sub(o, g) p = Mul(h, g) q = Mul(h, r) Y = Add(p, q)"
    for title, nodes, name, value, trains in [
        *((f"behind {op}", nodes, "gate", 0.3731, True) for op, nodes in gate.items()),
        ("fresh, behind Tanh", gate["Tanh"], "gate", 0, True),
        ("at its bound", gate["Exp"], "logit_scale", np.log(100), True),
        ("from a formula", gate["Exp"], "decay", -0.5, False),
        ("behind Exp", gate["Exp"], "val_3", 0.3731529, False),
        ("that mixes", "n = Constant<value_int = 1>() " + mix, "share", 0.3731, True),
        ("divides", divide, "temperature", 1.3731, True),
        ("divides behind Exp", "g = Exp(K) Y = Div(h, g)", "log_temperature", -1.3731, True),
        ("fresh, divides", divide, "temperature", 1, True),
        ("from a formula, divides", divide, "gain", 32**0.5, False),
        ("divides", divide, "target_std", 1.3731, False),
        ("divides", divide, "sqrt_1", 1.3731, False),
        ("quantises", "d = Div(h, K) Y = Round(d)", "step", 0.013731, False),
        ("divides a loss", "d = Sub(h, Z) m = ReduceMean(d) Y = Div(m, K)", "share", 1.3731, False),
    ]:
        nodes = "h = MatMul(X, w) " + nodes.replace("K", name)
        yield case(f"{name} {title}", f"w {name}" if trains else "w", nodes, w=W, **{name: value})


@pytest.mark.parametrize(("model", "expected"), list(cases()))
def test_what_counts_as_a_weight(model, expected):
    assert list(ortbridge.trainable_weights(model)) == expected.split()
    assert list(ortbridge.trainable_weights(in_constant_nodes(model))) == expected.split()


@pytest.mark.parametrize(
    "shape", [(4, 8), (8, 8), (5, 16), (16, 40), (8, 1, 3), (3, 1, 2, 2), (1, 1, 9), (8,), (16, 2)]
)
def test_random_weights_never_look_designed(shape):
    for seed in range(20):
        values = randn(*shape, seed=seed)
        stored = {"k": values, "p": np.abs(values), "t": values.astype(np.float16)}
        model = parse("g (float[N] X) => (Y) { a = Conv(X, k) b = MatMul(a, p) c = Relu(b) Y = Mul(c, t) }", **stored)
        assert list(ortbridge.trainable_weights(model)) == ["k", "p", "t"]


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = torch.nn.GRUCell(4, 5), torch.nn.BatchNorm1d(7, affine=False)
        self.head = torch.nn.Linear(7, 2)

    def forward(self, x):
        state = self.cell(x[:, 1], self.cell(x[:, 0]))
        return self.head(self.norm(torch.cat([torch.zeros(3, 2), state], 1)))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_zeros_and_ones_of_an_export_do_not_train(dynamo, tmp_path):
    network, path = Recurrent().eval(), str(tmp_path / "model.onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.randn(3, 2, 4),), path, dynamo=dynamo, verbose=False)
    assert set(ortbridge.trainable_weights(path)) == set(dict(network.named_parameters()))


def test_fixed_tensors_train_when_asked_for():
    source = Source.load(
        parse("g (float[N] X) => (Y) { h = Conv(X, w) Y = Conv(h, blur) }", w=W, blur=np.float32(BLUR))
    )
    assert "blur" in reasons(source)["blur"].text
    assert select_weights(source, "*") == ["w"]
    assert select_weights(source, "blur") == select_weights(source, "bl*") == ["blur"]


@pytest.mark.parametrize("step", ["MinMaxScaler", "PowerTransformer", "PCA"])
@pytest.mark.parametrize("last", ["LogisticRegression", "MLPClassifier"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_only_a_pipelines_estimator_trains(step, last):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import decomposition, linear_model, neural_network, pipeline, preprocessing

    known = vars(decomposition) | vars(linear_model) | vars(neural_network) | vars(preprocessing)
    x = randn(30, 4)
    fitted = pipeline.make_pipeline(known[step](), known[last](max_iter=2)).fit(x, x[:, 0] > 0)
    weights = ortbridge.trainable_weights(skl2onnx.to_onnx(fitted, x[:1], target_opset=18))
    assert len(weights) == (2 if last == "LogisticRegression" else 4)
    assert all("coefficient" in name or "intercepts" in name for name in weights)


def test_the_bias_of_an_integer_convolution_trains():
    model = parse(
        """g (float[1, 1, 3, 3] X) => (float[1, 2, 3, 3] Y)
        <uint8[2, 1, 1, 1] w = {50, 70}, int64[4] s = {1, 2, 1, 1}> {
            q, x_scale, zero = DynamicQuantizeLinear(X)  scale = Mul(x_scale, w_scale)  c = ConvInteger(q, w, zero)
            d = Div(bias, scale)  f = Floor(d)  i = Cast<to = 6>(f)  r = Reshape(i, s)
            a = Add(c, r)  u = Cast<to = 1>(a)  Y = Mul(u, scale)
        }""",
        w_scale=np.float32(0.01),
        bias=np.float32([0.3, -0.2]),
    )
    module, x, seed = ortbridge.OnnxModule(model), randn(1, 1, 3, 3), torch.tensor(randn(1, 2, 3, 3))
    y = module(torch.tensor(x))
    y.backward(seed)
    np.testing.assert_allclose(y.detach(), run(model, {"X": x})[0], rtol=1e-6)
    np.testing.assert_allclose(module.weights["bias"].grad, seed.sum((0, 2, 3)), rtol=1e-5)

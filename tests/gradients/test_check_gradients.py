import numpy as np
import pytest

from ortbridge import InputError, ModelError, UnsupportedOperatorError, _tuning, check_gradients, op, register_gradient
from ortbridge._ir.graph import Graph
from ortbridge._runtime.target import tuning_is_on
from tests.models import parse, randn


def network(activation="Tanh", dtype=np.float32, width=3):
    name = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    text = f"g ({name}[N,4] X) => ({name}[N,2] Y) {{ P = MatMul(X, W)\n H = {activation}(P)\n Y = MatMul(H, V) }}"
    return parse(text, W=randn(4, width, dtype=dtype) / 2, V=randn(width, 2, dtype=dtype))


def failure(model, *inputs, **options):
    with pytest.raises(AssertionError) as raised:
        check_gradients(model, *inputs, **options)
    return str(raised.value)


@pytest.mark.parametrize(("dtype", "error"), [(np.float16, 0.1), (np.float32, 0.01), (np.float64, 1e-4)])
@pytest.mark.parametrize("width", [3, 200])
def test_small_error_names_the_tensors_behind_it(dtype, error, width):
    model = network(dtype=dtype, width=width)
    check_gradients(model)
    register_gradient("Tanh")(lambda g, y, x: g * (1 - y * y) * (1 + error))
    message = failure(model)
    assert "in float64" in message
    assert ("'X'" in message, "'W'" in message, "'V'" in message) == (True, True, False)
    check_gradients(model, wrt="V")
    check_gradients(model, tolerance=3 * error)


def test_float32_where_there_is_no_float64_kernel():
    check_gradients(network("Atan"))
    register_gradient("Atan")(lambda g, y, x: g / (1 + x * x) * 1.02)
    assert "in float32" in failure(network("Atan"))


@pytest.mark.parametrize("activation", ["Tanh", "Atan"])
@pytest.mark.parametrize("rule", [lambda g, y, x: None, lambda g, y, x: g * np.nan, lambda g, y, x: g * np.inf])
def test_missing_and_non_finite_gradients_fail(activation, rule):
    register_gradient(activation)(rule)
    assert "'W'" in failure(network(activation))


def test_one_missing_element_of_a_large_tensor_is_found():
    keep = np.arange(500) != 123
    register_gradient("Sin")(lambda g, y, x: op.Where(keep, g * op.Cos(x), 0))
    assert "'X'" in failure(parse("g (float[500] X) => (float[500] Y) { Y = Sin(X) }"), elements=2)


def test_kink_allows_only_slopes_between_its_sides():
    model, x = parse("g (float[2] X) => (float[2] Y) { Y = Abs(X) }"), np.zeros(2)
    check_gradients(model, x)
    register_gradient("Abs")(lambda g, y, x: 1.5 * g)
    assert "'X' at [0]" in failure(model, x)


def test_made_up_ids_and_weights_in_constant_nodes():
    text = "g (int64[N] I) => (float[N,2] Y) { T = Constant<value=float[3,2]{1,2,3,4,5,6}>()\n E = Gather(T, I)\n"
    model = parse(text + "Y = Sin(E) }")
    check_gradients(model)
    register_gradient("Sin")(lambda g, y, x: g)
    assert "'T'" in failure(model)


def test_input_of_unknown_rank():
    model = network()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    check_gradients(model, [randn(2, 4)])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": randn(2, 4)}, "did you mean 'X'"),
        ({}, "'X' is missing"),
        ([randn(2, 4)] * 2, "got 2 array"),
        (randn(2, 5), "'X' must be float32 of shape"),
        (np.full((2, 4), "a"), "'X' must be float32"),
        (np.full((2, 4), np.nan), "hold NaN"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(InputError, match=message):
        check_gradients(network(), inputs)


def test_nothing_to_measure_is_not_a_pass():
    with pytest.raises(InputError, match="no derivative can be measured"):
        check_gradients(network(), randn(0, 4), wrt="X")
    with pytest.raises(ModelError, match="no float output"):
        check_gradients(parse("g (float[3] X) => (int64[1] Y) { Y = ArgMax(X) }"))
    with pytest.raises(ModelError, match="random"):
        check_gradients(parse("g (float[3] X) => (float[3] Y) { R = RandomNormalLike(X)\n Y = Add(X, R) }"))


def test_refusal_is_not_an_assertion():
    @register_gradient("Tanh")
    def refuse(g, y, x):
        raise NotImplementedError("on purpose")

    with pytest.raises(UnsupportedOperatorError, match="on purpose"):
        check_gradients(network())


def small_probabilities(layer, bias):
    text = f"g (float[2,2,4,4] X) => (Y) {{ P = {layer}(X, W)\n S = Add(P, B)\n Y = Sigmoid(S) }}"
    return parse(text, W=randn(*((1, 2, 1, 1) if layer == "Conv" else (4, 3))) * 0.3, B=np.float32(bias))


@pytest.mark.parametrize("layer", ["Conv", "MatMul"])
@pytest.mark.parametrize("bias", [-20, -16, -12, -8, 8, 12, 16])
def test_the_tails_of_a_sigmoid_raise_no_alarm(layer, bias):
    check_gradients(small_probabilities(layer, bias))


@pytest.mark.parametrize("layer", ["Conv", "MatMul"])
@pytest.mark.parametrize("bias", [-12, -8, 0])
def test_an_error_in_the_tail_of_a_sigmoid_is_found(layer, bias):
    register_gradient("Sigmoid")(lambda g, y, x: g * (y - y * y) * 1.05)
    assert "'X'" in failure(small_probabilities(layer, bias))


def test_terms_that_cancel_raise_no_alarm():
    """In float32, for Atan's sake. The outputs are near 1, but rounded as numbers near 1,000 are."""
    model = parse("g (float[6] X) => (Y) { A = Atan(X)\n U = Add(A, C)\n Y = Sub(U, C) }", C=np.float32(1000))
    check_gradients(model, wrt="X")
    register_gradient("Atan")(lambda g, y, x: g / (1 + x * x) * 1.05)
    assert "'X'" in failure(model, wrt="X")


@pytest.mark.parametrize(
    ("node", "constant"),
    [
        ("Conv<strides=[160]>(X, C)", randn(2, 1, 512)),
        ("Conv<dilations=[1500]>(X, C)", randn(2, 1, 3)),
        ("AveragePool<kernel_shape=[400], strides=[400]>(X)", 0),
        ('Pad<mode="reflect">(X, C)', [0, 0, 256, 0, 0, 256]),
        ("Gather<axis=2>(X, C)", [3, -700]),
        ("Reshape(X, C)", [-1, 1024]),
    ],
)
def test_made_up_inputs_are_long_enough(node, constant):
    check_gradients(parse(f"g (float[batch,1,samples] X) => (Y) {{ Y = {node} }}", C=constant), elements=2)


@pytest.mark.skipif(not tuning_is_on(), reason="there is no tuned graph")
def test_a_faulty_tuning_pass_is_found(monkeypatch):
    def scale_outputs(graph, target):
        return Graph(graph.inputs, [y * 1.05 for y in graph.outputs], graph.opsets)

    monkeypatch.setattr(_tuning, "BEFORE_GRADIENT", [scale_outputs])
    assert "'W', tuned as a module runs it, at" in failure(network())

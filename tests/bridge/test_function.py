import gc
import weakref

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch.testing import assert_close

import ortbridge
from ortbridge import InputError, ModelError, ProviderError, TorchOrtFactory, UnsupportedOperatorError
from ortbridge._runtime import native
from ortbridge.profiling import add_hook
from tests.models import parse, randn, run


def mlp(kind="float", dtype=np.float32):
    return parse(
        f"""mlp ({kind}[N, 3] x) => ({kind}[N, 2] y) {{
            a = MatMul(x, w)  b = Add(a, bias)  h = Tanh(b)  c = MatMul(h, v)  y = Sigmoid(c) }}""",
        w=randn(3, 4, dtype=dtype),
        bias=randn(4, dtype=dtype),
        v=randn(4, 2, dtype=dtype),
    )


def torch_mlp(x, w, bias, v):
    return torch.sigmoid(torch.tanh(x @ w + bias) @ v)


def leaf(*shape, seed=0, dtype=np.float32):
    return torch.tensor(randn(*shape, seed=seed, dtype=dtype), requires_grad=True)


def mlp_arguments(rows=5, seed=1, dtype=np.float32):
    return [leaf(*shape, seed=seed, dtype=dtype) for shape in ((rows, 3), (3, 4), (4,), (4, 2))]


def gradients(y, tensors, **options):
    return torch.autograd.grad((y * y).sum(), tensors, **options)


def assert_matches(function, reference, tensors):
    y, expected = function(*tensors), reference(*tensors)
    assert_close(y, expected)
    wanted = [t for t in tensors if t.requires_grad]
    assert_close(gradients(y, wanted), gradients(expected, wanted))


def function_of(model, *args, **kwargs):
    return TorchOrtFactory(model, *args, **kwargs).create_class().apply


@pytest.fixture(params=["tuned", "untuned"])
def apply(request, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_TUNING", str(int(request.param == "tuned")))
    return function_of(mlp())


def test_one_class_serves_every_batch_size(apply):
    for rows in [5, 1, 0, 3, 7, 3, 3, 3, 3, 1, 2]:
        assert_matches(apply, torch_mlp, mlp_arguments(rows))


def test_the_class_describes_itself():
    cls = TorchOrtFactory(mlp(), ["v", "w"], class_name="Mine").create_class(keep_models=True)
    assert issubclass(cls, torch.autograd.Function)
    assert (cls.__name__, cls.weight_names) == ("Mine", ["v", "w"])
    onnx.checker.check_model(cls._trained_onnx, full_check=True)
    assert [output.name for output in cls._trained_onnx.graph.output] == ["y", "v_grad", "w_grad"]
    x, w, _, v = mlp_arguments()
    assert_matches(cls.apply, lambda x, v, w: torch_mlp(x, w, torch.tensor(randn(4)), v), [x, v, w])


def test_many_weights_match_torch():
    terms = "  ".join(f"p{i} = MatMul(x, w{i})  s{i} = Sigmoid(p{i})  t{i + 1} = Add(t{i}, s{i})" for i in range(1, 20))
    weights = {f"w{i}": randn(3, 1, seed=i) for i in range(20)} | {"m": randn(1, 2), "b": randn(1, 2, seed=1)}
    model = parse(
        f"""g (float[N, 3] x) => (float[N, 2] y) {{
            p0 = MatMul(x, w0)  t1 = Sigmoid(p0)  {terms}  u = MatMul(t20, m)  y = Add(u, b) }}""",
        **weights,
    )
    tensors = [leaf(5, 3), *(torch.tensor(w, requires_grad=True) for w in weights.values())]
    y = function_of(model)(*tensors)
    x, *ws, m, b = tensors
    expected = sum(torch.sigmoid(x @ w) for w in ws) @ m + b
    assert_close(gradients(y, tensors), gradients(expected, tensors), rtol=1e-4, atol=1e-4)


def test_state_belongs_to_the_call(apply):
    calls = [mlp_arguments(rows, seed) for seed, rows in enumerate([5, 5, 2])]
    outputs = [apply(*tensors) for tensors in calls]
    apply(*mlp_arguments(seed=9))  # never followed by a backward pass
    for index in (1, 2, 0, 1):
        found = gradients(outputs[index], calls[index], retain_graph=True)
        assert_close(found, gradients(torch_mlp(*calls[index]), calls[index]))
    gradients(outputs[0], calls[0])
    with pytest.raises(RuntimeError, match="second time"):
        gradients(outputs[0], calls[0])


def test_the_forward_pass_is_not_repeated():
    model = parse("g (float[N] x) => (float[N] y) { r = RandomNormalLike(x)  y = Mul(x, r) }")
    x = torch.ones(50, requires_grad=True)
    y = function_of(model)(x)
    assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y.detach())
    with pytest.raises(UnsupportedOperatorError, match="RandomNormalLike"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_nothing_is_kept_under_no_grad(apply):
    tensors = mlp_arguments()
    with torch.no_grad():
        y = apply(*tensors)
    reference = weakref.ref(tensors.pop(0))
    gc.collect()
    assert y.grad_fn is None
    assert reference() is None


def test_editing_a_saved_tensor_raises(apply):
    for edit_output in (True, False):
        tensors = mlp_arguments()
        y = apply(*tensors)
        with torch.no_grad():
            (y if edit_output else tensors[1]).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_strided_and_negated_tensors(apply):
    _, *weights = mlp_arguments()
    base = leaf(3, 10)
    for x in (
        base.T,
        base.T[1::2],
        torch._neg_view(base.T.contiguous()),
        base[0, :3].expand(4, 3),
        base.view(-1, 3)[2:],
    ):
        y, expected = apply(x, *weights), torch_mlp(x, *weights)
        assert_close(y, expected)
        assert_close(*(torch.autograd.grad(z.sum(), base, retain_graph=True) for z in (y, expected)))


def test_scalars_integers_bools_and_unused_outputs():
    model = parse("""g (float[N] x, float s, int64[K] i, bool[N] m, float[2] unused) =>
        (float[K] y, bool[N] positive, float[N] root, int64[K] same) <float zero = {0}> {
        p = Mul(x, s)  q = Where(m, p, zero)  y = Gather(q, i)
        positive = Greater(x, zero)  root = Sqrt(x)  same = Identity(i) }""")
    x, s, unused = torch.tensor([0.0, -1.0, 4.0], requires_grad=True), leaf(), leaf(2)
    i, m = torch.tensor([2, 2, 0, 1]), torch.tensor([True, False, True])
    y, positive, root, same = function_of(model)(x, s, i, m, unused)
    assert positive.tolist() == [False, False, True]
    assert positive.dtype == torch.bool
    assert not positive.requires_grad
    assert same.data_ptr() != i.data_ptr()
    # The unused root has no finite derivative here, and must not spoil the rest.
    assert_close(gradients(y, [x, s], retain_graph=True), gradients((x * s * m)[i], [x, s]))
    assert torch.autograd.grad(root[2], [s, unused], allow_unused=True) == (None, None)


def test_gradients_never_share_memory():
    a, b = leaf(3), leaf(3, seed=1)
    function = function_of(parse("g (float[3] a, float[3] b) => (float[3] y, float[3] a) { y = Add(a, b) }"))
    for _ in range(2):
        y, same = function(a, b)
        y.sum().backward()
    assert same.data_ptr() != a.data_ptr()
    assert a.grad.tolist() == b.grad.tolist() == [2, 2, 2]


def test_a_named_dimension_may_turn_out_to_be_one():
    function = function_of(parse("g (float[N, M] a, float[N, M] b) => (float[N, M] y) { y = Mul(a, b) }"))
    for first, second in [((2, 3), (2, 3)), ((2, 3), (1, 3)), ((4, 1), (1, 2)), ((1, 1), (3, 2)), ((0, 2), (1, 2))]:
        assert_matches(function, torch.mul, [leaf(*first), leaf(*second, seed=1)])


def test_inputs_of_unknown_rank():
    function = function_of(parse("g (float[] x) => (float[] y) { y = MatMul(x, w) }", w=randn(3, 2)))
    for shape in [(3,), (2, 3), (2, 4, 3), (5, 3), (2, 1, 3)]:
        assert_matches(function, torch.matmul, [leaf(*shape), leaf(3, 2)])


def test_a_zero_derivative_is_zero_not_missing():
    x = leaf(3)
    function_of(parse("g (float[3] x) => (float[3] y) { y = Floor(x) }"))(x).sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_second_derivatives():
    function, tensors = function_of(mlp("double", np.float64)), mlp_arguments(2, dtype=np.float64)
    assert torch.autograd.gradcheck(function, tensors)
    assert torch.autograd.gradgradcheck(function, tensors)


def test_func_transforms(apply):
    x, *weights = (t.detach() for t in mlp_arguments())
    for transform in (
        lambda f: torch.func.jacrev(f, argnums=1)(x, *weights),
        lambda f: torch.func.vmap(torch.func.grad(lambda w, row: f(row[None], w, *weights[1:]).sum()), (None, 0))(
            weights[0], x
        ),
    ):
        assert_close(transform(apply), transform(torch_mlp))


@pytest.mark.skipif(not hasattr(ort.OrtValue, "from_dlpack"), reason="this runtime has no public DLPack API")
def test_the_public_api_path(monkeypatch):
    monkeypatch.setattr(native, "_Vector", None)
    assert_matches(function_of(mlp()), torch_mlp, mlp_arguments())


def test_what_would_lose_the_model_silently_is_refused():
    function, (x, *weights) = function_of(mlp()), mlp_arguments()
    with torch.no_grad(), pytest.raises(ortbridge.OrtBridgeError, match="trace"):
        torch.jit.trace(lambda x: function(x, *weights) + x.sum(), x)


def test_a_users_session_options_are_used_and_left_alone():
    options = ort.SessionOptions()
    model = parse("g (float[3, 3] a, float[3] v) => (float[3] y) { t = Transpose(a)  y = MatMul(t, v) }")
    assert_matches(function_of(model, sess_options=options), lambda a, v: a.T @ v, [leaf(3, 3), leaf(3)])
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL


def test_builds_grow_slowly_with_changing_shapes(apply):
    events = []
    handle = add_hook(events.append)
    try:
        for rows in np.random.default_rng(0).integers(1, 40, 400):
            apply(*mlp_arguments(rows))
    finally:
        handle.remove()
    assert 3 <= sum(event.name == "build" for event in events) <= 7


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(5, 4), r"input 'x' must have shape \[\?, 3\], but has \[5, 4\]"),
        (0, torch.zeros(5, 3, dtype=torch.float64), "input 'x' must be torch.float32, but is torch.float64"),
        (0, np.zeros((5, 3), np.float32), "input 'x' must be a torch.Tensor, not ndarray"),
        (0, torch.zeros(5, 3).to_sparse(), "input 'x' must be a dense tensor"),
        (2, torch.zeros(1), r"weight 'bias' must have shape \[4\]"),
        (2, torch.zeros(4, device="meta"), "weight 'bias' is on meta"),
    ],
)
def test_bad_arguments_are_named(warm, position, value, message):
    function, tensors = function_of(mlp()), [t.detach() for t in mlp_arguments()]
    if warm:
        function(*tensors)
    tensors[position] = value
    with pytest.raises(InputError, match=message):
        function(*tensors)


def test_bad_requests_are_named():
    with pytest.raises(InputError, match="expected 4 tensors"):
        function_of(mlp())(torch.zeros(5, 3))
    with pytest.raises(ModelError, match="did you mean 'bias'"):
        TorchOrtFactory(mlp(), ["bais"])
    with pytest.raises(ModelError, match="no tensor 'hh'; did you mean 'h'"):
        function_of(mlp(), output_names=["hh"])
    with pytest.raises(ProviderError, match="NoSuchExecutionProvider"):
        TorchOrtFactory(mlp(), providers=["NoSuchExecutionProvider"])
    with pytest.raises(ProviderError, match="unknown device 'tpu'"):
        TorchOrtFactory(mlp(), providers="tpu")


def test_a_size_fixed_at_export_names_its_node():
    model = parse("g (float[N, 124] x) => (float[N, 124] y) { r = Reshape(x, s)  y = Relu(r) }", s=np.array([1, 124]))
    model.graph.node[0].name = "flatten"
    module = ortbridge.OnnxModule(model)
    assert_close(module(torch.ones(1, 124)).numpy(), run(model, {"x": np.ones((1, 124), np.float32)})[0])
    for rows in (128, 64):
        with pytest.raises(InputError, match=r"'flatten' \(Reshape\).*cannot be reshaped"):
            module(torch.ones(rows, 124))


def test_every_blocking_node_is_listed():
    model = parse(
        "g (float[N, 3] x) => (float[N, 2] y) { a = MatMul(x, w)  b = mine.First(a)  y = mine.Second(b) }",
        domains={"mine": 1},
        w=randn(3, 2),
    )
    with pytest.raises(UnsupportedOperatorError, match=r"(?s)mine\.First.*mine\.Second.*register_gradient"):
        function_of(model)

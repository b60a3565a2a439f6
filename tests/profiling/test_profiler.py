import json
import os
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
import torch

import ortbridge
from ortbridge import InputError, ModelError, OnnxModule, _events
from ortbridge._model.protos import printable
from ortbridge._runtime.session import stand_ins
from ortbridge.profiling import Profiler, _ort_file, add_hook, profile_model
from tests.models import parse, randn
from tests.profiling.networks import AWKWARD_NAMES, awkwardly_named, mlp, named, recurrence, with_heavy_node


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


def train(module, steps=3, shape=(6, 4)):
    x = torch.from_numpy(randn(*shape))
    for _ in range(steps):
        module.zero_grad()
        y = module(x)
        y.sum().backward()
    return y


def fit(model, rows, features, **options):
    trainer = ortbridge.OrtGradientForwardBackwardOptimizer(model, random_state=0, **options)
    return lambda **data: trainer.fit(randn(rows, features), randn(rows, 1), **data)


def spans(profiler, tmp_path, **options):
    profiler.export_chrome_trace(tmp_path / "trace.json", **options)
    return [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]


def holds(outer, inner):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_a_hook_sees_each_phase_until_it_is_removed():
    module, seen = OnnxModule(mlp()), []
    handle = add_hook(seen.append)
    train(module, 2)
    handle.remove()
    handle.remove()
    train(module, 1)
    assert [(e.name, e.step) for e in seen] == [
        ("build", 0),
        *((name, step) for step in (0, 1) for name in ("bind", "forward", "bind", "backward")),
    ]
    assert all(a.start + a.duration <= b.start for a, b in zip(seen, seen[1:], strict=False))  # noqa: RUF007


@pytest.mark.parametrize("where", ["module", "fit"])
def test_a_heavy_node_is_the_slowest_in_both_directions(pandas, where):
    with Profiler(warmup=1) as profiler:
        if where == "module":
            train(OnnxModule(with_heavy_node()), 6, (2048, 1))
        else:
            fit(with_heavy_node(), 4096, 1, batch_size=2048, max_iter=3, learning_rate=1e-4)()
    slowest = profiler.operators(limit=1).set_index("direction")
    assert slowest.loc[["forward", "backward"], "node"].tolist() == ["heavy", "heavy"]
    assert slowest.loc["backward", "op_type"] == "MatMul"


def test_the_nodes_inside_a_fused_step_are_counted_in_four_directions(pandas):
    with Profiler() as profiler:
        fit(mlp(), 40, 4, batch_size=10, max_iter=3, learning_rate="Adam")(X_val=randn(5, 4), y_val=randn(5, 1))
    table, phases = profiler.operators(), profiler.show_profile_info().set_index("phase")
    assert {"forward", "backward", "loss", "update"} <= set(table.direction)
    assert table.set_index(["node", "direction"]).calls["tanh", "backward"] == 12
    assert phases.loc["step", "count"] == 12
    assert {"build", "data", "validation"} <= set(phases.index)


@pytest.mark.parametrize("where", ["module", "fit", "fit with steps long enough for a helper thread"])
def test_each_kernel_lies_inside_its_phase(where, tmp_path):
    with Profiler() as profiler:
        if where == "module":
            train(OnnxModule(mlp()))
        elif where == "fit":
            fit(mlp(), 35, 4, max_iter=2)()
        else:
            fit(with_heavy_node(), 1024, 1, batch_size=1024, max_iter=2)()
    events = spans(profiler, tmp_path)
    kernels = [event for event in events if event["cat"] == "kernel"]
    assert {"forward", "backward"} <= {kernel["args"]["direction"] for kernel in kernels}
    for kernel in kernels:
        (phase,) = [e for e in events if e["cat"] == "phase" and e["tid"] == kernel["tid"] and holds(e, kernel)]
        assert phase["name"].endswith(kernel["args"]["direction"] if where == "module" else ".step")


def test_results_are_unchanged_and_outlive_the_profiler():
    module = OnnxModule(mlp())
    expected = [train(module), *(p.grad for p in module.parameters())]
    with Profiler(python=True):
        during = [train(module), *(p.grad for p in module.parameters())]
        unfinished = module(torch.from_numpy(randn(6, 4)))
    module.zero_grad()
    unfinished.sum().backward()
    torch.testing.assert_close(during, expected, rtol=0, atol=0)
    torch.testing.assert_close([unfinished, *(p.grad for p in module.parameters())], expected, rtol=0, atol=0)


def test_a_profiled_fit_learns_the_same_weights():
    plain = fit(mlp(), 35, 4, max_iter=3)().get_state()
    with Profiler():
        profiled = fit(mlp(), 35, 4, max_iter=3)().get_state()
    np.testing.assert_equal(profiled, plain)


def test_an_exception_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    module = OnnxModule(mlp())
    with pytest.raises(InputError), Profiler(python=True) as profiler:
        train(module, 1)
        module(torch.ones(6, 5))
    assert not (stand_ins or _events.hooks or _events.watchers or os.listdir(tmp_path))
    assert "tanh" in str(profiler)
    before = str(profiler)
    train(module)
    assert str(profiler) == before


def test_iterations_count_from_the_start_of_the_block_and_warmup_drops_the_first(pandas):
    module = OnnxModule(mlp())
    train(module, 4)
    with Profiler(warmup=2) as profiler:
        train(module, 5)
    info = profiler.profile_info
    assert info[info.phase == "backward"].iteration.tolist() == [2, 3, 4]
    assert info[info.phase == "bind"].iteration.tolist() == [2, 2, 3, 3, 4, 4]
    assert set(profiler.operators().calls) == {3}
    table = profiler.show_profile_info().set_index("phase")
    forward = info[info.phase == "forward"].duration
    assert table.loc["forward", ["sum", "mean", "max"]].tolist() == pytest.approx(
        [forward.sum(), forward.mean(), forward.max()]
    )
    slowest = profiler.show_profile_info(per_iter=True, limit=1)
    sums = info.groupby(["iteration", "phase"]).duration.sum()
    assert slowest["sum"].tolist() == pytest.approx(sums.groupby("iteration").max().tolist())
    assert profiler.show_profile_info(sortby="phase").phase.tolist() == ["backward", "bind", "forward"]


def test_a_warmup_longer_than_the_block_leaves_empty_tables(pandas):
    with Profiler(warmup=9) as profiler:
        train(OnnxModule(mlp()), 1)
    assert profiler.operators().empty and profiler.show_profile_info().empty
    assert "after the warm-up" in str(profiler)


def test_the_parts_add_up_and_leave_out_the_profilers_own_loading(pandas, tmp_path):
    with Profiler() as profiler:
        train(OnnxModule(mlp()))
    events = spans(profiler, tmp_path)
    loading, phases = (sum(e["dur"] for e in events if e["cat"] == cat) / 1e6 for cat in ("profiler", "phase"))
    parts = profiler.breakdown().set_index("part").seconds
    assert loading > 0
    assert parts.sum() == pytest.approx(profiler.elapsed_time - loading, abs=1e-5)
    assert parts["kernels"] == pytest.approx(profiler.operators().dur.sum() / 1e6)
    assert profiler.profile_info.duration.sum() == pytest.approx(phases - loading, abs=1e-5)


def test_python_functions_are_listed_in_their_own_phase(pandas):
    def outer_work():
        with _events.phase("data", "mine"):
            inner_work()

    def inner_work():
        return sorted(range(10))

    with Profiler(operators=False, python=True) as profiler:
        for step in range(3):
            with _events.phase("step", "mine", step):
                outer_work()
    table = profiler.show_profile_info(detailed=True, limit=None)
    ours = table[table.function.str.endswith("_work")]
    assert sorted(zip(ours.phase, ours.function.str[-10:], ours.calls, strict=True)) == [
        ("data", "inner_work", 3),
        ("step", "outer_work", 3),
    ]
    assert len(profiler.show_profile_info(per_iter=True, detailed=True, limit=1)) == 6


def test_shapes_and_memory_are_given_on_request(pandas):
    profiler = profile_model(mlp(), dims={"N": 6}, repeat=2, profile_memory=True)
    row = profiler.operators().set_index("node").loc["tanh"]
    assert (row.input_shapes, row.output_shapes, row.output_bytes, row.calls) == ("float[6,8]", "float[6,8]", 192, 2)
    assert "input_shapes" not in profile_model(mlp(), record_shapes=False).operators()
    assert profiler.operators(by="op_type").set_index("op_type").calls["MatMul"] == 4


def test_a_loop_is_not_charged_for_its_body(pandas, tmp_path):
    profiler = profile_model(recurrence(), repeat=2)
    table, events = profiler.operators().set_index("node"), spans(profiler, tmp_path)
    assert (table.calls["loop"], table.calls["squash"]) == (2, 10)
    assert table.dur.sum() <= sum(event["dur"] for event in events if event["name"] == "loop")


def test_backward_kernels_in_a_loop_are_charged_to_the_nodes_of_its_body(pandas):
    table = profile_model(recurrence(), repeat=1, backward=True).operators()
    assert table.set_index(["node", "direction"]).calls["squash", "backward"] == 5


def test_kernels_that_the_runtime_inlines_are_charged_to_their_nodes(pandas):
    text = "g (float[3] x) => (float[3] y) { a = HardSwish(x) b = Tanh(a) c = Mish(b) d = Neg(c) y = HardSwish(d) }"
    table = profile_model(named(parse(text), "one", "Mul_3", "two", "neg", "three")).operators(by="kernel")
    assert {node: sorted(rows.kernel_type) for node, rows in table.groupby("node")} == {
        "one": ["HardSigmoid", "Mul"],
        "Mul_3": ["Tanh"],
        "two": ["Mul", "Softplus", "Tanh"],
        "neg": ["Neg"],
        "three": ["HardSigmoid", "Mul"],
    }


def test_casts_that_the_runtime_adds_are_charged_to_the_models_nodes(pandas):
    model = named(parse("g (float16[3] x) => (float16[3] y) { a = Erf(x) y = Sin(a) }"), "erf", "sin")
    assert set(profile_model(model).operators().node) == {"erf", "sin"}


def test_the_users_own_optimiser_and_options_are_respected(pandas):
    text = "g (float[1, 8, 9, 9] x) => (float[] y) { a = Conv(x, w) b = Relu(a) c = Conv(b, v) y = Tanh(c) }"
    model = named(parse(text, w=randn(8, 8, 3, 3), v=randn(8, 8, 2, 2)), "conv1", "relu", "conv2", "tanh")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    with Profiler() as profiler:
        train(OnnxModule(model, sess_options=options), 1, (1, 8, 9, 9))
    assert {"conv1", "conv2"} <= set(profiler.operators().node) <= {"conv1", "relu", "conv2", "tanh"}
    assert not options.enable_profiling


def test_threads_keep_their_own_phases(tmp_path):
    module, together = OnnxModule(mlp()), threading.Barrier(3, timeout=60)

    def work(_):
        together.wait()
        for _ in range(2):
            # Not through `.grad`: torch crashes if one thread clears it while another adds to it.
            torch.autograd.grad(module(torch.ones(6, 4)).sum(), list(module.parameters()))

    with Profiler(python=True) as profiler, ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    events = spans(profiler, tmp_path)
    kernels = [event for event in events if event["name"] == "tanh"]
    forward = [event for event in events if event["name"] == "OnnxModule.forward"]
    assert sorted(Counter(kernel["tid"] for kernel in kernels).values()) == [2, 2, 2]
    assert all(any(phase["tid"] == k["tid"] and holds(phase, k) for phase in forward) for k in kernels)


def test_kernels_merge_into_torchs_trace(tmp_path):
    module = OnnxModule(mlp())
    with Profiler() as profiler, torch.profiler.profile() as theirs:
        train(module, 2)
    theirs.export_chrome_trace(str(tmp_path / "torch.json"))
    events = spans(profiler, tmp_path, merge_with=tmp_path / "torch.json")
    ranges = [e for e in events if e["cat"] == "user_annotation" and e["name"] == "OnnxModule.forward"]
    kernels = [event for event in events if event["name"] == "tanh"]
    assert len(ranges) == len(kernels) == 2
    for outer, kernel in zip(sorted(ranges, key=lambda e: e["ts"]), kernels, strict=True):
        assert holds({"ts": outer["ts"] - 2000, "dur": outer["dur"] + 4000}, kernel)  # torch's clock is approximate


def test_awkward_names_stay_text(tmp_path):
    profiler = profile_model(awkwardly_named(), repeat=1, backward=True)
    events = [event for event in spans(profiler, tmp_path) if event["cat"] == "kernel"]
    for direction in ("forward", "backward"):
        assert {e["args"]["node"] for e in events if e["args"]["direction"] == direction} == set(AWKWARD_NAMES)
    assert all(event["name"].isprintable() for event in events)
    assert str(profiler).replace("\n", "").isprintable()


def test_tables_spell_out_control_characters(pandas):
    assert set(profile_model(awkwardly_named(), repeat=1).operators().node) == set(map(printable, AWKWARD_NAMES))


def test_reaching_the_event_limit_is_reported(monkeypatch):
    assert not profile_model(mlp()).truncated
    monkeypatch.setattr(_ort_file, "EVENT_LIMIT", 20)
    with pytest.warns(RuntimeWarning, match="event limit"):
        profiler = profile_model(mlp())
    assert profiler.truncated
    assert "event limit" in str(profiler)


@pytest.mark.slow
def test_the_runtimes_real_event_limit_is_noticed():
    model = parse(
        """g (float[T, 1] X, float[1] start) => (float[1] Y) {
            Y = Scan<num_scan_inputs=1, body=step (float[1] h, float[1] x) => (float[1] o) { o = Add(h, x) }>(start, X)
        }"""
    )
    with pytest.warns(RuntimeWarning, match="event limit"):
        assert profile_model(model, dims={"T": 510_000}, repeat=1, warmup=0, record_shapes=False).truncated


@pytest.mark.parametrize("inputs", [randn(3, 4), [randn(3, 4, dtype=np.float64)], {"X": torch.ones(3, 4)}])
def test_profile_model_takes_the_users_inputs(pandas, inputs):
    assert profile_model(mlp(), inputs, repeat=1).operators().set_index("node").output_shapes["last"] == "float[3,1]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"x": randn(3, 4)}}, "did you mean 'X'"),
        ({"inputs": {}}, "missing"),
        ({"inputs": randn(3, 5)}, r"shape \[\?, 4\]"),
        ({"inputs": np.full((3, 4), "a")}, "must be float32"),
        ({"inputs": randn(3, 4), "dims": {"N": 2}}, "cannot be combined"),
        ({"repeat": 0}, "at least 1"),
        ({"warmup": 0.5}, "whole number"),
    ],
)
def test_profile_model_refuses_what_does_not_fit(options, message):
    with pytest.raises(InputError, match=message):
        profile_model(mlp(), **options)


def test_a_backward_pass_needs_something_to_differentiate():
    with pytest.raises(ModelError, match="no backward pass"):
        profile_model(parse("g (int64[2] x) => (int64[2] y) { y = Neg(x) }"), backward=True)


def test_a_type_that_numpy_lacks_gets_a_way_out():
    with pytest.raises(ModelError, match=r"'x' holds bfloat16.*OnnxModule"):
        profile_model(parse("g (bfloat16[2] x) => (float[2] y) { y = Cast<to=1>(x) }"))


def test_misuse_is_explained():
    with Profiler() as profiler:
        with pytest.raises(InputError, match="already running"), Profiler():
            pass
        with pytest.raises(InputError, match="after its `with` block"):
            profiler.operators()
    for call, message in [
        (lambda: profiler.show_profile_info(detailed=True), "python=True"),
        (lambda: profiler.show_profile_info(sortby="speed"), "the columns are"),
        (lambda: profiler.operators(by="layer"), "by must be"),
        (lambda: profiler.export_chrome_trace("unused.json", merge_with=__file__), "cannot read the trace"),
        (lambda: Profiler(operators=False, record_shapes=True), "operators=True"),
        (lambda: add_hook(None), "a hook is a function"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert not (stand_ins or _events.hooks)

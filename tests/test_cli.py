import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortbridge._cli import main
from ortbridge._runtime import installation
from tests.models import parse, randn, run
from tests.profiling.networks import AWKWARD_NAMES, awkwardly_named, mlp, named

ROOT = Path(__file__).parent.parent


def blocked():
    text = "g (float[N, 4] X) => (float[N, 1] Y) { a = MatMul(X, w1) b = acme.Mystery(a) Y = MatMul(b, w2) }"
    model = named(parse(text, domains={"acme": 1}, w1=randn(4, 4), w2=randn(4, 1)), "first", "odd\x1b[2J\n", "last")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, ["N", 4]))
    return model


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, model in {"mlp": mlp(), "awkward": awkwardly_named(), "blocked": blocked()}.items():
        onnx.save(model, f"{name}.onnx")

    def call(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        assert (out + err).replace("\n", "").isprintable()
        return err or (json.loads(out) if "--json" in line else out)

    return call


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)


def test_inspect_lists_inputs_and_weights(cli):
    report = cli("inspect mlp.onnx --json")
    assert report["inputs"] == [{"name": "X", "type": "float32", "shape": ["N", 4]}]
    assert [(w["name"], w["size"], w["shared"]) for w in report["weights"]] == [
        ("w1", 32, False),
        ("b1", 8, False),
        ("w2", 8, False),
    ]
    assert "Differentiable: yes. Gradients reach 3 of 3 weights and 1 input(s)." in cli("inspect mlp.onnx")


def test_inspect_names_what_blocks_and_what_can_still_be_trained(cli):
    report = cli("inspect blocked.onnx --json", 3)
    assert [(b["node"], b["op_type"], b["blocks"]) for b in report["blockers"]] == [
        ("odd\x1b[2J\n", "acme.Mystery", ["weights", "inputs"])
    ]
    assert [weight["trainable"] for weight in report["weights"]] == [False, True]
    assert "with weights_to_train: w2" in cli("inspect blocked.onnx", 3)


def test_inspect_mentions_shared_weights(cli):
    text = "g (float[N, 4] X) => (float[N, 4] Y) { v = Identity(w) a = MatMul(X, w) Y = MatMul(a, v) }"
    onnx.save(named(parse(text, w=randn(4, 4)), "alias", "one", "two"), "tied.onnx")
    assert "Shared weights: w (by one, two)" in cli("inspect tied.onnx")


def test_inspect_gives_every_constant_a_role_and_a_reason(cli):
    halvings = "".join(f"h{i + 1} = Mul(h{i}, c{i}) " for i in range(25))
    text = f"g (float[N, 4] X) => (float[N, 4] Y) {{ u = Mul(X, s) h0 = MatMul(u, val_0) {halvings} Y = Pow(h25, e) }}"
    numbers = {f"c{i}": np.float32(0.5) for i in range(25)}
    model = parse(text, s=randn(4), val_0=randn(4, 4), **numbers, e=np.float32(2))
    model.graph.node[1].name = "/encoder/dense/MatMul"
    onnx.save(model, "roles.onnx")
    report = cli("inspect roles.onnx --json")
    assert [c["role"] for c in report["constants"]] == ["fixed", "weight", *["fixed"] * 26]
    assert report["weights"][0]["alias"] == "encoder.dense.weight"
    text = cli("inspect roles.onnx")
    for part in ("encoder.dense.weight (val_0)", "preprocessing before", "an exponent", "and 5 more"):
        assert part in text
    assert "c24" not in text and "c24" in cli("inspect roles.onnx --all")


def test_inspect_a_model_without_gradients(cli):
    onnx.save(parse("g (float[N, 4] X) => (int64[N, 1] Y) { Y = ArgMax<axis=1>(X) }"), "labels.onnx")
    assert "No float output" in cli("inspect labels.onnx", 3)


def test_grad_writes_a_model_with_the_right_gradient(cli):
    assert cli("grad mlp.onnx -o out.onnx --wrt w2 --json")["outputs"] == ["Y", "w2_grad"]
    x, g = randn(3, 4), randn(3, 1)
    expected = np.tanh(x @ randn(4, 8) + randn(8)).T @ g
    np.testing.assert_allclose(run("out.onnx", {"X": x, "Y_grad": g})[1], expected, rtol=1e-5, atol=1e-6)
    assert "w1_grad, b1_grad, w2_grad" in cli("grad mlp.onnx -o out.onnx --wrt *")


def test_profile_reports_both_directions_and_writes_files(cli):
    report = cli("profile mlp.onnx --backward --repeat 3 --dim N=7 --trace t.json --csv t.csv --json")
    assert report["inputs"] == {"X": [7, 4]}
    assert {row["phase"]: row["calls"] for row in report["phases"]} == {"forward": 3, "backward": 3}
    assert {row["direction"] for row in report["operators"] if row["node"] == "tanh"} == {"forward", "backward"}
    with open("t.csv", newline="") as file:
        assert [int(row["dur"]) for row in csv.DictReader(file)] == [row["dur"] for row in report["operators"]]
    assert sum(event["name"] == "tanh" for event in json.loads(Path("t.json").read_text())["traceEvents"]) == 3


def test_awkward_names_stay_text_everywhere(cli):
    assert r"=w\x1b[2J" in cli("inspect awkward.onnx")
    assert r"=w\x1b[2J_grad" in cli("grad awkward.onnx -o out.onnx --wrt *")
    assert r"\x1b[31mred\nline" in cli("profile awkward.onnx")
    assert {row["node"] for row in cli("profile awkward.onnx --json")["operators"]} == set(AWKWARD_NAMES)
    openpyxl = pytest.importorskip("openpyxl")
    pytest.importorskip("matplotlib")
    cli("profile awkward.onnx --xlsx t.xlsx --plot t.svg")
    assert ("=1+1", "s") in [(cell.value, cell.data_type) for cell in openpyxl.load_workbook("t.xlsx").active["A"]]
    assert "Timeline" in Path("t.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("inspect nowhere.onnx", 1, "cannot read 'nowhere.onnx'"),
        ("inspect mlp.onnx \x1b[2J", 2, "unrecognized arguments"),
        ("grad mlp.onnx -o out.onnx --wrt w3", 1, "did you mean"),
        ("grad blocked.onnx -o out.onnx", 3, "acme.Mystery"),
        ("grad mlp.onnx -o ./mlp.onnx", 2, "the model itself"),
        ("grad mlp.onnx -o nowhere/out.onnx", 1, "cannot write 'nowhere/out.onnx'"),
        ("profile blocked.onnx", 1, "cannot load"),
        ("profile mlp.onnx --dim batch=8", 1, "no dynamic dimension 'batch'"),
        ("profile mlp.onnx --dim N", 2, "NAME=SIZE"),
        ("profile mlp.onnx --repeat 0", 2, "at least 1"),
        ("profile mlp.onnx --csv a --trace a", 2, "named twice"),
        ("profile mlp.onnx --device tpu", 4, "unknown device"),
    ],
)
def test_errors_are_one_line_and_write_nothing(cli, line, status, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    error = cli(line, status)
    assert error.startswith("ortbridge: error: ") and error.count("\n") == 1
    assert message in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_missing_package_is_named_before_any_work(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "ortbridge[profile]" in cli("profile mlp.onnx --trace t.json --xlsx t.xlsx", 4)
    assert not Path("t.json").exists()


def test_env_reports_a_mixed_installation(cli, monkeypatch):
    monkeypatch.setattr(installation, "installed_runtimes", lambda: {"onnxruntime": "1.30.0"})
    assert "CPUExecutionProvider" in cli("env --json")["providers"]
    monkeypatch.setattr(installation, "installed_runtimes", lambda: {"onnxruntime": "1.30", "onnxruntime-gpu": "1.29"})
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in cli("env", 4)


def test_env_works_without_a_runtime():
    result = python("import sys; sys.modules['onnxruntime'] = None; import ortbridge._cli as c; exit(c.main(['env']))")
    assert result.returncode == 4
    assert "Reinstall it" in result.stdout


def test_help_imports_no_heavy_library():
    result = python(
        "import runpy, sys; sys.modules.update(dict.fromkeys(['numpy', 'onnx', 'onnxruntime', 'torch']));"
        "sys.argv[1:] = ['profile', '--help']; runpy.run_module('ortbridge', run_name='__main__')"
    )
    assert result.returncode == 0
    assert "--backward" in result.stdout


def test_profile_needs_neither_torch_nor_pandas(tmp_path):
    onnx.save(mlp(), tmp_path / "mlp.onnx")
    result = python(
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'pandas', 'matplotlib', 'sklearn']));"
        f"from ortbridge._cli import main; exit(main(['profile', {str(tmp_path / 'mlp.onnx')!r}, '--backward']))"
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "directions"), [("", {"forward"}), ("--backward", {"forward", "backward"})])
def test_minilm_is_profiled_from_its_file_alone(cli, flag, directions):
    hub = pytest.importorskip("huggingface_hub")
    Path("minilm.onnx").symlink_to(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    rows = cli(f"profile minilm.onnx {flag} --json")["operators"]
    assert {row["direction"] for row in rows} == directions
    assert {row["node"] for row in rows} <= {node.name for node in onnx.load("minilm.onnx").graph.node}

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import ortbridge
from ortbridge import InputError, gradient_model
from ortbridge._model.protos import printable
from ortbridge.plotting import plot_losses, plot_onnx
from ortbridge.profiling import Profiler, js_profile_to_dataframe, plot_ort_profile, profile_model
from tests.models import randn
from tests.profiling.networks import AWKWARD_NAMES, awkwardly_named, mlp, recurrence
from tests.profiling.test_tables import stock_profile

pandas = pytest.importorskip("pandas")
pytest.importorskip("matplotlib").use("Agg")
pytest.importorskip("graphviz")
pyplot = pytest.importorskip("matplotlib.pyplot")
needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def bars(axes):
    labels = [label.get_text() for label in axes.get_yticklabels()]
    return dict(zip(labels, np.sum([group.datavalues for group in axes.containers], axis=0), strict=True))


def drawn(dot_file, kind):
    svg = ElementTree.fromstring(subprocess.run(["dot", "-Tsvg", dot_file], capture_output=True, check=True).stdout)
    return [group for group in svg.findall(".//{*}g") if group.get("class") == kind]


def boxes(dot_file):
    """The colour of each box that Graphviz draws, by its lines of text."""
    return {
        tuple(text.text for text in group.findall("{*}text")): group[1].get("fill") for group in drawn(dot_file, "node")
    }


@pytest.mark.parametrize("options", [{}, {"agg": True}, {"agg": True, "agg_op_name": True, "first_it_out": True}])
def test_bars_show_the_time_and_calls_of_each_operator(tmp_path, options):
    path = stock_profile(mlp(), tmp_path, *[{"X": randn(2, 4)}] * 3)
    times, calls = plot_ort_profile(js_profile_to_dataframe(path, **options)).figure.axes
    kernels = js_profile_to_dataframe(path).query("event_name == 'kernel_time'")
    assert bars(calls) == {"MatMul": 6, "Add": 3, "Tanh": 3}
    assert bars(times) == pytest.approx((kernels.groupby("args_op_name").dur.sum() / 1e3).to_dict())


def test_labels_are_not_read_as_formulas_and_rare_operators_share_a_bar():
    names = [*AWKWARD_NAMES, *map(str, range(30))]
    table = pandas.DataFrame({"op_type": names, "direction": "forward", "dur": 1000})
    axes = plot_ort_profile(table, pyplot.subplots()[1], title="$\\nonsense{$")
    axes.figure.canvas.draw()
    assert bars(axes)["(18 others)"] == 18
    with pytest.raises(InputError, match="js_profile_to_dataframe"):
        plot_ort_profile(table[["dur"]])


def test_the_profilers_plot_has_a_lane_for_each_phase(tmp_path):
    figure = profile_model(mlp(), backward=True, repeat=2).plot(tmp_path / "profile.png")
    lanes = [label.get_text() for label in figure.axes[-1].get_yticklabels()]
    assert lanes == ["forward", "backward", "forward kernels", "backward kernels"]
    assert pyplot.imread(tmp_path / "profile.png").std() > 0
    with Profiler() as idle:
        pass
    assert not idle.plot().axes[0].get_yticklabels()


def test_validation_losses_are_drawn_at_their_epochs():
    trainer = ortbridge.OrtGradientForwardBackwardOptimizer(mlp(), max_iter=6, validation_every=2)
    with pytest.raises(InputError, match="fitted trainer"):
        plot_losses(trainer)
    trainer.fit(randn(20, 4), randn(20, 1), X_val=randn(5, 4), y_val=randn(5, 1))
    training, validation, other = plot_losses({"ours": trainer, "$^$": [3.0, 2.0]}).lines
    assert training.get_ydata().tolist() == list(trainer.train_losses_)
    assert validation.get_xdata().tolist() == [2, 4, 6]
    assert other.get_xydata().tolist() == [[1, 3], [2, 2]]
    trainer.set_params(warm_start=True, validation_every=5).fit(randn(20, 4), randn(20, 1), None, randn(5, 4), randn(5))
    assert plot_losses(trainer).lines[1].get_xdata().tolist() == [2, 4, 6, 11]


@needs_dot
def test_graphviz_draws_names_as_they_are(tmp_path):
    axes = plot_onnx(awkwardly_named(), temp_dot=tmp_path / "graph.dot")
    assert axes.images[0].get_array().std() > 0
    assert {lines[1] for lines in boxes(tmp_path / "graph.dot")} >= set(map(printable, AWKWARD_NAMES))


@needs_dot
def test_a_body_is_drawn_with_the_weights_that_it_captures(tmp_path):
    given = pyplot.subplots()[1]
    assert plot_onnx(recurrence(), given, tmp_path / "graph.dot") is given
    assert [len(drawn(tmp_path / "graph.dot", kind)) for kind in ("cluster", "node", "edge")] == [1, 11, 10]


@needs_dot
def test_nodes_are_coloured_by_time(tmp_path):
    rows = [("first", "forward", 1000), ("first", "backward", 3000), ("tanh", "forward", 2000)]
    table = pandas.DataFrame(rows, columns=["node", "direction", "dur"])
    plot_onnx(mlp(), temp_dot=tmp_path / "forward.dot", profile=table)
    colours = boxes(tmp_path / "forward.dot")
    assert colours["MatMul", "first", "4.000 ms"] < colours["Tanh", "tanh", "2.000 ms"] < colours["Add", "bias"]
    plot_onnx(gradient_model(mlp()), temp_dot=tmp_path / "gradient.dot", profile=table)
    times = {lines[1]: lines[2] for lines in boxes(tmp_path / "gradient.dot") if len(lines) == 3}
    assert (times["first"], times["first/backward/MatMul"]) == ("1.000 ms", "3.000 ms")
    plot_onnx(mlp(), temp_dot=tmp_path / "measured.dot", profile=profile_model(mlp()))
    assert any(lines[1] == "tanh" and lines[-1].endswith(" ms") for lines in boxes(tmp_path / "measured.dot"))


def test_missing_tools_come_with_their_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ImportError, match="apt install graphviz"):
        plot_onnx(mlp())
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r'pandas: pip install "ortbridge\[profile\]"'):
        profile_model(mlp()).operators()

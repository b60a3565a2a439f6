import csv
import json
import pickle
from pathlib import Path

import onnxruntime as ort
import pytest

from ortbridge import InputError
from ortbridge._model.protos import printable
from ortbridge.profiling import (
    Profiler,
    export_table,
    js_profile_to_dataframe,
    profile,
    profile2df,
    profile2graph,
)
from ortbridge.profiling._ort_file import is_kernel, read_records
from tests.models import randn
from tests.profiling.networks import AWKWARD_NAMES, awkwardly_named, mlp, recurrence


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


def stock_profile(model, folder, *feeds):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "stock")
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for feed in feeds:
        session.run(None, feed)
    return Path(session.end_profiling())


def test_the_first_iteration_is_exactly_one_run(pandas, tmp_path):
    feed = {"X": randn(5, 2, 8), "start": randn(2, 8)}
    table = js_profile_to_dataframe(stock_profile(recurrence(), tmp_path, feed, feed, feed), first_it_out=True)
    assert list(table.columns[:7]) == ["cat", "pid", "tid", "dur", "ts", "ph", "name"]
    first = table[table["it==0"] == 1]
    assert (first.name == "model_run").sum() == 1
    assert first[first.event_name == "kernel_time"].op_name.value_counts().to_dict() == {
        **dict.fromkeys(("mix", "add", "squash"), 5),
        "loop": 1,
    }
    assert table.iteration.value_counts().to_dict() == {-1: 2, 0: len(first), 1: len(first), 2: len(first)}
    kernels = table[table.event_name == "kernel_time"]
    assert kernels.self_dur.sum() <= kernels[kernels.op_name == "loop"].dur.sum() < kernels.dur.sum()


def test_aggregation_by_node_operator_shape_and_first_run(pandas, tmp_path):
    path = stock_profile(mlp(), tmp_path, {"X": randn(2, 4)}, {"X": randn(3, 4)}, {"X": randn(3, 4)})
    flat = js_profile_to_dataframe(path)

    def kernels(**options):
        table = js_profile_to_dataframe(path, agg=True, **options)
        assert table.dur.sum() == flat.dur.sum()
        return table.reset_index().query("event_name == 'kernel_time'")

    assert kernels().set_index("op_name").calls.to_dict() == dict.fromkeys(("first", "bias", "tanh", "last"), 3)
    assert kernels(agg_op_name=True).set_index("args_op_name").calls.to_dict() == {"MatMul": 6, "Add": 3, "Tanh": 3}
    assert kernels(first_it_out=True).groupby("it==0").calls.sum().to_dict() == {0: 8, 1: 4}
    by_shape = kernels(with_shape=True).query("op_name == 'tanh'").set_index("args_input_type_shape")
    assert by_shape.calls.to_dict() == {"float[2,8]": 1, "float[3,8]": 2}


def test_a_reformatted_profile_reads_the_same(pandas, tmp_path):
    path = stock_profile(mlp(), tmp_path, {"X": randn(2, 4)})
    (tmp_path / "pretty.json").write_text(json.dumps(json.loads(path.read_text()), indent=1))
    pandas.testing.assert_frame_equal(js_profile_to_dataframe(tmp_path / "pretty.json"), js_profile_to_dataframe(path))


def test_names_are_read_whether_or_not_the_runtime_escapes_them(tmp_path):
    path = stock_profile(awkwardly_named(), tmp_path, {"X": randn(2, 4)})
    assert [r["name"] for r in read_records(path) if is_kernel(r)] == [f"{n}_kernel_time" for n in AWKWARD_NAMES]


@pytest.mark.parametrize("damage", [lambda t: "", lambda t: t[: len(t) // 2], lambda t: "{}", lambda t: "[1]"])
def test_a_damaged_profile_is_refused(tmp_path, damage):
    path = stock_profile(mlp(), tmp_path, {"X": randn(2, 4)})
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match="not a complete ONNX Runtime profile"):
        js_profile_to_dataframe(path)


def test_spreadsheets_keep_text_as_text(pandas, tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    names = [*AWKWARD_NAMES, "#N/A", "-2+3"]
    table = pandas.DataFrame({"node": names, "dur": range(-1, len(names) - 1)}).set_index("node")
    export_table({"one": table, "two": table.head(1)}, tmp_path / "t.xlsx")
    export_table(table, tmp_path / "t.csv")
    workbook = openpyxl.load_workbook(tmp_path / "t.xlsx")
    assert workbook.sheetnames == ["one", "two"]
    assert [(c.value, c.data_type) for c in workbook["one"]["A"][1:]] == [(printable(name), "s") for name in names]
    assert workbook["one"]["B2"].value == -1
    rows = list(csv.reader((tmp_path / "t.csv").read_text(encoding="utf-8").splitlines()))
    assert rows[:2] == [["node", "dur"], ["'=1+1", "-1"]]
    assert [row[0].removeprefix("'") for row in rows[1:]] == list(map(printable, names))
    assert not any(row[0].startswith(tuple("=+-@")) for row in rows)
    with pytest.raises(InputError, match=r"\.csv or \.xlsx"):
        export_table(table, tmp_path / "t.ods")


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def ping(n):
    return n and pong(n - 1)


def pong(n):
    return ping(n)


def work():
    return fibonacci(5), ping(3)


def test_python_profiles_count_recursive_calls_apart(pandas):
    stats, text = profile(work)
    assert "15/1" in text
    table = profile2df(stats)
    assert list(table.columns) == ["fct", "file", "ncalls1", "ncalls2", "tin", "cum_tin", "tall", "cum_tall"]
    assert table.set_index("fct").loc["fibonacci", ["ncalls1", "ncalls2"]].tolist() == [1, 15]
    assert table.cum_tin.iloc[-1] == pytest.approx(stats.total_tt)
    assert table.cum_tall.max() <= stats.total_tt * 1.001


def test_the_call_tree_unfolds_recursion_once():
    stats, _ = profile(work)
    root, nodes = profile2graph(stats, clean_text=lambda file: Path(file).name)
    lines = root.to_text(fct_width=20).split("\n")[1:]
    assert sorted((line[:20].rstrip(), line[20:].split()[0].split("/")[0]) for line in lines) == [
        ("      ping +++", "3"),
        ("    fibonacci +++", "14"),
        ("    pong", "3"),
        ("  fibonacci", "1"),
        ("  ping", "1"),
        ("work", "1"),
    ]
    assert {node.file.partition(":")[0] for node in nodes.values()} == {"test_tables.py"}
    assert profile2graph(stats, clean_text=lambda file: None)[0].to_text() == profile2graph(stats)[0].to_text()


def test_a_recursive_function_can_be_the_root():
    def countdown(left=[3]):  # noqa: B006
        left[0] -= 1
        return left[0] and countdown()

    root, _ = profile2graph(profile(countdown)[0])
    assert (root.fct, root.ncalls2) == ("countdown", 3)


def test_a_second_python_profiler_is_refused():
    with pytest.raises(InputError, match="only one at a time"):
        profile(Profiler(python=True).__enter__)
    assert profile(work)[0].total_calls


def test_a_profiler_pickled_by_the_first_release_loads(pandas):
    profiler = pickle.loads((Path(__file__).parent / "fixtures" / "profiler_v1.pickle").read_bytes())
    assert set(profiler.operators().direction) == {"forward", "backward"}

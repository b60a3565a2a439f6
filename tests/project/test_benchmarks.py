"""The benchmarks run, and cannot report a figure for a different result."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from benchmarks import report
from benchmarks.agreement import difference, pass_result
from benchmarks.catalogue import WORKLOADS
from benchmarks.measure import judge
from tests.models import randn

from .processes import ROOT, python

WEIGHT, GRADIENT, OUTPUT = (randn(3, 3, seed=seed) for seed in range(3))


@pytest.mark.parametrize(
    ("pairs", "agrees"),
    [
        ([(WEIGHT.T, GRADIENT.T)], True),
        ([(WEIGHT.T, GRADIENT)], False),
        ([(WEIGHT, 1.01 * GRADIENT)], False),
        ([(WEIGHT, np.nan * GRADIENT)], False),
        ([(WEIGHT + 1, GRADIENT)], False),
        ([], False),
    ],
)
def test_gradients_are_matched_by_weight_and_compared(pairs, agrees):
    distance, _ = difference(pass_result(OUTPUT, pairs), pass_result(OUTPUT, [(WEIGHT, GRADIENT)]))
    assert (distance < 1e-3) == agrees


def test_a_peer_that_disagrees_gets_no_ratio():
    gradients = {"ortbridge": GRADIENT, "torch": GRADIENT, "torch.compile": -GRADIENT}
    times = {"ortbridge": [1, 2, 9], "torch": [6, 6, 7], "torch.compile": [1, 1, 1]}
    figures = {
        name: {"times": times[name], "result": pass_result(OUTPUT, [(WEIGHT, gradients[name])])} for name in times
    }
    judge(figures, WORKLOADS["lstm"])
    assert report.speedup({"contenders": figures}, "torch") == 3
    assert report.speedup({"contenders": figures}, "torch.compile") is None


@pytest.mark.slow
def test_every_workload_runs_at_small_size(tmp_path):
    printed = python("-m", "benchmarks", "*", "--small", "--out", tmp_path, cwd=ROOT)
    run = json.loads((tmp_path / "results.json").read_text())
    assert report.failures([run]) == []
    assert [record["workload"] for record in run["workloads"]] == list(WORKLOADS)
    assert all(report.speedup(r, peer) > 0 for r in run["workloads"] for peer in WORKLOADS[r["workload"]].eager_peers)
    assert all(report.speedup(record, "torch") > 0 for record in run["sweep"])
    assert all(record["questions"] > 0 for record in run["overhead"])
    assert {path.stem for path in tmp_path.glob("*.png")} == {"times", "resources", "losses", "sweep", "growth"}
    assert python("-m", "benchmarks", "--report", tmp_path / "results.json", "--out", tmp_path, cwd=ROOT) == printed


@pytest.mark.slow
@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA is there")
def test_cuda_without_its_provider_is_an_error(tmp_path):
    arguments = [sys.executable, "-m", "benchmarks", "--device", "cuda", "--out", tmp_path]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("ProviderError")
    assert not list(tmp_path.iterdir())

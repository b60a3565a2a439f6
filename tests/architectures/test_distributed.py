"""DistributedDataParallel under torchrun, through its example."""

import socket
import sys

import numpy as np
import pytest

from ortbridge import trainable_weights
from tests.project.processes import ROOT, python

pytestmark = pytest.mark.slow


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_processes_reach_the_weights_of_one_on_the_joined_batch(tmp_path):
    example = [ROOT / "examples" / "distributed.py", "--small", "--out"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    python(*example, "one", cwd=tmp_path)
    printed = python(*torchrun, f"--master-port={free_port()}", *example, "two", cwd=tmp_path, env=loopback)
    assert "processes: 2" in printed

    start = trainable_weights(tmp_path / "one" / "untrained.onnx")
    alone, together = (trainable_weights(tmp_path / name / "distributed.onnx") for name in ("one", "two"))
    assert len(start) == 4
    for name, value in start.items():
        assert np.abs(alone[name] - value).max() > 1e-2
        np.testing.assert_allclose(together[name], alone[name], atol=1e-5)

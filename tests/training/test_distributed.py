"""Several processes on this machine's loopback interface, against one."""

import os
import pickle
import socket
import subprocess
import sys

import numpy as np
import pytest

from . import distributed_fits
from .support import assert_close, assert_equal

pytestmark = pytest.mark.slow
SCRIPT = ["-m", distributed_fits.__name__]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def finish(commands):
    processes = [
        subprocess.Popen(c, env=os.environ | LOOPBACK | own, stderr=subprocess.PIPE, text=True) for c, own in commands
    ]
    try:
        return [(process.communicate(timeout=600)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.terminate()


@pytest.mark.parametrize("nodes", [[2], [2, 1]], ids=["two processes", "three on two nodes"])
def test_several_processes_train_as_one(nodes, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    commands = [
        (
            [
                *torchrun,
                f"--nnodes={len(nodes)}",
                f"--node-rank={node}",
                f"--nproc-per-node={count}",
                *SCRIPT,
                "all",
                tmp_path,
            ],
            {},
        )
        for node, count in enumerate(nodes)
    ]
    for errors, code in finish(commands):
        assert code == 0, errors
    found = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(sum(nodes))]
    for rank, ((bad_batch, other_arrays), results) in enumerate(found):
        assert ("batch 3 of X" if rank == 1 else "lost another process") in bad_batch
        # A thread of gloo's that outlives Python can abort the process.
        assert "gloo" not in (tmp_path / f"{rank}.threads").read_text()
        assert "disagree on the arrays" in other_arrays
        for name, (state, losses) in distributed_fits.results().items():
            assert_close(results[name][0], state)
            assert_equal(results[name][0], found[0][1][name][0])
            np.testing.assert_allclose(results[name][1], losses, rtol=1e-5)


def test_when_a_process_dies_the_others_fail_and_a_restart_resumes(tmp_path):
    def attempt():
        """Without torchrun, which would end the survivor itself."""
        shared = {"WORLD_SIZE": "2", "MASTER_PORT": free_port()}
        return finish([([sys.executable, *SCRIPT, "restart", tmp_path], shared | {"RANK": rank}) for rank in "01"])

    (errors, survivor), (_, dead) = attempt()
    assert (survivor, dead) == (1, 9) and "lost another process" in errors
    assert [code for _, code in attempt()] == [0, 0]
    assert_close(pickle.loads((tmp_path / "1.pickle").read_bytes()), distributed_fits.restarted())

"""Taking the cores back from torch's idle threads.

After each parallel operator, GNU OpenMP's workers spin for some milliseconds, on the cores that a session is about
to use. OpenMP 5 lets a program release them; torch's next parallel operator starts them again.
"""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from .._ir.dims import typical_elements
from .._ir.graph import Graph

# Starting the workers again costs more the more there are, and a run gains only for as long as it lasts.
_MULTIPLY_ADDS_PER_SQUARED_THREAD = 25_000_000
_SOFT_PAUSE = 1
_FORKED_WITHOUT_EXEC = 0x40  # in Linux's process flags


def is_worth_releasing(graph: Graph, threads: int) -> bool:
    products = [node for node in graph.all_nodes() if node.op_type.endswith(("Gemm", "MatMul"))]
    sizes = ([typical_elements(v.type.shape) for v in (*node.inputs[:2], *node.outputs)] for node in products)
    work = sum(math.sqrt(math.prod(each)) for each in sizes)
    return threads > 1 and work >= _MULTIPLY_ADDS_PER_SQUARED_THREAD * threads**2


def release_idle_threads() -> None:
    if torch.get_num_threads() > 1 and (pause := _pause(os.getpid())) is not None:
        pause(_SOFT_PAUSE)


@cache
def _pause(process: int) -> Callable[[int], int] | None:
    """None where torch has no GNU OpenMP, and in a forked child, which would wait for its parent's workers."""
    try:
        flags = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[6])
        library = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
        is_gnu = hasattr(library, "GOMP_parallel") and not hasattr(library, "__kmpc_fork_call")
        return library.omp_pause_resource_all if is_gnu and not flags & _FORKED_WITHOUT_EXEC else None
    except (AttributeError, OSError):
        return None

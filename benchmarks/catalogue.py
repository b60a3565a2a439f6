"""Every workload and contender. Only the runner imports this, so that a contender loads no library but its own."""

import importlib
import pkgutil

from . import cases, workloads
from .contenders import MAKERS, OURS

_MODULES = [importlib.import_module(f"{cases.__name__}.{found.name}") for found in pkgutil.iter_modules(cases.__path__)]

WORKLOADS = {workload.name: workload for module in (workloads, *_MODULES) for workload in module.WORKLOADS}
CONTENDERS = list(dict.fromkeys([*MAKERS, *(name for workload in WORKLOADS.values() for name in workload.makers)]))
PEERS = [name for name in CONTENDERS if name != OURS]

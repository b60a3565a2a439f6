"""The table that the harness checks: each module lists `SAMPLES`, and may name in `TESTED_ELSEWHERE` the
operators that need more than one node, with the test module that covers them."""

import importlib
import pkgutil

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
SAMPLES = [sample for module in _MODULES for sample in module.SAMPLES]
TESTED_ELSEWHERE = {k: v for module in _MODULES for k, v in getattr(module, "TESTED_ELSEWHERE", {}).items()}

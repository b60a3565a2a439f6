"""These tests run on the device that ORTBRIDGE_TEST_DEVICE names, and are not collected without one."""

import pytest

from ortbridge._runtime.session import Session

from . import DEVICE, IS_STAND_IN

_NOT_FOR_THIS_DEVICE = "test_values_*.py" if IS_STAND_IN else "test_cuda_host.py"
collect_ignore_glob = [_NOT_FOR_THIS_DEVICE if DEVICE else "test_*.py"]


@pytest.fixture
def sessions(monkeypatch):
    """Those that the test loads on the device."""
    loaded, load = [], Session.__init__

    def recording(self, graph, target, **options):
        load(self, graph, target, **options)
        if not target.is_plain_cpu:
            loaded.append(self)

    monkeypatch.setattr(Session, "__init__", recording)
    return loaded

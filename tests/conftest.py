import gc
import os

# ONNX Runtime reads this when it is imported. The processes that tests start inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Threads that spin for a core which another test worker holds make a test several times slower.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_finish():
    # The collector need not search the libraries and thousands of test cases again and again.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    from tests.runtime.old_references import skip_without_reference

    skip_without_reference(item)

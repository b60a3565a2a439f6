import os

_NAME = os.environ.get("ORTBRIDGE_TEST_DEVICE")
IS_STAND_IN = _NAME == "cuda-stand-in"
# As `providers=` and `device=` take it.
DEVICE = "cuda" if IS_STAND_IN else _NAME

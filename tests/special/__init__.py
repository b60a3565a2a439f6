import onnxruntime

# The last onnxruntime-training gets some of the runtime's own operators wrong; we follow later releases.
IS_OLD_RUNTIME = onnxruntime.__version__.startswith("1.19.")

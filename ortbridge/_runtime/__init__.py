"""Running graphs in ONNX Runtime: devices, sessions, IO binding and speed rewrites."""

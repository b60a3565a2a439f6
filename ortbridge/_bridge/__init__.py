"""ONNX models inside torch: the autograd Function and the Module."""

"""The training loop, the algorithms, and the export of policies to ONNX."""

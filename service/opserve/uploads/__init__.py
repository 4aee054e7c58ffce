"""Make a version of a stored op from an ONNX file or a graph."""

"""Reads an ONNX model as a graph. It needs the `onnx` extra."""

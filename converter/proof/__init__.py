"""Runs an ONNX model and its port side by side, and finds where they part."""

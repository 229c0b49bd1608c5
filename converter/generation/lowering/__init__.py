"""Lowers the float graph to primitives. Each file holds the rules for one family of ONNX operators."""

from converter.generation.lowering.signature import lower

__all__ = ["lower"]

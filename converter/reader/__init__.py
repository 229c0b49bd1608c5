"""From the bytes of an ONNX file to a Model. No payload is read or copied on the way."""

from converter.reader.graph import Function, Graph, Node, ValueInfo
from converter.reader.loading import ModelSource, load
from converter.reader.model import Model

__all__ = ["Function", "Graph", "Model", "ModelSource", "Node", "ValueInfo", "load"]

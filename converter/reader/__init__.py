"""From the bytes of an ONNX file to a Model. No payload is read or copied on the way."""

from converter.reader.graph import Function, Graph, Node
from converter.reader.loading import ModelSource, load
from converter.reader.model import Model
from converter.reader.value_info import ValueInfo

__all__ = ["Function", "Graph", "Model", "ModelSource", "Node", "ValueInfo", "load"]

"""The model as one flat list of operations, with its constants, shapes and quantisation worked out."""

from converter.layers.flow.building import build_flow
from converter.layers.flow.values import ABSENT, MALFORMED, Flow, Op, Value

__all__ = ["ABSENT", "MALFORMED", "Flow", "Op", "Value", "build_flow"]

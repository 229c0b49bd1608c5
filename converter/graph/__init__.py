"""The float graph: a model as standard operations on floats, whatever spelled it.

`building` lays the file out as `values`, with functions inlined and `constants` folded into typed steps.
`rewriting` then passes over it once:

- `rewrites` replace fused, quantised and old operations, with the help of `writing`.
- `activations` takes the quantisation out of what flows between them.
- `shapes` infers shapes, with `dims` and `op_types`.

`feature_maps` follows the channel axis, `ties` finds weights that are stored twice, and `spelling` turns
operations back into those of one opset.
"""

from converter.graph.building import build_graph
from converter.graph.ties import tied_copies
from converter.graph.values import ABSENT, MALFORMED, Body, FloatGraph, Op, Value

__all__ = [
    "ABSENT",
    "MALFORMED",
    "Body",
    "FloatGraph",
    "Op",
    "Value",
    "build_graph",
    "tied_copies",
]

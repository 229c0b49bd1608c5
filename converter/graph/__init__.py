"""The model as one flat list of operations, with its constants, shapes and quantisation worked out.

`building` makes the flow out of `values`, and runs these passes over it:

- `constants` folds the operations that only rework constants.
- `quantised_ops` rewrites quantised operations as float ones, with `quantisation` and `rescaled`.
- `shapes` infers shapes, with `dims` and `op_types`.
- `feature_maps` follows the channel axis.
"""

from converter.graph.building import build_graph
from converter.graph.values import ABSENT, MALFORMED, Body, FloatGraph, Op, Value

__all__ = ["ABSENT", "MALFORMED", "Body", "FloatGraph", "Op", "Value", "build_graph"]

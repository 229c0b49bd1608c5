"""The model as one flat list of operations, with its constants, shapes and quantisation worked out.

`building` makes the flow out of `values`, and runs these passes over it:

- `constants` folds the operations that only rework constants.
- `quantised_ops` rewrites quantised operations as float ones, with `quantisation` and `rescaled`.
- `shapes` infers shapes, with `dims` and `op_types`.
- `feature_maps` follows the channel axis.
"""

from converter.graph.building import build_flow
from converter.graph.values import ABSENT, MALFORMED, Flow, Op, Value

__all__ = ["ABSENT", "MALFORMED", "Flow", "Op", "Value", "build_flow"]

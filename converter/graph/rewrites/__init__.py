"""Operations as standard ones on floats. Each file has a table of its rewrites.

A rewrite writes operations and returns their results, or returns None to leave the original alone.
It raises ValueError for a form that it does not understand, and the original then stays as well.
"""

from __future__ import annotations

from converter.graph.rewrites import attention, blocks, experts, fused, grouped_attention, old, quantised
from converter.graph.rewrites.late_scales import INTEGER_PRODUCTS
from converter.graph.writing import RUNTIME, Rewrite

_QUANTISED = {
    **{("", name): rewrite for name, rewrite in quantised.STANDARD.items()},
    **{(RUNTIME, name): rewrite for name, rewrite in (quantised.REWRITES | blocks.REWRITES).items()},
}
QUANTISED = {*_QUANTISED, *INTEGER_PRODUCTS}

# By domain and op type.
REWRITES: dict[tuple[str, str], Rewrite] = {
    **{("", name): rewrite for name, rewrite in old.REWRITES.items()},
    **{
        (RUNTIME, name): rewrite
        for module in (fused, attention, grouped_attention, experts)
        for name, rewrite in module.REWRITES.items()
    },
    **_QUANTISED,
}

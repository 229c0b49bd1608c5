"""Joins the projections of an nn.MultiheadAttention that its export cut apart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from converter.layers import Layer
from converter.tensor import Entry, steps


def with_packed_projections(entries: Mapping[str, Entry], parts: Iterable[Layer]) -> dict[str, Entry]:
    """`parts` are named as in `attention.q_proj_`, and come in the order query, key, value."""
    entries = dict(entries)
    modules: dict[str, list[Layer]] = {}
    for layer in parts:
        modules.setdefault(layer.name[: layer.name.rfind(".") + 1], []).append(layer)
    for prefix, layers in modules.items():
        for role in ("weight", "bias"):
            keys = [layer.name + role for layer in layers]
            found = [entries[key] for key in keys if key in entries]
            forms = {(entry.tensor.shape[1:], entry.tensor.dtype) for entry in found}
            rows = [entry.tensor.shape[0] for entry in found]
            # With keys or values of another width, the module keeps its three matrices apart.
            if len(forms) == 1 and sum(rows) == 3 * rows[0]:
                packed = steps.concat([entries.pop(key) for key in keys if key in entries], 0)
                entries[f"{prefix}in_proj_{role}"] = packed.labelled("join q, k and v", found[0])
    return entries

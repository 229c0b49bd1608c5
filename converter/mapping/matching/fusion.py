"""Cuts fused projections into query, key and value, when the two sides fuse them differently."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence

from converter.layers.kinds import Found
from converter.mapping.layout import Layout
from converter.mapping.matching.attention import Feed
from converter.mapping.matching.destinations import Destination
from converter.mapping.matching.sources import Source
from converter.mapping.matching.vocabulary import ATTENTION_ROLES, fused_roles
from converter.tensor import Shape


def output_axis(layout: Layout) -> int:
    """Where a linear layer's weight has its outputs."""
    return 0 if layout.names["linear"]["weight"] == "weight" else -1


def feeds_of_fused(feeds: Sequence[Feed]) -> dict[Found, list[Feed]]:
    by_use: dict[Found, list[Feed]] = {}
    for feed in feeds:
        if feed.role in ATTENTION_ROLES and feed.use.layer.kind == "linear":
            by_use.setdefault(feed.use, []).append(feed)
    return {use: parts for use, parts in by_use.items() if len({feed.role for feed in parts}) > 1}


def fused_order(parts: Sequence[Feed]) -> tuple[str, ...] | None:
    """The roles in the order of their rows; None if they are interleaved, or cannot be traced."""
    runs = sorted((feed.rows.start, feed.rows.stop, feed.role) for feed in parts if feed.rows)
    ends = [0, *(stop for _, stop, _ in runs)]
    tiles = len(runs) == len(parts) and [start for start, _, _ in runs] == ends[:-1]
    return tuple(role for *_, role in runs) if tiles and ends[-1] == _matrix(parts[0].use)[0] else None


def unfuse(
    sources: list[Source], destinations: list[Destination], feeds: Sequence[Feed], layout: Layout
) -> tuple[list[Source], list[Destination]]:
    fused = feeds_of_fused(feeds)
    layouts = _possible_fusions(feeds)
    shapes = {destination: _destination_matrix(destination, layout) for destination in destinations}
    have = Counter(_matrix(source.use) for source in sources if source.layer.kind == "linear")
    want = Counter(shapes.values())
    if all(have[shape] == want[shape] for shape in (*layouts, *map(_matrix, fused))):
        return sources, destinations
    pieces = []
    for source in sources:
        parts = fused.get(source.use, ())
        if parts and fused_order(parts):
            have[_matrix(source.use)] -= 1
            pieces += [
                source.piece(feed.role, feed.rows)
                for feed in sorted(parts, key=lambda feed: feed.rows[0] if feed.rows else 0)
            ]
        else:
            pieces.append(source)
    cut = []
    for destination, shape in shapes.items():
        named = fused_roles(destination.path)
        sizes = {} if destination.is_transposed else layouts.get(shape, {})
        # Without a telling name, a shape that no other layer of the model has must do.
        if sizes and (set(named) == sizes.keys() or not (named or have[shape])):
            cut += [_rows_of(destination, role, sizes[role], layout) for role in named or sizes]
        else:
            cut.append(destination)
    return pieces, cut


def _matrix(use: Found) -> Shape:
    return use.layer.tensors["weight"].tensor.shape


def _possible_fusions(feeds: Sequence[Feed]) -> dict[Shape, dict[str, int]]:
    """The [out, in] shapes that fusing an attention's projections would give, with the rows of each role."""
    by_attention: dict[object, dict[str, tuple[int, int]]] = {}
    for feed in feeds:
        if feed.rows and feed.use.layer.kind == "linear":
            by_attention.setdefault(feed.attention, {})[feed.role] = len(feed.rows), _matrix(feed.use)[1]
    found: dict[Shape, dict[str, int]] = {}
    for parts in by_attention.values():
        for roles in (ATTENTION_ROLES[1:], ATTENTION_ROLES):
            if parts.keys() >= set(roles) and len({parts[role][1] for role in roles}) == 1:
                rows = {role: parts[role][0] for role in roles}
                _, width = parts["key"]
                found[sum(rows.values()), width] = rows
    return found


def _destination_matrix(destination: Destination, layout: Layout) -> Shape:
    shape = max((shape for _, shape in destination.forms[-1]), key=len)
    if len(shape) != 2 or "linear" not in destination.kinds:
        return ()
    return shape[::-1] if destination.is_transposed or output_axis(layout) else shape


def _rows_of(whole: Destination, role: str, rows: int, layout: Layout) -> Destination:
    part = copy.copy(whole)
    part.part, part.roles = role, {role}
    first = output_axis(layout) == 0
    part.forms = [
        tuple((name, (rows, *shape[1:]) if first else (*shape[:-1], rows)) for name, shape in whole.forms[-1])
    ]
    return part

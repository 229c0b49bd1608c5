"""Which layers come before which, and the parts that they play in residual and gated blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from converter.graph import Op, Value
from converter.graph.op_types import SAME_SHAPE
from converter.graph.values import SHAPE_READERS, TRANSPARENT
from converter.layers import Network
from converter.layers.kinds import Found
from converter.layers.layer import CONVS, NORMS
from converter.mapping.matching.attention import Feed
from converter.mapping.matching.bits import lowest, mask_of, members

_ACTIVATIONS = {
    "Sigmoid",
    "Tanh",
    "Erf",
    "Relu",
    "Gelu",
    "FastGelu",
    "QuickGelu",
    "Swish",
    "Softplus",
    "HardSigmoid",
}
# An exporter may write an activation out as several operations.
_LONGEST_ACTIVATION = 6


class Dataflow:
    """Masks are over the positions in `network.uses`."""

    def __init__(self, network: Network) -> None:
        self._uses = network.uses
        self._ops = network.graph.ops
        ends: dict[Op, int] = {}
        for at, use in enumerate(self._uses):
            ends[use.ops[-1]] = ends.get(use.ops[-1], 0) | 1 << at
        self._before: dict[Op, int] = {}
        self._through: dict[Op | None, int] = {None: 0}
        self._feeders: dict[Op, int] = {}
        latest: dict[Op | None, int] = {}
        for op in self._ops:
            before = feeders = 0
            if op.type not in SHAPE_READERS:
                for value in op.inputs:
                    before |= self._through.get(value.producer, 0)
                    feeders |= latest.get(value.producer, 0)
            self._feeders[op], latest[op] = feeders, ends.get(op, feeders)
            self._before[op], self._through[op] = before, before | ends.get(op, 0)
        self._matrices = mask_of(
            at for at, use in enumerate(self._uses) if use.layer.kind in (*CONVS, "linear")
        )

    def ancestors(self, op: Op) -> int:
        return self._before[op]

    def feeders(self, use: Found) -> int:
        """The ancestors whose output reaches a layer without passing through another."""
        return self._feeders[use.ops[0]]

    def roles(self) -> Iterator[tuple[Found, str]]:
        readers: dict[Value, list[Found]] = {}
        for use in self._uses:
            readers.setdefault(use.input, []).append(use)
            bypasses = (op for op in _readers_past_casts(use.input.origin()) if op not in use.ops)
            if use.layer.kind in NORMS and any(op.type == "Add" for op in bypasses):
                yield use, "pre-norm"
        yield from ((use, "fork") for uses in readers.values() if len(uses) > 1 for use in uses)
        for op in self._ops:
            if op.type in ("Add", "Mul") and len(op.inputs) == 2:
                yield from self._roles_at_join(op)

    def sides(self, feeds: Sequence[Feed]) -> Iterator[tuple[Found, str]]:
        """In a cross attention, keys come from the encoder's embeddings, and queries from the decoder's."""
        behind = {(feed.attention, feed.role): self._before[feed.use.ops[0]] for feed in feeds}
        tables = mask_of(at for at, use in enumerate(self._uses) if use.layer.kind == "embedding")
        for attention in dict.fromkeys(feed.attention for feed in feeds):
            query, key = (behind.get((attention, role), 0) & tables for role in ("query", "key"))
            if query and key and not query & key:
                yield from ((self._uses[at], "encoder side") for at in members(key))
                yield from ((self._uses[at], "decoder side") for at in members(query))

    def _roles_at_join(self, op: Op) -> Iterator[tuple[Found, str]]:
        left, right = (self._through.get(value.producer, 0) & self._matrices for value in op.inputs)
        for own, other, value in (
            (left & ~right, right & ~left, op.input(0)),
            (right & ~left, left & ~right, op.input(1)),
        ):
            if own.bit_count() != 1:
                continue
            use = self._uses[lowest(own)]
            if op.type == "Add" and other.bit_count() > 1:
                yield use, "shortcut"
            elif op.type == "Mul" and other.bit_count() == 1:
                is_gate = _is_activated(value)
                if is_gate != _is_activated(op.other(value)):
                    yield use, "gate" if is_gate else "up"


def _readers_past_casts(value: Value) -> Iterator[Op]:
    queue = [value]
    for value in queue:
        for op in value.readers():
            if op.type not in TRANSPARENT:
                yield op
            elif op.input(0) is value:
                queue.append(op.output)


def _is_activated(value: Value, depth: int = _LONGEST_ACTIVATION) -> bool:
    op = value.producer
    if op is None or not depth:
        return False
    if op.type in _ACTIVATIONS:
        return True
    passes = op.type in ("Mul", "Add", "Div") or op.type in SAME_SHAPE
    return passes and any(_is_activated(part, depth - 1) for part in op.inputs[:2])

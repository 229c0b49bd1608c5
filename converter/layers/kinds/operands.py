"""The constants beside a layer, and how they line up with its channels."""

from __future__ import annotations

from converter.graph import Op, Value


def channel_axis(value: Value) -> int | None:
    """A feature map's channel axis, counted from the end."""
    return None if value.channel_axis is None or value.rank is None else value.channel_axis - value.rank


def constant_operand(value: Value, op_type: str, passing: frozenset[str]) -> tuple[Op, Value, Value] | None:
    """If only an `op_type` with a constant uses `value`: that op, what it reads, and the constant."""
    found = value.sole_reader(passing)
    if found is None or found[0].type != op_type or not (constant := found[0].other(found[1])).constant:
        return None
    return (*found, constant) if constant.weight.tensor.shape else None

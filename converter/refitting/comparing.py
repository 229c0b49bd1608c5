"""Questions about a tensor's bytes that stream, stop early, and need no numpy."""

from __future__ import annotations

from collections.abc import Iterator

from converter.tensor import Stored, Tensor, ops
from converter.tensor.view import View

_GLANCE_BYTES = 64


def are_same(first: Tensor, second: Tensor) -> bool:
    """Bit for bit. They have one shape and one type."""
    if first is second or not first.size:
        return True
    if first.dtype.is_string:
        return bool((first.raw() == second.raw()).all())
    if (
        first.nbytes > 1 << 16
        and _is_in_file(first)
        and _is_in_file(second)
        and not _start_alike(first, second)
    ):
        return False
    theirs, held = _chunks(second), memoryview(b"")
    for ours in _chunks(first):
        while ours:
            held = held or next(theirs)
            length = min(len(ours), len(held))
            if bytes(ours[:length]) != bytes(held[:length]):
                return False
            ours, held = ours[length:], held[length:]
    return True


def is_uniform(tensor: Tensor) -> bool:
    size, first = tensor.dtype.itemsize, b""
    for block in _chunks(tensor):
        first = first or bytes(block[:size])
        if bytes(block[-size:]) != first or bytes(block) != first * (len(block) // size):
            return False
    return True


def _chunks(tensor: Tensor) -> Iterator[memoryview]:
    return filter(None, tensor.blocks())


def _is_in_file(tensor: Tensor) -> bool:
    inner = tensor.source if isinstance(tensor, ops.Cast) else tensor
    return isinstance(inner.base if isinstance(inner, View) else inner, Stored)


def _start_alike(first: Tensor, second: Tensor) -> bool:
    """A few elements nearly always show that a tensor was trained, and a whole block is slow to rearrange."""
    for axis in range(first.ndim):
        part = slice(1 if axis < first.ndim - 1 else _GLANCE_BYTES)
        first, second = ops.take(first, axis, part), ops.take(second, axis, part)
    return b"".join(first.blocks()) == b"".join(second.blocks())

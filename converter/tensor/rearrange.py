"""einops patterns on lazy tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from einops import EinopsError
from einops.array_api import rearrange as einops_rearrange

from converter.tensor import steps
from converter.tensor.entry import Entry


class _Operand:
    """A tensor that is also its own array namespace: as much of the array API as einops needs."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.shape = entry.tensor.shape
        self.ndim = entry.tensor.ndim

    def __array_namespace__(self) -> type[_Operand]:
        return _Operand

    def reshape(self, shape: Sequence[int]) -> _Operand:
        return _Operand(steps.reshape(self.entry, shape))

    def permute_dims(self, axes: Sequence[int]) -> _Operand:
        return _Operand(steps.transpose(self.entry, axes))


def rearrange(entry: Entry, pattern: str, sizes: Mapping[str, int]) -> Entry:
    try:
        result: _Operand = einops_rearrange(_Operand(entry), pattern, **sizes)
    except (EinopsError, ArithmeticError, TypeError) as error:
        raise ValueError(str(error).strip().splitlines()[-1].strip()) from error
    return result.entry

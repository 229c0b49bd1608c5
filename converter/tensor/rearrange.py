"""einops patterns on lazy tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from einops import EinopsError
from einops.array_api import rearrange as einops_rearrange

from converter.tensor import ops
from converter.tensor.base import Tensor


class _Operand:
    """A tensor that is also its own array namespace: as much of the array API as einops needs."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tensor.shape
        self.ndim = tensor.ndim

    def __array_namespace__(self) -> type[_Operand]:
        return _Operand

    def reshape(self, shape: Sequence[int]) -> _Operand:
        return _Operand(ops.reshape(self.tensor, shape))

    def permute_dims(self, axes: Sequence[int]) -> _Operand:
        return _Operand(ops.transpose(self.tensor, axes))


def rearrange(tensor: Tensor, pattern: str, sizes: Mapping[str, int]) -> Tensor:
    try:
        result: _Operand = einops_rearrange(_Operand(tensor), pattern, **sizes)
    except (EinopsError, ArithmeticError, TypeError) as error:
        raise ValueError(str(error).strip().splitlines()[-1].strip()) from error
    return result.tensor

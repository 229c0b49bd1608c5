"""Takes apart the operations that hold several weights. Each gives None if there is nothing to take apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_aten = torch.ops.aten


def _along_channels(vector: Any, like: Any) -> Any:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def _affine(x: Any, weight: Any, bias: Any, shaped: Callable[[Any, Any], Any] = _along_channels) -> Any:
    x = x if weight is None else x * shaped(weight, x).to(x.dtype)
    return x if bias is None else x + shaped(bias, x).to(x.dtype)


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    return None if bias is None else _affine(_aten.convolution(x, weight, None, *settings), None, bias)


def _scripted_convolution(*args: Any) -> Any:
    return _aten.convolution(*args[:9])


def _product(multiply: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def split(bias: Any, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Any:
        product = multiply(left, right) if alpha == 1 else multiply(left, right) * alpha
        return product if beta == 0 else product + (bias if beta == 1 else bias * beta)

    return split


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: float, eps: float
) -> Any:
    if not training:
        x = (x - _along_channels(mean, x)) * _along_channels((var + eps).rsqrt(), x)
    elif weight is None and bias is None:
        return None
    else:
        x = _aten.native_batch_norm(x, None, None, None, None, True, 0.0, eps)[0]
    return _affine(x, weight, bias), x.new_empty(0), x.new_empty(0)


def _inference_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, _: float, eps: float) -> Any:
    return _batch_norm(x, weight, bias, mean, var, False, 0.0, eps)


def _cudnn_batch_norm(x: Any, *args: Any) -> Any:
    return (*(_batch_norm(x, *args) or _aten.native_batch_norm(x, *args)), x.new_empty(0, dtype=torch.uint8))


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    if weight is None and bias is None:
        return None
    x, *statistics = _aten.native_layer_norm(x, shape, None, None, eps)
    return _affine(x, weight, bias, lambda vector, _: vector), *statistics


def _rms_norm(x: Any, shape: Any, weight: Any, eps: float | None) -> Any:
    if weight is None:
        return None
    x, statistic = _aten._fused_rms_norm(x, shape, None, eps)
    return x * weight, statistic


def _group_norm(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    if weight is None and bias is None:
        return None
    x, *statistics = _aten.native_group_norm(x, None, None, *settings)
    return _affine(x, weight, bias), *statistics


def _add_of(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda base, left, right, *, value=1: (
        (combine(left, right) if value == 1 else combine(left, right) * value) + base
    )


SPLITS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "_convolution": _scripted_convolution,
    "addmm": _product(torch.mm),
    "addmv": _product(torch.mv),
    "baddbmm": _product(torch.bmm),
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _inference_batch_norm,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "miopen_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "addcmul": _add_of(torch.mul),
    "addcdiv": _add_of(torch.div),
}

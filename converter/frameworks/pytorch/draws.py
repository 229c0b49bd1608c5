"""Stand-ins for PyTorch's random functions, which give the reference's noise."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from converter.proof import noise
from converter.tensor import Array, Shape


def _standard(name: str, values: Callable[[Shape], Array]) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """The real function still reads the arguments, and so settles the shape, the type and the device."""

    def standing_in(real: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: _like(real(*args, **kwargs), values)

    for each in (name, f"{name}_like"):
        yield torch, each, standing_in(getattr(torch, each))


def _like(tensor: Any, values: Callable[[Shape], Array]) -> Any:
    return torch.from_numpy(values(tuple(tensor.shape))).to(tensor.device, tensor.dtype)


def _normal(mean: Any = 0.0, std: Any = 1.0, *args: Any, **kwargs: Any) -> Any:
    return _like(_REAL_NORMAL(mean, std, *args, **kwargs), noise.normal) * std + mean


def _fill_normal(tensor: Any, mean: float = 0.0, std: float = 1.0, **_: Any) -> Any:
    return tensor.copy_(_like(tensor, noise.normal) * std + mean)


def _fill_uniform(tensor: Any, low: float = 0.0, to: float = 1.0, **_: Any) -> Any:
    return tensor.copy_(_like(tensor, noise.uniform) * (to - low) + low)


_REAL_NORMAL = torch.normal
DRAWS: list[tuple[Any, str, Callable[..., Any]]] = [
    *_standard("randn", noise.normal),
    *_standard("rand", noise.uniform),
    (torch, "normal", _normal),
    (torch.Tensor, "normal_", _fill_normal),
    (torch.Tensor, "uniform_", _fill_uniform),
]

"""Stand-ins for PyTorch's random functions. They give the reference's noise, or none if it draws none."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from converter.proof import noise
from converter.proof.calling import replaced
from converter.tensor import Array, Shape

_Draw = tuple[Any, str, Callable[..., Any]]
# From a drawn tensor and the noise of its kind, to the standard values that it gets.
_Source = Callable[[Any, Callable[[Shape], Array]], Any]
# Other threads, and code that has kept a stand-in for later, draw as they always do.
_SOURCE: ContextVar[_Source | None] = ContextVar("source", default=None)
_MARK = "_stands_for_noise"


def take_silence(tensor: Any) -> bool:
    """Whether it was given zeros in the place of random numbers. It says so once, as it may be written to."""
    return bool(vars(tensor).pop(_MARK, False))


def _stand_in(real: Callable[..., Any], draw: Callable[..., Any], is_noisy: bool) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        source = _SOURCE.get()
        # A file without noise may hold the numbers of a seeded generator.
        if source is None or (kwargs.get("generator") is not None and not is_noisy):
            return real(*args, **kwargs)
        return draw(source, real, *args, **kwargs)

    return stand_in


def _shared(tensor: Any, values: Callable[[Shape], Array]) -> Any:
    return torch.from_numpy(values(tuple(tensor.shape))).to(tensor.device, tensor.dtype)


def _standard(values: Callable[[Shape], Array], source: _Source, real: Any, *args: Any, **kwargs: Any) -> Any:
    """The real function still reads the arguments, and so settles the shape, the type and the device."""
    return source(real(*args, **kwargs), values)


def _normal(source: _Source, real: Any, mean: Any = 0.0, std: Any = 1.0, *args: Any, **kwargs: Any) -> Any:
    return source(real(mean, std, *args, **kwargs), noise.normal) * std + mean


def _fill_normal(source: _Source, _: Any, tensor: Any, mean: float = 0.0, std: float = 1.0, **__: Any) -> Any:
    return _filled(tensor, source(tensor, noise.normal), mean, std)


def _fill_uniform(source: _Source, _: Any, tensor: Any, low: float = 0.0, to: float = 1.0, **__: Any) -> Any:
    return _filled(tensor, source(tensor, noise.uniform), low, to - low)


def _filled(tensor: Any, standard: Any, start: float, width: float) -> Any:
    is_zero = take_silence(standard) and not start
    tensor.copy_(standard * width + start)
    if is_zero:
        setattr(tensor, _MARK, True)
    return tensor


def _bernoulli(source: _Source, _: Any, input: Any, p: Any = None, **__: Any) -> Any:
    drawn = source(torch.empty(input.shape, device=input.device), noise.uniform)
    return (drawn < (input if p is None else p)).to(input.dtype)


def _fill_bernoulli(source: _Source, real: Any, tensor: Any, p: Any = 0.5, **_: Any) -> Any:
    return tensor.copy_(_bernoulli(source, real, tensor, p))


_DRAWS: tuple[_Draw, ...] = (
    *((torch, name, partial(_standard, noise.normal)) for name in ("randn", "randn_like")),
    *((torch, name, partial(_standard, noise.uniform)) for name in ("rand", "rand_like")),
    (torch, "normal", _normal),
    (torch.Tensor, "normal_", _fill_normal),
    (torch.Tensor, "uniform_", _fill_uniform),
)
# No outcome of these stands for the absence of noise.
_COIN_TOSSES: tuple[_Draw, ...] = (
    (torch, "bernoulli", _bernoulli),
    (torch.Tensor, "bernoulli", _bernoulli),
    (torch.Tensor, "bernoulli_", _fill_bernoulli),
)


@contextmanager
def standing_in(modules: Iterable[Any], is_noisy: bool, on_silence: Callable[[], object]) -> Iterator[None]:
    """Also under the names that the code of the `modules` has imported from torch."""

    def silence(tensor: Any, _values: object) -> Any:
        on_silence()
        zeros = torch.zeros_like(tensor)
        setattr(zeros, _MARK, True)
        return zeros

    stand_ins = {
        (owner, name): _stand_in(getattr(owner, name), draw, is_noisy)
        for owner, name, draw in (_DRAWS + _COIN_TOSSES if is_noisy else _DRAWS)
    }
    imported = {id(getattr(torch, name)): each for (owner, name), each in stand_ins.items() if owner is torch}
    homes = {cls.__module__ for kind in set(map(type, modules)) for cls in kind.__mro__}
    for home in filter(None, map(sys.modules.get, homes)):
        stand_ins |= {(home, name): imported[id(v)] for name, v in vars(home).items() if id(v) in imported}
    with ExitStack() as stack:
        stack.callback(_SOURCE.reset, _SOURCE.set(_shared if is_noisy else silence))
        for (owner, name), stand_in in stand_ins.items():
            stack.enter_context(replaced(owner, name, stand_in))
        yield

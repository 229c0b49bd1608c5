"""Operations on feature maps, which are [batch, channels, positions...] until they are arranged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from converter.generation.batching import keep_apart
from converter.generation.building import emit
from converter.generation.program import InvalidError, Shape, Type, Var
from converter.generation.sizes import exact_quotient


class Window(NamedTuple):
    """Each has an item for each axis of positions. A pad is a pair."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[tuple[Any, Any], ...]
    dilations: tuple[int, ...]

    @property
    def reaches(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations)]

    @property
    def is_padded(self) -> bool:
        return any(pair != (0, 0) for pair in self.pads)

    @property
    def is_even(self) -> bool:
        """Whether each axis has the same fixed pad on both sides."""
        return all(isinstance(before, int) and before == after >= 0 for before, after in self.pads)

    @property
    def keeps_size(self) -> bool:
        """Whether it is padded as "same" pads, with no stride."""
        halves = tuple(((reach - 1) // 2, reach // 2) for reach in self.reaches)
        return set(self.strides) == {1} and self.pads == halves

    def unpadded(self) -> Window:
        return self._replace(pads=((0, 0),) * len(self.kernel))

    def positions(self, x: Var) -> Shape:
        self.check(x)
        parts = zip(x.shape[2:], self.pads, self.reaches, self.strides, strict=True)
        sizes = tuple((size + sum(pair) - reach + stride) // stride for size, pair, reach, stride in parts)
        if any(isinstance(size, int) and size < 1 for size in sizes):
            raise InvalidError("its window is larger than its input")
        return sizes

    def check(self, x: Var) -> None:
        if x.rank != len(self.kernel) + 2:
            raise InvalidError(f"a {len(self.kernel)}-D window does not fit {x.rank} dimensions")
        keep_apart(x.shape[1:])


def window_of(args: Any) -> Window:
    return Window(*(args[name] for name in Window._fields))


def conv(x: Var, weight: Var, bias: Var | None, window: Window, groups: int) -> Var:
    keep_apart(weight.shape)
    type = Type(x.dtype, (x.shape[0], weight.shape[0], *window.positions(x)))
    return emit("conv", type, x=x, weight=weight, bias=bias, **window._asdict(), groups=groups)


def conv_transpose(x: Var, weight: Var, bias: Var | None, window: Window, groups: int) -> Var:
    """The pads are cut from the result. A negative one extends it."""
    window.check(x)
    keep_apart(weight.shape)
    parts = zip(x.shape[2:], window.pads, window.reaches, window.strides)
    positions = ((size - 1) * stride + reach - sum(pair) for size, pair, reach, stride in parts)
    type = Type(x.dtype, (x.shape[0], weight.shape[1] * groups, *positions))
    return emit("conv_transpose", type, x=x, weight=weight, bias=bias, **window._asdict(), groups=groups)


def pool(op: str, x: Var, window: Window, extra: Sequence[Any] = (), counts_pads: bool = True) -> Var:
    """`op` is max_pool or avg_pool. `extra` is what rounding the size up adds behind each pad."""
    extra = tuple(extra) if any(each != 0 for each in extra) else ()
    whole = tuple((before, after + more) for (before, after), more in zip(window.pads, extra)) or window.pads
    type = Type(x.dtype, (*x.shape[:2], *window._replace(pads=whole).positions(x)))
    counts_pads = counts_pads or not window.is_padded
    return emit(op, type, x=x, **window._asdict(), extra=extra, counts_pads=counts_pads)


class Sampling(NamedTuple):
    """How ONNX's Resize finds its values. `rounding` is for "nearest", and `cubic` for that mode."""

    mode: str
    coordinates: str
    rounding: str
    cubic: float
    excludes_outside: bool

    @property
    def repeats(self) -> bool:
        """Whether, for a whole scale, it gives each element that many times."""
        if self.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
            return self.mode == "nearest" and self.rounding == "floor"
        return self.mode == "nearest" and "half_pixel" in self.coordinates and "round" in self.rounding


def are_whole(scales: Sequence[Any]) -> bool:
    """Whether each is a fixed whole number. Then it is also the ratio of the two sizes."""
    return all(isinstance(scale, int | float) and scale % 1 == 0 for scale in scales)


def resize(x: Var, shape: Shape, scales: Sequence[Any] | None, sampling: Sampling) -> Var:
    """Without `scales`, they are the ratios of the sizes."""
    is_scaled = scales is not None and any(scale != 1 for scale in scales)
    if shape == x.shape and not is_scaled:
        return x
    keep_apart(before for before, after in zip(x.shape, shape) if before != after)
    ratios = [exact_quotient(after, before) for before, after in zip(x.shape, shape)]
    if scales is None and all(isinstance(ratio, int) for ratio in ratios):
        scales = ratios
    is_spatial = x.rank > 2 and shape[:2] == x.shape[:2] and set((scales or [1])[:2]) == {1}
    args = {"shape": shape, "scales": scales, "is_spatial": is_spatial, **sampling._asdict()}
    return emit("resize", Type(x.dtype, shape), x=x, **args)

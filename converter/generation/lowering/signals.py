"""Fourier transforms and their windows. A complex number is a last axis of length 2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from converter.generation.building import emit_several
from converter.generation.lowering.call import Call, Rule, type_named
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import lookups, shaping
from converter.generation.program import Var
from converter.generation.sizes import larger

_WINDOWS = {
    "HannWindow": (0.5, 0.5),
    "HammingWindow": (25 / 46, 21 / 46),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}

_SETTABLE_HAMMING = 29


def _parts(x: Var) -> list[Var]:
    real = shaping.select(x, -1, 0)
    return [real, shaping.select(x, -1, 1) if x.shape[-1] == 2 else shaping.full(real.shape, 0.0, x.dtype)]


def _transform(real: Var, imaginary: Var) -> Sequence[Var]:
    """Along the last axis."""
    ar.along(real, -1)
    return emit_several("fft", [real.type] * 2, {"real": real, "imaginary": imaginary})


def _with_length(x: Var, length: Any) -> Var:
    x = shaping.part(x, -1, None, length)
    return shaping.pad(x, [*[(0, 0)] * (x.rank - 1), (0, larger(length - x.shape[-1], 0))])


def _dft(call: Call) -> Var:
    x, is_inverse, is_half = call.array(), call.get("inverse"), call.get("onesided")
    (axis,) = ar.axes_of(x, call.fixed(2, "axis") or [1 if call.op.opset < 20 else -2])
    given = x.shape[axis]
    length = call.number(1, default=2 * (given - 1) if is_inverse and is_half else given)
    parts = [shaping.move_axis(part, axis, -1) for part in _parts(x)]
    if is_inverse and is_half:
        # The other half mirrors this one.
        halves = [_with_length(part, length // 2 + 1) for part in parts]
        mirrored = [shaping.flip(shaping.part(half, -1, 1, (length + 1) // 2), [-1]) for half in halves]
        parts = [shaping.concat(pair, -1) for pair in zip(halves, (mirrored[0], ar.neg(mirrored[1])))]
    parts = [_with_length(part, length) for part in parts]
    if is_inverse:
        results = [ar.div(part, length) for part in _transform(*parts[::-1])[::-1]][: 1 if is_half else 2]
    else:
        results = [
            shaping.part(part, -1, None, length // 2 + 1 if is_half else None) for part in _transform(*parts)
        ]
    return shaping.stack([shaping.move_axis(part, -1, axis) for part in results], -1)


def _stft(call: Call) -> Var:
    x, step, window = call.array(), call.required_number(1), call.optional(2)
    x = x if x.rank == 3 else shaping.unsqueeze(x, [-1])
    length = call.number(3, default=window and window.shape[0])
    starts = ar.mul(shaping.arange(0, (x.shape[1] - length) // step + 1), step)
    places = ar.add(shaping.unsqueeze(starts, [1]), shaping.arange(0, length))
    frames = lookups.take(x, places, 1)
    frames = frames if window is None else ar.mul(frames, shaping.unsqueeze(window, [1]))
    bins = length // 2 + 1 if call.get("onesided", 1) else None
    return shaping.stack([shaping.part(part, -1, None, bins) for part in _transform(*_parts(frames))], -1)


def _window(call: Call) -> Var:
    length, (middle, *factors) = call.required_number(0), _WINDOWS[call.type]
    if call.type == "HammingWindow" and call.op.opset >= _SETTABLE_HAMMING:
        middle, factors = call.get("alpha", 0.54), [call.get("beta", 0.46)]
    steps = shaping.arange(0, length, 1, "float32")
    angles = ar.div(ar.mul(steps, 2 * math.pi), length - (not call.get("periodic", 1)))
    window: Any = middle
    for order, factor in enumerate(factors, 1):
        window = ar.add(
            ar.mul(ar.elementwise("cos", x=ar.mul(angles, order)), factor * (-1) ** order), window
        )
    return ar.cast(window, type_named(call.get("output_datatype", 1)))


RULES: dict[str, Rule] = {"DFT": _dft, "STFT": _stft, **dict.fromkeys(_WINDOWS, _window)}

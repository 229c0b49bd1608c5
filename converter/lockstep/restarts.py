"""Lets the search go on from the ONNX model's value, after steps without weights that magnify rounding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from converter.lockstep.replay import ReplayError
from converter.lockstep.sites import Family, Site, sites_of
from converter.lockstep.spots import Spot
from converter.lockstep.tape import Role, Var, upstream
from converter.lockstep.turn import Stage, Turn
from converter.proof.drift import differs, in_order_of

# Steps are unstable if a relative change of this size before them comes out this many times as large.
_NUDGE, _GAIN = 1e-5, 100
_MOST_STEPS = 200


def restart(turn: Turn) -> bool:
    """Whether a layer's input has given way to the ONNX model's. The proof judges the steps before it."""
    if turn.site.family is not Family.PRODUCT or turn.site.data[0].role is not Role.ACTIVATION:
        return False
    stage, (data,) = turn.stage, turn.site.data
    with suppress(ReplayError):
        if not (fitting := _inputs(turn.direct, data.size) or _inputs(turn.nearby, data.size)):
            return False
        ours, drifted = stage.replay.array(data), []
        for var in filter(stage.probe.has_array, fitting):
            if (view := in_order_of(theirs := stage.probe.array(var), ours)) is not None:
                if not differs(theirs, view, stage.locator.tolerance):
                    return False
                drifted.append(var)
        if drifted and _is_unstable(stage, data):
            theirs, own = stage.probe.array(drifted[0]), ours.copy()
            view = in_order_of(theirs, own)
            assert view is not None
            view[...] = theirs.reshape(view.shape)
            stage.replay.pin(data, own)
            stage.locator.state(data, Spot(tuple(stage.locator.twins(data)), True))
            return True
    return False


def _inputs(sites: Sequence[Site], size: int) -> list[Var]:
    offered = dict.fromkeys(site.data[0] for site in sites if site.family is Family.PRODUCT)
    return [var for var in offered if var.size == size]


def _is_unstable(stage: Stage, end: Var) -> bool:
    """Whether the steps since the last weights start from the ONNX model's values, and magnify a nudge."""

    def is_weightless(var: Var) -> bool:
        return var.role is Role.ACTIVATION and var.node is not None and not any(sites_of(var.node))

    behind = upstream([end], is_weightless)
    starts = [
        var for var in behind if var.role is Role.ACTIVATION and var.is_float and not is_weightless(var)
    ]
    if len(behind) > _MOST_STEPS or not all(stage.locator.spot(var).is_exact for var in starts):
        return False
    return _magnifies(stage, starts, end, is_weightless)


def magnifies_rounding(stage: Stage, ends: Sequence[Var]) -> bool:
    """Whether the steps to these values, from the last ones that the ONNX model has too, magnify a nudge."""

    def is_own(var: Var) -> bool:
        return var.role is Role.ACTIVATION and var.node is not None and not stage.locator.spot(var).is_exact

    with suppress(ReplayError):
        for end in (var for var in ends if var.is_float and is_own(var)):
            behind = upstream([end], is_own)
            starts = [v for v in behind if v.role is Role.ACTIVATION and v.is_float and not is_own(v)]
            if _magnifies(stage, starts, end, is_own):
                return True
    return False


def _magnifies(stage: Stage, starts: Sequence[Var], end: Var, is_between: Callable[[Var], bool]) -> bool:
    random, replay = np.random.default_rng(0), stage.replay
    nudged = {
        var: np.asarray(replay.array(var) * random.uniform(1 - _NUDGE, 1 + _NUDGE, var.shape), np.float32)
        for var in starts
    }
    return differs(replay.array(end), replay.evaluate(end, nudged, is_between), _NUDGE * _GAIN)

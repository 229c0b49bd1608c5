"""Decides whether a port's outputs are the reference's, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from converter.proof.outputs import aligned, errors_of, largest_error, scale_of
from converter.proof.precision import Precision
from converter.proof.result import OutputCheck
from converter.tensor import Array

if TYPE_CHECKING:
    from converter.proof.rounding import Spread

ATOL = 1e-6
# Right float32 ports mostly stay within this share of an element, and a wrong epsilon starts at 7e-5.
RTOL = 4e-5
# The default atol shrinks with a small output, so that it hides nothing there.
_LARGEST_SHARE_OF_ATOL = 1e-5
# How many standard deviations an element may be off. Float32's are less well known than a half type's.
_DEVIATIONS, _HALF_DEVIATIONS = 12, 7
# Counts of noisy runs. After each, the worst error settles it if it is below or above these many allowances.
_STAGES = ((3, 0.3, 30), (8, 1, 3), (32, 1, 1))
# If rounding excuses this share of a typical element, passing would prove nothing.
_VACUOUS, _HALF_VACUOUS = 0.1, 0.7
# This many times that share shows after a few runs already.
_CLEARLY = 3
# At a cut, rounding may decide this share of the elements, as it decides the phase of a silent frequency.
_MOST_UNDECIDED = 1 / 3
_SAMPLE = 1 << 16


class Tolerance(NamedTuple):
    """What the user asked for. With an `rtol`, nothing that is measured widens it."""

    atol: float | None = None
    rtol: float | None = None


class Comparison:
    """One output of both models."""

    # Whether a few noisy runs can show that an error is beyond rounding.
    is_smooth = True

    def __init__(
        self, name: str, wanted: Array, got: Array | None, may_move: bool, tolerance: Tolerance
    ) -> None:
        self.name, self.wanted = name, wanted
        self._tolerance, self._is_missing = tolerance, got is None
        self.is_exact = wanted.dtype.kind in "biu"
        fitting = [] if got is None else aligned(got, wanted.shape, may_move)
        self.problem = _problem(wanted, got, bool(fitting))
        self.scale = 0.0 if wanted.dtype == object else scale_of(wanted)
        self._allowed: Array | float = 0.0
        if not self.problem:
            best = min(fitting, key=lambda array: largest_error(wanted, array)) if fitting[1:] else fitting[0]
            self.errors = errors_of(wanted, best)
            self._allowed = self._usual = self._usual_allowance()

    def check(self) -> OutputCheck:
        """For the largest error that is past its allowance, or else for the largest of all."""
        result = OutputCheck(
            self.name, self.wanted.shape, 0.0, self.scale, 0.0, self.problem, self._is_missing
        )
        if self.problem:
            return result._replace(error=math.inf)
        if not self.errors.size:
            return result
        past = self.errors > self._allowed
        at = np.argmax(np.where(past, self.errors, 0) if past.any() else self.errors)
        allowed = np.broadcast_to(self._allowed, self.errors.shape)
        return result._replace(error=float(self.errors.flat[at]), allowed=float(allowed.flat[at]))

    def widened(self, spread: Array, deviations: float) -> Array:
        """The allowance, given each element's standard deviation."""
        if self.is_exact:
            # A near tie, which rounding can decide either way.
            return np.where(spread > 0, self.errors, 0)
        # An element's few samples may all be small by chance.
        return np.asarray(np.maximum(self._usual, deviations * np.maximum(spread, _typical(spread))))

    def excess(self, allowed: Array) -> float:
        """How many times its allowance the worst error is, of those that need a measured one."""
        if self.is_exact:
            return 2.0 * bool((self.errors > allowed).any())
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            return float(np.max(self.errors / allowed, initial=0, where=self.errors > self._usual))

    def is_vacuous(self, spread: Array, deviations: float, share: float) -> bool:
        if self.is_exact:
            return bool(np.mean(spread > 0) > 0.5)
        signal = np.abs(self.wanted) <= self.scale
        allowed, size = (_root_mean_square(array[signal]) for array in (deviations * spread, self.wanted))
        # A saturated sigmoid has nothing to show, and no port could be nearer to it.
        return allowed > max(share * size, 2 * ATOL)

    def allow(self, allowed: Array) -> None:
        if self._tolerance.rtol is None:
            self._allowed = allowed

    def _usual_allowance(self) -> Array | float:
        atol, rtol = self._tolerance
        if self.is_exact:
            return 0.0
        if rtol is not None:
            return (ATOL if atol is None else atol) + rtol * self.scale
        magnitudes = np.abs(self.wanted, dtype=self.errors.dtype)
        magnitudes = np.where(np.isfinite(magnitudes), magnitudes, 0)
        floor = min(ATOL, _LARGEST_SHARE_OF_ATOL * self.scale or ATOL) if atol is None else atol
        return np.asarray(floor + RTOL * np.maximum(magnitudes, min(_typical(magnitudes), self.scale)))


class CutComparison(Comparison):
    """A value inside both models, of which rounding may make some elements jump."""

    is_smooth = False

    def is_vacuous(self, spread: Array, deviations: float, share: float) -> bool:
        size = _root_mean_square(self.wanted[np.abs(self.wanted) <= self.scale])
        return bool(np.mean(deviations * spread > share * size) > _MOST_UNDECIDED)


def judge(
    comparisons: Mapping[str, Comparison], measure: Callable[[Mapping[str, Array]], tuple[Precision, Spread]]
) -> tuple[list[OutputCheck], bool]:
    """The checks, and whether rounding is all that keeps them from passing. Measures only if it must."""
    checks = {name: each.check() for name, each in comparisons.items()}
    doubtful = {
        name: comparisons[name] for name, check in checks.items() if not (check.passed or check.is_missing)
    }
    if not doubtful or any(math.isinf(checks[name].error) for name in doubtful):
        return list(checks.values()), False
    precision, spread = measure({name: each.wanted for name, each in doubtful.items()})
    deviations, share = (_HALF_DEVIATIONS, _HALF_VACUOUS) if precision.is_half else (_DEVIATIONS, _VACUOUS)
    for runs, safe, hopeless in _STAGES:
        spread.extend_to(runs)
        allowed = {name: each.widened(spread.of(name), deviations) for name, each in doubtful.items()}
        excess = {name: each.excess(allowed[name]) for name, each in doubtful.items()}
        worst, is_smooth = max(excess.values()), all(each.is_smooth for each in doubtful.values())
        is_futile = all(
            each.is_vacuous(spread.of(name), deviations, _CLEARLY * share) for name, each in doubtful.items()
        )
        if worst <= safe or (worst > hopeless and is_smooth) or is_futile:
            break
    is_wrong = False
    for name, each in doubtful.items():
        if name not in spread.reshaped and not each.is_vacuous(spread.of(name), deviations, share):
            each.allow(allowed[name])
            checks[name] = each.check()
            is_wrong |= excess[name] > 1
    return list(checks.values()), not is_wrong and not all(checks[name].passed for name in doubtful)


def _problem(wanted: Array, got: Array | None, fits: bool) -> str | None:
    if wanted.dtype == object:
        return "it is not made of real numbers, so cannot be compared; choose the others with --outputs"
    if got is None:
        return "your model returns nothing for it"
    if not fits:
        return f"your model returns the shape {list(got.shape)}"
    if np.isnan(wanted).any():
        return "the ONNX model itself gives NaN on these inputs; supply others"
    return None


def _typical(magnitudes: Array) -> float:
    """The lower median, of a sample if there are many."""
    flat = magnitudes.reshape(-1)
    if flat.size > _SAMPLE:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLE)]
    middle = (flat.size - 1) // 2
    return float(np.partition(flat, middle)[middle]) if flat.size else 0.0


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0

"""Meets a group of goals that share stored tensors, and checks the result by running the steps forwards."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from converter.errors import ConversionError
from converter.refitting.comparing import are_same
from converter.refitting.goals import Fold, Goal, Unfit
from converter.refitting.requantising import Requantiser
from converter.refitting.solution import Solution
from converter.refitting.undoing import Fitter, Quantised, misses
from converter.tensor import Array, Entry, Tensor, ops
from converter.text import listed

# One goal's operand may be another's result, as a variance is for the scale that makes up for it.
_MOST_ROUNDS = 4
_Aim = tuple[str, Entry, Array]


def fit_group(solution: Solution, group: Sequence[Goal | Fold], loosely: bool) -> None:
    fitter = Fitter(solution.tensors, solution.quantised)
    keys = list(dict.fromkeys(goal.key for goal in group))
    try:
        with np.errstate(all="ignore"):
            _meet(fitter, [_aim(fitter, goal, loosely) for goal in group if isinstance(goal, Goal)], loosely)
            folds = (fold for fold in group if isinstance(fold, Fold))
            _meet(fitter, [(key, entry, fitter.value(entry) * a + b) for key, entry, a, b in folds], False)
            changed = fitter.quantised.maps[0]
            _keep(solution, fitter.new)
            _requantise(solution, list(changed.values()))
    except Unfit:
        raise
    except (ConversionError, ValueError) as error:
        raise Unfit(f"{listed(keys)}: {error}") from error
    for key, weight in changed.items():
        solution.quantised[key] = weight._replace(floats=solution.spool.keep(weight.floats))


def _aim(fitter: Fitter, goal: Goal, loosely: bool) -> _Aim:
    """An element that is still as the port gave it asks for no change however it was rounded."""
    wanted, now = ops.values(goal.wanted), fitter.value(goal.entry)
    if not loosely:
        try:
            ported = ops.values(ops.cast(goal.entry.tensor, goal.wanted.dtype))
        except ConversionError:
            ported = now
        wanted = np.where(ported == wanted, now, wanted)
    return goal.key, goal.entry, wanted


def _meet(fitter: Fitter, aims: Sequence[_Aim], loosely: bool) -> None:
    def missed(entry: Entry, wanted: Array) -> Array:
        return np.asarray(misses(fitter.value(entry), wanted, fitter.room(entry)))

    changes = [
        missed(entry, wanted) if loosely else np.asarray(fitter.value(entry) != wanted)
        for _, entry, wanted in aims
    ]
    for _ in range(_MOST_ROUNDS):
        for (_, entry, wanted), told in zip(aims, changes):
            fitter.fit(entry, wanted, told)
        changes = [missed(entry, wanted) for _, entry, wanted in aims]
        if not any(told.any() for told in changes):
            return
    failed = [aim for aim, told in zip(aims, changes) if told.any()]
    problems = []
    for key, entry, _ in failed:
        rivals = [other for other, own, _ in aims if other != key and {*own.sources} & {*entry.sources}]
        if not entry.sources:
            problems.append(f"{key!r} has changed, and the graph has no place for it")
        elif rivals:
            problems.append(
                f"{key!r} and {listed(rivals)} all come from {listed(entry.sources)}, and no longer agree"
            )
        else:
            problems.append(f"{key!r}: no values of {listed(entry.sources)} give it")
    raise Unfit(*problems, sources=(name for _, entry, _ in aims for name in entry.sources))


def _keep(solution: Solution, new: dict[str, Tensor]) -> None:
    for name, tensor in new.items():
        old = solution.model.tensors[name]
        if are_same(stored := solution.spool.keep(ops.cast(tensor, old.dtype)), old):
            solution.new.pop(name, None)
        else:
            solution.new[name] = stored


def _requantise(solution: Solution, weights: Sequence[Quantised]) -> None:
    requantiser = Requantiser(solution.tensors, solution.read_often)
    errors = []
    for weight in weights:
        requantiser.requantise(weight)
        errors.append(requantiser.error(weight))
    for weight, error in zip(weights, errors):
        if requantiser.error(weight) > 2 * error + 1e-6:
            raise ValueError(f"{weight.entry.sources[0]!r} shares its scale with a weight that needs another")
        solution.errors[weight.entry.sources[0]] = error
        if requantiser.loses_tuning(weight):
            solution.rounded_away.add(weight.entry.sources[0])
    _keep(solution, requantiser.new)

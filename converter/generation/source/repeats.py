"""Finds the run of statements whose repeats would save the most source as a class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from converter.generation.program import Var, variables
from converter.generation.source.statements import Member, Routine, Statement

# The bound keeps the time linear in the number of statements.
_LONGEST = 320
_MOST_INPUTS, _MOST_RESULTS = 10, 5
# In lines of source: a class's own, a call's, and what a statement that is no layer takes.
_CLASS_COST, _CALL_COST, _STATEMENT_COST = 7, 0.9, 0.45
_INPUT_COST, _RESULT_COST = 0.4, 1.5
# Blocks that follow one another are the model's own, and go before the pieces that they share.
_IN_A_ROW = 2.0
_OPENING_BONUS = 0.7


class Repeat(NamedTuple):
    """`places` holds a routine's number and a start in it; `results`, a statement's offset and an output.

    With `is_shared`, every place uses the very same members.
    """

    saving: float
    places: list[tuple[int, int]]
    length: int
    results: list[tuple[int, int]]
    is_shared: bool


def boundary(run: Sequence[Statement]) -> dict[Var, str]:
    """What it reads from outside, arrays first, each with a hint at its name."""
    made, inputs = {var for statement in run for var in statement.outputs}, dict[Var, str]()
    for statement in run:
        for var, hint in zip(statement.operands, statement.hints):
            if var not in made:
                inputs.setdefault(var, hint)
    return dict(sorted(inputs.items(), key=lambda item: item[0].kind == "number"))


class _Text:
    """A routine, with where each value is made and last read."""

    def __init__(self, routine: Routine) -> None:
        self.statements = routine.statements
        self.made = {
            var: (at, slot) for at, s in enumerate(self.statements) for slot, var in enumerate(s.outputs)
        }
        self.last = {var: at for at, statement in enumerate(self.statements) for var in statement.reads}
        self.last |= dict.fromkeys(variables(routine.results), len(self.statements))


class _Window:
    """A run that grows from one start."""

    def __init__(self, number: int, text: _Text, start: int) -> None:
        self.number, self.text, self.start = number, text, start
        self.inputs: dict[Var, int] = {}
        self.alive: set[Var] = set()

    def opening(self) -> int:
        """People start a block where a shortcut leaves, or else with a layer that is no norm."""
        for at in range(self.start, len(self.text.statements)):
            first = self.text.statements[at]
            if first.operands:
                is_forked = self.text.last[first.operands[0]] > at
                return 0 if is_forked else -1 if first.member and "norm" not in first.op else -2
        return 0

    def take(self, offset: int, owners: Mapping[Member, int]) -> Hashable:
        """Adds a statement, and gives what must be equal in every repeat."""
        text, at = self.text, self.start + offset
        statement, wiring = text.statements[at], list[object]()
        for var in statement.operands:
            place, slot = text.made.get(var, (-1, 0))
            is_own = place >= self.start
            wiring.append(
                (at - place, slot) if is_own else (self.inputs.setdefault(var, len(self.inputs)), var.kind)
            )
            if text.last[var] == at:
                self.alive.discard(var)
        self.alive.update(var for var in statement.outputs if var in text.last)
        member = statement.member
        return statement.kind, tuple(wiring), member if member and owners[member] > 1 else None


def best_repeat(routines: Sequence[Routine], owners: Counter[Member]) -> Repeat | None:
    """`owners` counts the statements that use each member."""
    best = None
    for windows, length, cost in _groups(routines, owners):
        results = max(len(window.alive) for window in windows)
        inputs = len(windows[0].inputs)
        in_a_row = sum(a.number == b.number and a.start + length == b.start for a, b in pairwise(windows))
        each = _INPUT_COST * max(inputs - 1, 0) + _RESULT_COST * (results - 1)
        saving = (
            (len(windows) - 1) * cost
            - (len(windows) - in_a_row) * _CALL_COST
            - len(windows) * each
            - _CLASS_COST
        )
        # Two layers in a row are worth a list even where it is no shorter.
        saving += in_a_row * (cost - 3) * (_IN_A_ROW - 1) / (1 if results == 1 else 2)
        saving += len(windows) * _OPENING_BONUS * windows[0].opening()
        if saving > (best.saving if best else 0) and 0 < results <= _MOST_RESULTS:
            best = _checked(saving, windows, length, owners) or best
    return best


def _groups(
    routines: Sequence[Routine], owners: Counter[Member]
) -> Iterator[tuple[list[_Window], int, float]]:
    """Each set of equal runs that do not overlap, with their length and their cost."""
    texts = list(map(_Text, routines))
    starts = [_Window(n, text, at) for n, text in enumerate(texts) for at in range(len(text.statements))]
    waiting = [(starts, 0, 0.0, 0)]
    while waiting:
        windows, length, cost, members = waiting.pop()
        groups: dict[Hashable, list[_Window]] = {}
        for window in windows:
            if window.start + length < len(window.text.statements):
                groups.setdefault(window.take(length, owners), []).append(window)
        for group in groups.values():
            apart = _apart(group, length + 1)
            if len(apart) < 2 or len(group[0].inputs) > _MOST_INPUTS:
                continue
            statement = group[0].text.statements[group[0].start + length]
            own, more = bool(statement.member), 2 if statement.op == "series" else _STATEMENT_COST
            if members + own and length:
                yield apart, length + 1, cost + own + more
            if length + 1 < _LONGEST:
                waiting.append(
                    (_unless_periodic(group, length + 1), length + 1, cost + own + more, members + own)
                )


def _apart(windows: list[_Window], length: int) -> list[_Window]:
    kept = windows[:1]
    for window in windows[1:]:
        if window.number != kept[-1].number or window.start >= kept[-1].start + length:
            kept.append(window)
    return kept


def _unless_periodic(windows: list[_Window], length: int) -> list[_Window]:
    """A run that has reached into the next one is longer than the block, and is found again as a series."""
    pairs = zip(windows, [*windows[1:], None])
    return [a for a, b in pairs if b is None or a.number != b.number or a.start + length <= b.start]


def _checked(saving: float, windows: list[_Window], length: int, owners: Counter[Member]) -> Repeat | None:
    runs = [window.text.statements[window.start : window.start + length] for window in windows]
    uses = Counter(statement.member for run in runs for statement in run if statement.member)
    is_shared = any(owners[member] > 1 for member in uses)
    if is_shared and any(owners[member] != count or count == 1 for member, count in uses.items()):
        return None
    # One instance serves all places, so it cannot take other numbers at each.
    if is_shared and any(a.literals != b.literals for run in runs[1:] for a, b in zip(runs[0], run)):
        return None
    results = {
        (window.text.made[var][0] - window.start, window.text.made[var][1])
        for window in windows
        for var in window.alive
    }
    places = [(window.number, window.start) for window in windows]
    return Repeat(saving, places, length, sorted(results, reverse=True), is_shared)

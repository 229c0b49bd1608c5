"""Joins the ports of several files into one, and proves each file with the joined weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from converter.errors import MatchError
from converter.lockstep.accounts import UNFED
from converter.lockstep.advice import allowing_flags, listing, partial_problems
from converter.lockstep.filling import floats
from converter.lockstep.parts import Candidates, NoPartFits
from converter.lockstep.porting import Porting, Settings, reference_for
from converter.mapping.match import Match
from converter.mapping.patterns import is_allowed
from converter.proof.inputs import Trial
from converter.proof.live import LiveModel
from converter.reader import Model
from converter.tensor import Array, Entry
from converter.tensor.quantised import quantisation_step

# By a stored type's name, how far it rounds. The default leaves room for a value that was worked out.
_ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_LEAST_ROUNDING = 1e-6
_SLACK = 1.01


class PartFile(NamedTuple):
    """One file. `prefix` goes before the names of its tensors, to tell them from the other files'."""

    model: Model
    trial: Trial
    prefix: str


class _Copy(NamedTuple):
    """One file's values for a parameter, and how far they may be from the trained ones."""

    porting: Porting
    entry: Entry
    evidence: str
    step: float
    rounding: float


def port_parts(
    live: LiveModel,
    sources: Sequence[PartFile],
    settings: Settings,
    keep: bool,
    worth_searching: Callable[[Sequence[str | None]], bool] | None = None,
) -> Match:
    """As `port`, but each file may compute any part of the model.

    `worth_searching` gets the likeliest part for each file, if any fits. Its no raises NoPartFits.
    With `settings.leaves_gaps`, the result's `unread` are the parameters that feed no output of any file.
    """
    with ExitStack() as stack, np.errstate(all="ignore"):
        references = [stack.enter_context(closing(reference_for(each.model, live))) for each in sources]
        choices = [Candidates(live, own, each.trial) for own, each in zip(references, sources)]
        if worth_searching and not worth_searching([candidates.likeliest() for candidates in choices]):
            raise NoPartFits(f"the files do not fit {live.label}")
        portings = []
        # What one file lacks, another may hold.
        lenient = settings._replace(leaves_gaps=True)
        for source, candidates, reference in zip(sources, choices, references):
            portings.append(candidates.ported(lambda part: Porting(part, reference, source.trial, lenient)))  # noqa: B023
            reference.close()
        match, stale = _merged(live, portings, [source.prefix for source in sources])
        for porting in portings:
            partial = [key for key in porting.partial if key in match.kept]
            if problems := list(partial_problems(partial, live.survey.parameters)):
                raise MatchError(f"{porting.reference.model.label}: {problems[0]}", *problems[1:])
        if not settings.leaves_gaps:
            _refuse_gaps(live, match, portings, settings.allow_missing)
        if keep or stale:
            with live.borrowing(match.changed_tensors()) as loan:
                for porting in stale:
                    porting.prove_again()
                loan.is_kept = keep
        return match


def _merged(
    live: LiveModel, portings: Sequence[Porting], prefixes: Sequence[str]
) -> tuple[Match, list[Porting]]:
    """The one port, and those of the files that were proved with other values than it has."""
    stale: set[Porting] = set()
    entries, evidence, kept, problems = {}, {}, {}, []
    prefix_of = dict(zip(portings, prefixes))
    for key in live.survey.parameters:
        if copies := [_copy(porting, key) for porting in portings if key in porting.filled]:
            best = min(copies, key=lambda copy: (not copy.entry.sources, copy.step, copy.rounding))
            others = [copy for copy in copies if copy is not best and not _are_equal(copy.entry, best.entry)]
            problems += [problem for copy in others if (problem := _reconcile(key, best, copy))]
            stale.update(copy.porting for copy in others)
            stale.update(each for each in portings if key in each.read and key not in each.filled)
            owner, evidence[key] = best.porting, best.evidence
        else:
            owner = min(portings, key=lambda porting: key in porting.match.unread)
            is_unfed = key in owner.match.unread and not any(each.live.is_whole for each in portings)
            kept[key] = UNFED if is_unfed else owner.match.kept[key]
        entry = owner.match.entries[key]
        entries[key] = entry._replace(sources=tuple(prefix_of[owner] + name for name in entry.sources))
    if problems:
        raise MatchError(*problems, "are the files exports of the same checkpoint?")
    left_out = {prefix_of[p] + name: why for p in portings for name, why in p.match.left_out.items()}
    for porting in portings:
        held = (prefix_of[porting] + name for e in porting.match.entries.values() for name in e.sources)
        left_out |= dict.fromkeys(held, "another file holds it too") if portings[1:] else {}
    placed = {name for entry in entries.values() for name in entry.sources}
    match = portings[0].match._replace(
        entries=entries,
        evidence=evidence,
        kept=kept,
        left_out={name: why for name, why in left_out.items() if name not in placed},
        notes=[note for porting in portings for note in _notes(porting, len(portings))],
        in_stretches=any(porting.match.in_stretches for porting in portings),
        unread=frozenset(key for key in kept if all(key in porting.match.unread for porting in portings)),
    )
    return match, [porting for porting in portings if porting in stale]


def _are_equal(first: Entry, second: Entry) -> bool:
    return np.array_equal(first.tensor.borrowed(), second.tensor.borrowed())


def _notes(porting: Porting, count: int) -> Iterator[str]:
    if count > 1 or porting.live.part:
        yield f"{porting.reference.model.label} was proved against {porting.live.label}"
    yield from porting.match.notes


def _copy(porting: Porting, key: str) -> _Copy:
    entry, stored = porting.match.entries[key], porting.reference.model.tensors
    types = [entry.tensor.dtype.name, *(stored[name].dtype.name for name in entry.sources)]
    rounding = max(_ROUNDING.get(name, _LEAST_ROUNDING) for name in types)
    return _Copy(porting, entry, porting.match.evidence.get(key, ""), quantisation_step(entry), rounding)


def _reconcile(key: str, best: _Copy, other: _Copy) -> str | None:
    """The problem, if the copies disagree. If they only round apart, `other`'s file runs with `best`."""
    chosen, own = floats(best.entry), floats(other.entry)
    gap, size = np.abs(chosen - own), np.abs(chosen)
    allowed = (best.step + other.step) * _SLACK + max(best.rounding, other.rounding) * size.max()
    # With coarse codes, the step alone would let unrelated tensors pass.
    if not (gap.max() <= allowed and gap.sum() <= size.sum() / 2):
        first, second = (copy.porting.reference.model.label for copy in (best, other))
        return f"{first} and {second} disagree on {key!r} by {gap.max():.1e}; rounding explains {allowed:.1e}"
    reference = other.porting.reference
    replaced = dict(reference.replaced)
    for value in {value for op in reference.graph.ops for value in op.inputs if value.constant}:
        weight = value.weight
        if weight.tensor.dtype.is_float and (value in replaced or {*weight.sources} & {*other.entry.sources}):
            stored = replaced[value] if value in replaced else floats(weight)
            if (new := _substituted(stored, own, chosen)) is not None:
                replaced[value] = new
    reference.replaced = replaced
    return None


def _substituted(stored: Array, old: Array, new: Array) -> Array | None:
    """The file's constant with `new` in the place of `old`, which it holds whole or as one of equal parts."""
    orders: list[Callable[[Array], Array]] = [np.asarray, np.transpose]
    for order in orders if old.size and stored.size % old.size == 0 else ():
        result = np.array(stored)
        if stored.size == old.size:
            parts = [result.reshape(order(old).shape)]
        else:
            count = stored.size // old.size
            axes = (axis for axis, length in enumerate(stored.shape) if length % count == 0)
            parts = [part for axis in axes for part in np.split(result, count, axis)]
        for part in parts:
            if np.array_equal(part, order(old)):
                part[...] = order(new)
                return result
    return None


def _refuse_gaps(
    live: LiveModel, match: Match, portings: Sequence[Porting], allow_missing: Sequence[str]
) -> None:
    """Only a run of the whole model shows that inference never reads a parameter."""
    slots = live.survey.parameters
    is_whole = any(porting.live.is_whole for porting in portings)
    lacking = [
        key
        for key, each in live.survey.parameters.items()
        if key in match.unread
        and not (each.slot.optional or is_allowed(key, allow_missing))
        and (not is_whole or any(key in porting.read for porting in portings))
    ]
    if lacking:
        raise MatchError(
            listing(f"{live.label}: no file has an output that these parameters feed", lacking),
            f"add the file that holds them; or, to keep their values, pass {allowing_flags(lacking, slots)}",
        )

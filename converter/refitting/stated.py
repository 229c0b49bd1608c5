"""Meets a port that a config, a layout or a template states. No model is run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from converter.graph import build_graph
from converter.mapping.patterns import is_allowed
from converter.mapping.plan import Plan
from converter.reader import Model
from converter.refitting import solving
from converter.refitting.comparing import is_uniform
from converter.refitting.goals import Fold, Goal, Unfit, is_met
from converter.refitting.keys import idle_patterns
from converter.refitting.parting import Parted, shared_tensors
from converter.refitting.solution import Solution
from converter.tensor import Entry, Tensor
from converter.text import listed

if TYPE_CHECKING:
    from converter.layers import Layer
    from converter.refitting.norms import Norm


def under_old_keys(plan: Plan, old: Mapping[str, Entry], parted: Parted) -> dict[str, Entry]:
    """The entries of the parted model's plan. One that took its name from a copy has its old key again."""
    lost: dict[Hashable, list[str]] = {}
    for key, entry in old.items():
        if key not in plan.entries:
            lost.setdefault(parted.origin(entry), []).append(key)
    entries = {}
    for key, entry in plan.entries.items():
        waiting = [] if key in old else lost.get(parted.origin(entry), [])
        entries[waiting.pop(0) if waiting else key] = entry
    return entries


def solved(
    model: Model,
    entries: Mapping[str, Entry],
    given: Mapping[str, Tensor],
    norms: Iterator[Norm],
    allowed: Sequence[str],
) -> tuple[Solution, list[str], list[str]]:
    """Also gives the keys that were folded into others, and those that were `allowed` to have no place.

    A key that is not given keeps its value.
    """
    goals = {key: Goal(key, entry, given.get(key) or entry.tensor) for key, entry in entries.items()}
    moved = {key for key, goal in goals.items() if not goal.entry.sources and not is_met(goal)}
    folds: list[Fold] = []
    folded, problems = list[str](), list[str]()
    if moved:
        from converter.refitting.norms import folds_for

        tuned = {key: goal.wanted for key, goal in goals.items()}
        for norm in (norm for norm in norms if not moved.isdisjoint(norm.keys.values())):
            folded += (key for key in norm.keys.values() if key in moved)
            moved -= set(norm.keys.values())
            try:
                folds += folds_for(norm, entries, tuned)
            except Unfit as refusal:
                problems += refusal.problems
    homeless = [key for key in entries if key in moved]
    idle = idle_patterns(allowed, [key for key, entry in entries.items() if entry.sources]) if moved else ()
    lost = (key for key in homeless if not is_allowed(key, idle))
    problems += (f"{key!r} has changed, and the graph has no place for it" for key in lost)
    if problems:
        raise Unfit(*problems)
    _require_sole_readers(folds, entries, model)
    solution = Solution(model)
    solving.meet(solution, [*(goal for goal in goals.values() if goal.entry.sources), *folds])
    return solution, folded, homeless


def _require_sole_readers(folds: Sequence[Fold], entries: Mapping[str, Entry], model: Model) -> None:
    """A tensor that takes a batch norm must not be one that the exporter gave to another layer too."""
    read, folded = Counter[str](), Counter[str]()
    for counts, some in ((read, entries.values()), (folded, (fold.entry for fold in folds))):
        for entry in (entry for entry in some if entry.sources):
            counts[entry.sources[0]] += entry.tensor.size
    names = [name for name, size in folded.items() if read[name] > max(size, model.tensors[name].size)]
    if names and (shared := sorted(shared_tensors(model).keys() & names)):
        raise Unfit(
            f"{listed(shared)}: several layers read this, and only some of their batch norms have changed",
            sources=shared,
        )


def check_accounted(solution: Solution, entries: Mapping[str, Entry], must_be_whole: bool) -> None:
    """Without parting, a port says where values came from, but not what else the graph does with them."""
    read, keys = Counter[str](), Counter[str]()
    for entry in entries.values():
        keys.update(entry.sources)
        if must_be_whole:
            _count_read(entry, solution.model, read)
    tensors, shared = solution.model.tensors, shared_tensors(solution.model)
    doubtful = [
        name
        for name in solution.new
        if tensors[name].dtype.is_float
        and (
            (must_be_whole and read[name] < tensors[name].size)
            or (shared.get(name, 0) > keys[name] and is_uniform(tensors[name]))
        )
    ]
    if doubtful:
        raise Unfit(
            f"the port accounts for only a part of what {listed(doubtful)} does in the graph; "
            "use --like, so that your model is run"
        )


def _count_read(entry: Entry, model: Model, read: Counter[str]) -> None:
    from converter.refitting.replaying import applied, is_made, start_of

    stage = start_of(entry, model.tensors.__getitem__)
    least = stage.tensor.size
    for step in entry.history[is_made(entry) :]:
        stage = applied(step, stage)
        least = min(least, stage.tensor.size) if step.op in ("slice", "take") else least
        for operand in step.operands():
            _count_read(operand, model, read)
    if not is_made(entry):
        read[entry.sources[0]] += least


def follow(
    solution: Solution,
    parted: Parted,
    placed: Collection[str],
    extra: Collection[str],
    layers: Sequence[Layer],
) -> list[str]:
    """Brings the tensors that no key reads along.

    `extra` are the copies that would have keys of their own.
    """
    tensors, families = parted.model.tensors, parted.families()
    followed = list(_follow_layers(solution, parted, placed, layers))
    followed += solution.follow_families(parted, {*placed, *followed})
    changed, settled = set(map(parted.original, solution.new)), {*placed, *followed}
    left = {name for original in changed for name in families.get(original, ()) if name not in settled}
    left -= _read_beside(settled, parted.model).difference(extra) if left else set()
    if unclear := sorted(set(map(parted.original, left))):
        raise Unfit(
            f"{listed(unclear)}: the graph also reads this where no key speaks for it, "
            "perhaps as a mere constant; only a run can tell, so use --like"
        )
    sizes = {tensors[name].size for name in solution.new} - {1}
    loose = [name for name in parted.model.weights if name not in settled]
    if solution.errors or any(tensors[name].size in sizes for name in loose):
        from converter.refitting.copies import Copies

        followed += Copies(solution, build_graph(parted.model), placed).follow((), followed)
    return followed


def _read_beside(placed: Set[str], model: Model) -> set[str]:
    """The tensors of the operations that read a placed one. A port leaves out those that are neutral."""
    ops = build_graph(model).ops
    reads = ({name for value in op.inputs if value.constant for name in value.weight.sources} for op in ops)
    return {name for names in reads if not names.isdisjoint(placed) for name in names}


def _follow_layers(
    solution: Solution, parted: Parted, placed: Collection[str], layers: Sequence[Layer]
) -> Iterator[str]:
    """A layer without keys is one that has all the same tensors, called again."""
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for layer in layers if parted.copies else ():
        names = [name for entry in layer.tensors.values() for name in entry.sources]
        alike.setdefault(tuple(map(parted.original, names)), []).append(names)
    for calls in alike.values():
        for family in zip(*calls):
            leaders = [name for name in family if name in placed]
            yield from (name for name in family if name not in placed and solution.follow(name, leaders))

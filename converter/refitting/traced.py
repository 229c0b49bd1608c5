"""Meets the port to a live model, and proves the new file against that model.

The search pairs weights by the file's values. So the model is run with those, on loan, and its tape is
then evaluated with the tuned ones.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from itertools import chain, islice

import numpy as np

from converter.errors import WeightportError
from converter.graph import FloatGraph, Value, build_graph
from converter.lockstep.replay import Replay
from converter.lockstep.runs import Run, Runner
from converter.lockstep.sites import Family, Site, core, sites_of
from converter.lockstep.tape import Kind, Role, Var, parameters_of
from converter.mapping.match import Match
from converter.mapping.patterns import is_allowed
from converter.proof.inputs import Trial, branch_feeds
from converter.proof.live import LiveModel
from converter.proof.reference import Reference
from converter.reader import Model, Node
from converter.refitting import solving
from converter.refitting.copies import Copies, Known
from converter.refitting.goals import Goal, Unfit, is_met
from converter.refitting.parting import Parted
from converter.refitting.refolding import Refolding
from converter.refitting.replaying import is_made, replayed
from converter.refitting.solution import Solution
from converter.refitting.tracing import (
    MOST_BRANCHES,
    Agreement,
    Trace,
    agreeing_feeds,
    agreeing_trace,
    compared,
    disagreement,
)
from converter.refitting.undoing import as_tensor
from converter.tensor import Array, Entry, Tensor, ops

_TWINS = 1e-3


class Traced:
    """`tuned` has a tensor for each key, and `allowed` are patterns for those that may feed no output.

    After `solve`, `folded` names the keys that went into others,
    `followed` the stored copies that went along, and `unread` the changed keys that feed no output.
    """

    def __init__(
        self,
        live: LiveModel,
        parted: Parted,
        match: Match,
        trial: Trial,
        tuned: Mapping[str, Tensor],
        allowed: Sequence[str],
    ) -> None:
        self._allowed = allowed
        self._live, self._parted, self._match, self._trial, self._tuned = live, parted, match, trial, tuned
        self._graph = build_graph(parted.model)
        self._goals = {
            key: Goal(key, entry, tuned[key]) for key, entry in match.entries.items() if key in tuned
        }
        self._changed = {key for key, goal in self._goals.items() if not is_met(goal)}
        slots = {key: each.slot for key, each in live.survey.parameters.items()}
        self._computed = {
            key for key, e in match.entries.items() if key not in match.kept and _has_given_part(e)
        }
        self._fixed = {key for key, entry in match.entries.items() if not entry.sources} - self._computed
        self._refolding = Refolding(
            match.entries, slots, self._ported_array, self._tuned_array, self._changed, self._fixed
        )
        self._proofs: list[Agreement] = []
        self._ties: Mapping[Value, Entry] = {}
        self.folded: list[str] = []
        self.followed: list[str] = []
        self.unread: list[str] = []

    def solve(self, parts: Callable[[Reference, Trial], Iterable[LiveModel]]) -> Solution:
        """`parts` gives the members of the model that may be what the file computes."""
        with closing(Reference(self._parted.model, self._graph)) as reference, np.errstate(all="ignore"):
            with self._live.borrowing(self._match.changed_tensors()):
                first = agreeing_trace(parts(reference, self._trial), reference, self._trial)
                traces = [first, *self._other_branches(first, reference)]
            for trace in traces:
                self._proofs.append(Agreement(trace.live, trace.run.feed, trace.pairing))
                self._refolding.refold(trace.run.tape, trace.pairing.values())
            return self._solution(traces)

    def solve_untraced(self) -> Solution:
        """For a port that no search has proved, and in which nothing was folded. Raises MatchError."""
        names = {name for key in self._changed for name in self._match.entries[key].sources}
        with closing(Reference(self._parted.model, self._graph)) as reference, np.errstate(all="ignore"):
            with self._live.borrowing(self._match.changed_tensors()):
                live = self._live.facing(self._parted.model)
                self._proofs = agreeing_feeds(live, reference, self._trial, names)
            return self._solution(())

    def _solution(self, traces: Sequence[Trace]) -> Solution:
        entries, solution = self._match.entries.values(), Solution(self._parted.model)
        placed = {name for entry in entries for name in entry.sources}
        copies = Copies(solution, self._graph, placed)
        self._ties = copies.ties
        if not self._changed:
            return solution
        known = list(chain(*map(self._known, traces), self._given_parts()))
        cut = (entry for entry in entries if any(step.op in ("slice", "take") for step in entry.history))
        copies.spread(known, {name for entry in cut for name in entry.sources})
        goals, spread = list(self._final_goals(traces)), set(solution.new)
        solving.meet(solution, (goal for goal in goals if spread.isdisjoint(goal.entry.sources)))
        solving.meet(
            solution, (goal for goal in goals if not spread.isdisjoint(goal.entry.sources)), loosely=True
        )
        self.followed = solution.follow_families(self._parted, placed)
        self.followed += copies.follow(known, self.followed)
        self._account(copies.reached)
        return solution

    def prove(self, new: Model, solution: Solution) -> bool:
        """Gives whether the proof was in stretches. The model must hold the tuned values.

        Quantised weights count as they were before rounding.
        """
        graph, in_stretches = build_graph(new), False
        with closing(Reference(new, graph)) as reference, np.errstate(all="ignore"):
            reference.replaced = self._unrounded(graph, solution)
            for live, first, pairing in self._proofs:
                result = compared(reference, self._trial, live, first, pairing)
                if lines := disagreement(result):
                    raise Unfit("\n".join([f"the new file does not compute what {live.label} does:", *lines]))
                in_stretches |= bool(result.cuts)
        return in_stretches

    def _ported_array(self, key: str) -> Array:
        return np.array(ops.values(self._match.entries[key].tensor), np.float32)

    def _tuned_array(self, key: str) -> Array:
        return np.array(ops.values(self._tuned[key]), np.float32)

    def _other_branches(self, first: Trace, reference: Reference) -> Iterator[Trace]:
        """Runs on further inputs, for as long as changed parameters have not been met."""
        waiting = {key for key in self._changed - self._match.unread if self._tuned[key].dtype.is_float}
        waiting -= {var.key for var in first.feeding()}
        runner = Runner(first.live, reference, self._trial)
        for feed in islice(branch_feeds(reference, self._trial, first.run.feed), MOST_BRANCHES):
            if not waiting:
                return
            with suppress(WeightportError):
                run = runner.run(feed, runner.probe(feed))
                trace = Trace(
                    first.live, run, first.pairing if first.pairing in run.pairings else run.pairings[0]
                )
                if not run.misfit and (reached := waiting & {var.key for var in trace.feeding()}):
                    waiting -= reached
                    yield trace

    def _account(self, reached: Collection[str]) -> None:
        """Refuses a changed key that went nowhere. Those that are `reached` went into constants."""
        match, refolding, lost = self._match, self._refolding, []
        for key in (key for key in match.entries if key in self._changed):
            is_excused = key in match.kept and key not in refolding.seen and is_allowed(key, self._allowed)
            if key in self._fixed and key in refolding.folded:
                self.folded.append(key)
            elif key in self._fixed and (key in match.unread or is_excused):
                self.unread.append(key)
            elif key in self._fixed or (key in self._computed and key not in reached):
                lost.append(f"{key!r} has changed, and the graph has no place for it")
        if lost:
            raise Unfit(*lost)

    def _final_goals(self, traces: Sequence[Trace]) -> Iterator[Goal]:
        sites = [site for trace in traces for node in trace.run.tape.nodes for site in sites_of(node)]
        tables = {core(site.weight).key for site in sites if site.family is Family.LOOKUP}
        for key, goal in self._goals.items():
            if not goal.entry.sources or key in self._refolding.derived:
                continue
            if key in self._refolding.values:
                goal = goal._replace(wanted=as_tensor(self._refolding.values[key], key))
            # The port fills the first rows of a table that the model's offset never lets it read.
            has_spare_rows = key in tables and is_made(goal.entry) and key not in self._match.kept
            if has_spare_rows or key in self._computed:
                ported = self._unstored(goal.entry)
                goal = goal._replace(
                    wanted=as_tensor(np.where(np.isnan(ported), ops.values(goal.wanted), ported))
                )
            yield goal

    def _unstored(self, entry: Entry) -> Array:
        """The entry's values, with NaN for those that come from stored tensors."""

        def marked(name: str) -> Tensor:
            tensor = self._parted.model.tensors[name]
            return ops.full(tensor.shape, tensor.dtype, np.nan) if tensor.dtype.is_float else tensor

        return ops.values(replayed(entry, marked).tensor)

    def _given_parts(self) -> Iterator[Known]:
        """The file may hold them as they are, though the port saw them only after other operations."""
        for key in sorted(self._computed):
            is_given = ~np.isnan(self._unstored(self._match.entries[key]))
            old, new = (read(key)[is_given] for read in (self._ported_array, self._refolding.current))
            yield Known(old.shape, old.view, new.view, keys=(key,))

    def _known(self, trace: Trace) -> Iterator[Known]:
        tape, slots = trace.run.tape, self._live.survey.parameters
        old, new = Replay(tape, self._ported_array), Replay(tape, self._refolding.current)
        sites: dict[Var, list[Site]] = {}
        for site in (site for node in tape.nodes for site in sites_of(node)):
            for var in dict.fromkeys([site.weight, core(site.weight)]):
                sites.setdefault(var, []).append(site)
        for var in trace.feeding():
            is_view = var.node and var.node.kind is Kind.RESHAPE and var not in sites
            if var.role is Role.WEIGHT and var.is_float and not is_view:
                keys = tuple(each.key for each in parameters_of(var))
                is_half = any(slots[key].slot.dtype.bits < 32 for key in keys)
                readers = cache(partial(_counterparts, trace.run, old, sites.get(var, [])))
                yield Known(
                    var.shape,
                    partial(old.evaluate, var, {}),
                    partial(new.evaluate, var, {}),
                    readers,
                    is_half,
                    keys,
                )

    def _unrounded(self, graph: FloatGraph, solution: Solution) -> dict[Value, Array]:
        if not solution.quantised and not self._ties:
            return {}
        codes = {weight.entry.sources[0] for weight in solution.quantised.values()}
        pairs = (
            pair
            for ours, theirs in zip(self._graph.ops, graph.ops)
            for pair in zip(ours.inputs, theirs.inputs)
        )
        return {
            new: ops.values(solution.unrounded(self._ties.get(old) or old.weight))
            for old, new in dict.fromkeys(pairs)
            if old in self._ties
            or (old.constant and old.weight.tensor.dtype.is_float and codes & {*old.weight.sources})
        }


def _counterparts(run: Run, replay: Replay, sites: Sequence[Site]) -> Collection[Node]:
    """The file's nodes that get the data of these sites, or give their results."""
    onnx, found = run.onnx, set[Node]()

    def twins(var: Var) -> list[Var]:
        return onnx.index.find(replay.array(var), _TWINS) if onnx.index.holds_size(var.size) else []

    for site in sites:
        offers = onnx.direct(twin for var in site.data for twin in twins(var))
        nodes = [offer.node for offer in offers if offer.family is site.family or site.family is Family.OTHER]
        nodes = nodes or [twin.node for twin in twins(site.node.output) if twin.node]
        found.update(node.origin.node for node in nodes if node.origin)
    return found


def _has_given_part(entry: Entry) -> bool:
    """Whether the port has some of its elements only as numbers, which onnxruntime worked out."""
    parts = (part for step in entry.history if step.op == "concat" for part in step.operands())
    return (is_made(entry) and entry.history[0].op == "values") or any(map(_has_given_part, parts))

"""Searches on the first inputs that both models take, and proves the result on others."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from converter.errors import MatchError, WeightportError
from converter.graph import build_graph
from converter.lockstep.accounts import Accounts
from converter.lockstep.cells import Cells
from converter.lockstep.constraints import Constraints
from converter.lockstep.filling import Filling
from converter.lockstep.refusals import Explainer
from converter.lockstep.replay import Replay
from converter.lockstep.runs import Run, Runner
from converter.lockstep.search import MOST_TRIES, Hooks, Search, Stuck
from converter.lockstep.tape import Tape
from converter.lockstep.turn import Stage
from converter.mapping.config import Config
from converter.mapping.layout import Layout
from converter.mapping.match import Match
from converter.proof.inputs import Feed, Trial, branch_feeds, fresh_feed, rescaled_feeds
from converter.proof.live import LiveModel
from converter.proof.outputs import aligned, errors_of, scale_of
from converter.proof.proving import may_move, prove
from converter.proof.reference import Reference
from converter.proof.result import Verification
from converter.reader import Model
from converter.tensor import Entry

# How far apart two fingerprints of one value may be: at first, and for a model that magnifies rounding.
_TOLERANCES = (2e-4, 5e-3)
_MOST_ROUNDS = 12
# A feed on which the port must be proved, with the pairing of its outputs.
_Proof = tuple[Feed, Mapping[str, str]]


class Settings(NamedTuple):
    """With `leaves_gaps`, parameters that feed no output of the file need not be in `allow_missing`.

    Nor need those that it holds in part, which the caller must then judge.
    """

    config: Config
    layout: Layout
    allow_missing: Sequence[str]
    progress: Callable[[int, int], object] | None
    leaves_gaps: bool = False


def port(live: LiveModel, model: Model, trial: Trial, settings: Settings, keep: bool) -> Match:
    """The model stays filled only if it is to `keep` the weights, and they were proved."""
    with closing(reference_for(model, live)) as reference, np.errstate(all="ignore"):
        return Porting(live.facing(model), reference, trial, settings).port(keep)


def reference_for(model: Model, live: LiveModel) -> Reference:
    graph = build_graph(model)
    with _naming(model, live):
        if graph.problems:
            raise MatchError(*graph.problems)
    return Reference(model, graph)


@contextmanager
def _naming(model: Model, live: LiveModel) -> Iterator[None]:
    try:
        yield
    except MatchError as error:
        first, *rest = error.problems
        raise MatchError(f"{model.label} and {live.label}: {first}", *rest) from error.__cause__


class Porting:
    """One file into one model, or into one part of it. `match` is the result of `port`.

    `steps` counts those of its searches, which end at `most_steps`.
    """

    match: Match
    # With `leaves_gaps`, the parameters that the file holds only a part of.
    partial: Sequence[str] = ()

    def __init__(self, live: LiveModel, reference: Reference, trial: Trial, settings: Settings) -> None:
        # Tied weights replace some of its constants, which another part's port must not see.
        reference = copy.copy(reference)
        self.live, self.reference, self._trial = live, reference, trial
        self._runner = Runner(live, reference, trial)
        self._constraints = Constraints(reference.model, settings.config, settings.layout, live)
        self._cells = Cells(reference.model, reference.graph, settings.layout)
        self._accounts = Accounts(
            live,
            reference,
            settings.allow_missing,
            self._constraints.dropped,
            bool(trial.inputs),
            settings.leaves_gaps,
        )
        self._tell = settings.progress or (lambda done, total: None)
        self.steps, self.most_steps = 0, math.inf
        self._proofs: Sequence[_Proof] = ()

    @property
    def read(self) -> frozenset[str]:
        return self._accounts.read

    @cached_property
    def filled(self) -> frozenset[str]:
        return frozenset(self.match.entries.keys() - self.match.kept.keys())

    def port(self, keep: bool) -> Match:
        with _naming(self.reference.model, self.live), closing(self.reference):
            self.match = self._port_with_any_integers(keep)
        return self.match

    def prove_again(self) -> None:
        """With the values that the model holds now, and on new inputs."""
        with _naming(self.reference.model, self.live), closing(self.reference):
            for feed, pairing in self._proofs:
                self._prove(fresh_feed(self.reference, self._trial, feed, 2), pairing)

    def _port_with_any_integers(self, keep: bool) -> Match:
        try:
            return self._port(keep)
        except Stuck as stuck:
            # Whole numbers are the model's own, unless it fails with them and the file has others.
            if stored := self._accounts.stored_integers():
                with suppress(Stuck), self.live.borrowing({k: e.tensor for k, e in stored.items()}) as loan:
                    match = self._port(keep, stored)
                    loan.is_kept = keep
                    return match
            bound = f"no other pairing of the weights got further, in {MOST_TRIES} tries at each stage"
            raise MatchError(*stuck.problems, *([bound] if stuck.is_cut_short else [])) from None

    def _port(self, keep: bool, integers: Mapping[str, Entry] = MappingProxyType({})) -> Match:
        refusals: list[Stuck] = []
        with closing(self._runner.first_runs()) as runs:
            for run in runs:
                if not refusals and not run.misfit and (stated := self._constraints.stated):
                    with suppress(MatchError):
                        return self._proved(stated, [(run.feed, run.pairings[0])], keep)
                try:
                    filling, pairing = self._search(run, None)
                    break
                except Stuck as stuck:
                    refusals.append(stuck)
            else:
                raise max(refusals, key=lambda stuck: stuck.number)
        proofs = [(run.feed, pairing)]
        del run  # Its values would otherwise stay in memory beside the proof's.
        filling = self._with_other_branches(filling, proofs)
        self.partial = self._accounts.partial(filling)
        return self._proved(self._accounts.match(filling, integers), proofs, keep)

    def _search(self, run: Run, earlier: Filling | None) -> tuple[Filling, Mapping[str, str]]:
        """Raises Stuck."""
        furthest: Stuck | None = None
        for tolerance in _TOLERANCES:
            hurdle = furthest.number if furthest and furthest.is_certain else math.inf
            for pairing in run.pairings:
                filling = earlier.copy() if earlier else self._accounts.empty_filling()
                stage = Stage(run.onnx, Replay(run.tape, filling.array), filling, tolerance)
                hooks = Hooks(
                    partial(self._agrees, stage, run.feed, pairing),
                    self._constraints.allows,
                    partial(self._retrace, run.feed, filling),
                    Explainer(stage, self.live, self.reference.model, pairing, self._constraints).describe,
                    self._progress,
                )
                search = Search(stage, self._cells, list(pairing.values()), hooks, hurdle)
                try:
                    search.run()
                except Stuck as stuck:
                    # A loose tolerance lets a mistake pass for a few layers, which would then get the blame.
                    if furthest is None or hurdle > stuck.number > furthest.number:
                        furthest = stuck
                    continue
                # The outputs may fit by now, if the weights decide their lengths.
                if run.misfit and (misfit := self._runner.paired(run.feed, run.onnx, run.tape).misfit):
                    raise Stuck(0, list(misfit), False)
                self._accounts.note(run.onnx.probe, run.tape, search.choices.made, pairing.values())
                return filling, pairing
        assert furthest
        furthest.problems += run.misfit and self._runner.paired(run.feed, run.onnx, run.tape).misfit
        raise furthest

    def _progress(self, done: int, total: int) -> None:
        self.steps += 1
        if self.steps > self.most_steps:
            raise MatchError(f"the search stopped at its bound of {self.most_steps} steps")
        self._tell(done, total)

    def _agrees(self, stage: Stage, feed: Feed, pairing: Mapping[str, str], place: str) -> bool:
        """Loosely, but element by element. The proof is the strict judge."""
        wanted = stage.probe.outputs[next(name for name in pairing if pairing[name] == place)]
        found = stage.replay.array(stage.replay.tape.outputs[place])
        for array in aligned(found, wanted.shape, may_move(self.live, feed)):
            if wanted.dtype.kind != "f":
                if np.count_nonzero(array != wanted) <= wanted.size // 10:
                    return True
            elif (errors_of(wanted, array) <= 10 * stage.locator.tolerance * scale_of(wanted)).all():
                return True
        return False

    def _retrace(self, feed: Feed, filling: Filling) -> Tape:
        with self.live.borrowing({key: filling.array(key) for key in filling.pieces}):
            return self._runner.trace(feed)

    def _with_other_branches(self, filling: Filling, proofs: list[_Proof]) -> Filling:
        """Runs on further inputs for as long as they reach weights that have no place yet."""
        for feed in islice(branch_feeds(self.reference, self._trial, proofs[0][0]), _MOST_ROUNDS):
            if not self._accounts.wants_more(filling):
                break
            try:
                onnx = self._runner.probe(feed)
                if self._accounts.may_gain_from(onnx.probe, filling):
                    filling, pairing = self._search(self._runner.run(feed, onnx), filling)
                    proofs.append((feed, pairing))
            except Stuck as stuck:
                self._accounts.note_failure(stuck.problems)
            except WeightportError:
                continue
        return filling

    def _proved(self, match: Match, proofs: Sequence[_Proof], keep: bool) -> Match:
        with self.live.borrowing(match.changed_tensors()) as loan:
            results = [
                self._prove(fresh_feed(self.reference, self._trial, feed, 1), pairing)
                for feed, pairing in proofs
            ]
            loan.is_kept = keep
        self._proofs = proofs
        notes = dict.fromkeys(note for result in results for note in result.notes)
        in_stretches = any(result.cuts for result in results)
        return match._replace(proved=True, in_stretches=in_stretches, notes=[*match.notes, *notes])

    def _prove(self, feed: Feed, pairing: Mapping[str, str]) -> Verification:
        result = prove(self.reference, self.live, feed, pairing)
        for other in rescaled_feeds(self.reference, self._trial, feed) if result.unstable else ():
            if not (result := prove(self.reference, self.live, other, pairing)).unstable:
                break
        if not result:
            raise MatchError(
                "\n".join(["every weight found a place, but the proof failed:", *result.findings()])
            )
        return result

"""Finds inputs that both models take, searches on them, and proves the result on others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from converter.errors import MatchError, ModelError, WeightportError
from converter.graph import Value, build_graph
from converter.lockstep.accounts import Accounts
from converter.lockstep.cells import Cells
from converter.lockstep.filling import Filling, floats
from converter.lockstep.pins import Pins
from converter.lockstep.probe import Probe
from converter.lockstep.refusals import Explainer
from converter.lockstep.replay import Replay
from converter.lockstep.search import MOST_TRIES, Hooks, Search, Stuck
from converter.lockstep.spots import Map
from converter.lockstep.tape import Tape, Tracer
from converter.lockstep.ties import tied_replacements
from converter.lockstep.turn import Stage
from converter.mapping.config import Config
from converter.mapping.layout import Layout
from converter.mapping.match import Match
from converter.proof.failures import run_error
from converter.proof.inputs import Feed, Trial, branch_feeds, candidate_feeds, fresh_feed, rescaled_feeds
from converter.proof.live import LiveModel
from converter.proof.outputs import aligned, errors_of, output_pairings, scale_of
from converter.proof.proving import may_move, prove
from converter.proof.reference import Reference
from converter.reader import Model
from converter.tensor import Entry

# How far apart two fingerprints of one value may be: at first, and for a model that magnifies rounding.
_TOLERANCES = (2e-4, 5e-3)
_MOST_SEARCHES = 4
_MOST_ROUNDS = 12


class _Run(NamedTuple):
    """Both models on one feed. `pairings` are the ways to give each ONNX output one of the model's."""

    feed: Feed
    onnx: Map
    tape: Tape
    pairings: list[dict[str, str]]


def port(
    live: LiveModel,
    model: Model,
    config: Config,
    layout: Layout,
    trial: Trial,
    allow_missing: Sequence[str],
    keep: bool,
    progress: Callable[[int, int], object] | None,
) -> Match:
    """The model stays filled only if it is to `keep` the weights, and they were proved."""
    graph = build_graph(model)
    try:
        if graph.problems:
            raise MatchError(*graph.problems)
        with closing(Reference(model, graph)) as reference, np.errstate(all="ignore"):
            return _Porting(live, reference, config, layout, trial, allow_missing, progress).port(keep)
    except MatchError as error:
        first, *rest = error.problems
        raise MatchError(f"{model.label} and {live.label}: {first}", *rest) from error.__cause__


class _Porting:
    def __init__(
        self,
        live: LiveModel,
        reference: Reference,
        config: Config,
        layout: Layout,
        trial: Trial,
        allow_missing: Sequence[str],
        progress: Callable[[int, int], object] | None,
    ) -> None:
        self._live, self._reference, self._trial = live, reference, trial
        self._tracer: Tracer = live.tracer()
        self._pins = Pins(reference.model, config, layout, live)
        self._cells = Cells(reference.model, reference.graph, layout)
        self._accounts = Accounts(live, reference, allow_missing, self._pins.dropped, bool(trial.inputs))
        self._progress = progress or (lambda done, total: None)
        self._replaced: dict[Value, Entry] = {}
        self._proofs: list[tuple[Feed, Mapping[str, str]]] = []

    def port(self, keep: bool) -> Match:
        refusals: list[Stuck] = []
        for run in islice(self._runs(), _MOST_SEARCHES):
            if not refusals and (stated := self._pins.stated_port()):
                self._proofs = [(run.feed, run.pairings[0])]
                with suppress(MatchError):
                    return self._proved(stated, keep)
            self._proofs = []
            try:
                filling = self._search(run, None)
            except Stuck as stuck:
                refusals.append(stuck)
                continue
            feed = run.feed
            del run
            return self._proved(self._accounts.match(self._with_other_branches(feed, filling)), keep)
        raise _refusal(max(refusals, key=lambda stuck: stuck.number))

    def _runs(self) -> Iterator[_Run]:
        """On the first inputs that both models take, in each arrangement that the user's takes."""
        failures: dict[type, WeightportError] = {}
        probed: tuple[object, Map | None] = None, None
        has_run = False
        for feed in candidate_feeds(self._reference, self._live, self._trial):
            if has_run and feed.onnx is not probed[0]:
                return
            try:
                if feed.onnx is not probed[0]:
                    probed = feed.onnx, None
                    probed = feed.onnx, self._probe(feed)
                runs = [self._run(feed, probed[1])] if probed[1] else []
            except WeightportError as failure:
                failures.setdefault(type(failure), failure)
                continue
            has_run = has_run or bool(runs)
            while runs:
                yield runs.pop()
        if not has_run:
            # The failure that came furthest: at the outputs, in the user's model, or in onnxruntime.
            raise min(
                failures.values(), key=lambda f: (not isinstance(f, MatchError), isinstance(f, ModelError))
            )

    def _probe(self, feed: Feed) -> Map:
        reference = self._reference
        probe = Probe(reference.graph, reference.model.tensors, feed.onnx, self._replaced)
        outputs = (probe.array(var) for var in probe.tape.outputs.values() if var.is_float)
        if any(np.isnan(array).any() for array in outputs):
            raise ModelError(
                f"{reference.model.label}: it gives NaN on the trial inputs; give others with --inputs"
            )
        return Map(probe)

    def _run(self, feed: Feed, onnx: Map) -> _Run:
        self._live.build(feed)
        tape = self._trace(feed)
        if not self._replaced and (tied := tied_replacements(self._reference.graph, tape)):
            self._replaced = tied
            self._reference.replaced = {value: floats(entry) for value, entry in tied.items()}
            onnx = self._probe(feed)
        expected = {name: array.shape for name, array in onnx.probe.outputs.items()}
        actual = {place: var.shape for place, var in tape.outputs.items()}
        first, *others = output_pairings(expected, actual, self._trial, may_move(self._live, feed))
        places = list(actual)
        # Outputs that changed places would be another function.
        in_order = (each for each in others if sorted(each.values(), key=places.index) == list(each.values()))
        return _Run(feed, onnx, tape, [first, *in_order])

    def _trace(self, feed: Feed) -> Tape:
        try:
            return self._tracer.trace(feed.ported)
        except (WeightportError, MemoryError):
            raise
        except Exception as error:  # The user's code may raise anything.
            raise run_error(self._live.label, feed.ported, error) from error

    def _search(self, run: _Run, earlier: Filling | None) -> Filling:
        """Raises Stuck."""
        refusals = []
        for tolerance in _TOLERANCES:
            for pairing in run.pairings:
                filling = earlier.copy() if earlier else self._accounts.empty_filling()
                stage = Stage(run.onnx, Replay(run.tape, filling.array), filling, tolerance)
                hooks = Hooks(
                    partial(self._agrees, stage, run.feed, pairing),
                    self._pins.allows,
                    partial(self._retrace, run.feed, filling),
                    Explainer(stage, self._live, self._reference.model, pairing, self._pins).describe,
                    self._progress,
                )
                search = Search(stage, self._cells, list(pairing.values()), hooks)
                try:
                    search.run()
                except Stuck as stuck:
                    refusals.append(stuck)
                    continue
                self._accounts.note(run.onnx.probe, run.tape, search.choices.made)
                self._proofs.append((run.feed, pairing))
                return filling
        raise max(refusals, key=lambda stuck: stuck.number)

    def _agrees(self, stage: Stage, feed: Feed, pairing: Mapping[str, str], place: str) -> bool:
        """Loosely, but element by element. The proof is the strict judge."""
        wanted = stage.probe.outputs[next(name for name in pairing if pairing[name] == place)]
        found = stage.replay.array(stage.replay.tape.outputs[place])
        for array in aligned(found, wanted.shape, may_move(self._live, feed)):
            if wanted.dtype.kind != "f":
                if np.count_nonzero(array != wanted) <= wanted.size // 10:
                    return True
            elif (errors_of(wanted, array) <= 10 * stage.locator.tolerance * scale_of(wanted)).all():
                return True
        return False

    def _retrace(self, feed: Feed, filling: Filling) -> Tape:
        with self._live.borrowing({key: filling.array(key) for key in filling.pieces}):
            return self._trace(feed)

    def _with_other_branches(self, first: Feed, filling: Filling) -> Filling:
        """Runs on further inputs for as long as they reach weights that have no place yet."""
        for feed in islice(branch_feeds(self._reference, self._trial, first), _MOST_ROUNDS):
            if not self._accounts.wants_more(filling):
                break
            try:
                onnx = self._probe(feed)
                if self._accounts.may_gain_from(onnx.probe, filling):
                    filling = self._search(self._run(feed, onnx), filling)
            except Stuck as stuck:
                self._accounts.note_failure(stuck.problems)
            except WeightportError:
                continue
        return filling

    def _proved(self, match: Match, keep: bool) -> Match:
        tensors = {
            key: entry.tensor
            for key, entry in match.entries.items()
            if key not in match.kept or entry.sources
        }
        with self._live.borrowing(tensors) as loan:
            for feed, pairing in self._proofs:
                self._prove(fresh_feed(self._reference, self._trial, feed, 1), pairing)
            if keep:
                loan.keep()
        return match._replace(proved=True)

    def _prove(self, feed: Feed, pairing: Mapping[str, str]) -> None:
        result = prove(self._reference, self._live, feed, pairing)
        for other in rescaled_feeds(self._reference, self._trial, feed) if result.unstable else ():
            if result.unstable:
                result = prove(self._reference, self._live, other, pairing)
        if not result:
            _, *lines = str(result).splitlines()
            raise MatchError("\n".join(["every weight found a place, but the proof failed:", *lines]))


def _refusal(stuck: Stuck) -> MatchError:
    bound = [f"the search stopped at its bound of {MOST_TRIES} tries in each manner without getting further"]
    return MatchError(*stuck.problems, *(bound if stuck.is_cut_short else ()))

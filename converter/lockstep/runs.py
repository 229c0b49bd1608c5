"""Runs both models on one feed, and finds the first feed that both take."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from converter.errors import MatchError, ModelError, WeightportError
from converter.graph import Value
from converter.lockstep.filling import floats
from converter.lockstep.probe import Probe
from converter.lockstep.spots import SiteMap
from converter.lockstep.tape import Kind, Tape, Tracer
from converter.lockstep.ties import tied_replacements
from converter.proof.failures import run_error
from converter.proof.inputs import Feed, Trial, candidate_feeds
from converter.proof.live import LiveModel
from converter.proof.outputs import likeliest_pairing, output_pairings
from converter.proof.proving import may_move
from converter.proof.reference import Reference
from converter.tensor import Entry

_MOST_MISFITS = 6


class Run(NamedTuple):
    """`pairings` are the ways to give each ONNX output one of the model's. `misfit` says why there is no
    sound one; the search then only looks for the layer that is to blame.
    """

    feed: Feed
    onnx: SiteMap
    tape: Tape
    pairings: list[dict[str, str]]
    misfit: Sequence[str] = ()

    @property
    def may_come_to_fit(self) -> bool:
        """Whether the model's code reads what its layers give, so that its weights may decide shapes."""
        return any(node.kind is Kind.GUARD and node.inputs[0].depth for node in self.tape.nodes)


class Runner:
    def __init__(self, live: LiveModel, reference: Reference, trial: Trial) -> None:
        self._live, self._reference, self._trial = live, reference, trial
        self._tracer: Tracer = live.tracer()
        self._replaced: dict[Value, Entry] = {}

    def first_runs(self) -> Generator[Run]:
        """On the first inputs that both models take, in each arrangement that the user's takes."""
        failures: list[WeightportError] = []
        misfit, misfits = None, 0
        feeds = candidate_feeds(self._reference, self._live, self._trial)
        for _, group in groupby(feeds, lambda feed: id(feed.onnx)):
            onnx, has_run = None, False
            for feed in group:
                try:
                    onnx = onnx or self.probe(feed)
                    run = self.run(feed, onnx)
                except WeightportError as failure:
                    failures.append(failure)
                    if onnx is None:
                        break
                    continue
                onnx = run.onnx  # It was made again if tied weights came to light.
                if run.misfit:
                    misfit, misfits = misfit or run, misfits + 1
                    if run is misfit and run.may_come_to_fit:
                        yield run
                else:
                    has_run = True
                    yield run
            if has_run:
                return
            if misfits >= _MOST_MISFITS:
                break
        if misfit is None:
            # An error in the user's model says more than onnxruntime's refusal of other inputs.
            raise min(failures, key=lambda failure: isinstance(failure, ModelError))
        if not misfit.may_come_to_fit:
            yield misfit

    def probe(self, feed: Feed) -> SiteMap:
        model = self._reference.model
        probe = Probe(self._reference.graph, model.tensors, feed.onnx, self._replaced)
        if any(np.isnan(array).any() for array in probe.outputs.values() if array.dtype.kind == "f"):
            raise ModelError(f"{model.label}: it gives NaN on the trial inputs; give others with --inputs")
        return SiteMap(probe)

    def run(self, feed: Feed, onnx: SiteMap) -> Run:
        self._live.build(feed)
        tape = self.trace(feed)
        if not self._replaced and (tied := tied_replacements(self._reference.graph, tape)):
            self._replaced = tied
            self._reference.replaced = {value: floats(entry) for value, entry in tied.items()}
            onnx = self.probe(feed)
        return self.paired(feed, onnx, tape)

    def paired(self, feed: Feed, onnx: SiteMap, tape: Tape) -> Run:
        expected = {name: array.shape for name, array in onnx.probe.outputs.items()}
        actual = {place: var.shape for place, var in tape.outputs.items()}
        arguments = expected, actual, self._trial, may_move(self._live, feed)
        try:
            first, *others = output_pairings(*arguments)
        except MatchError as misfit:
            nearest = {
                name: place for name, place in likeliest_pairing(*arguments).items() if place in actual
            }
            return Run(feed, onnx, tape, [nearest], misfit.problems)
        places = list(actual)
        # Outputs that changed places would be another function.
        in_order = (each for each in others if sorted(each.values(), key=places.index) == list(each.values()))
        return Run(feed, onnx, tape, [first, *in_order])

    def trace(self, feed: Feed) -> Tape:
        try:
            return self._tracer.trace(feed.ported)
        except (WeightportError, MemoryError):
            raise
        except Exception as error:  # The user's code may raise anything.
            raise run_error(self._live.label, feed.ported, error) from error

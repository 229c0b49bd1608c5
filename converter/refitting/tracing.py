"""Finds a run on which a filled model agrees with the file, and compares the two again after a change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from itertools import chain
from typing import NamedTuple

from converter.errors import MatchError, WeightportError
from converter.lockstep.runs import Run, Runner
from converter.lockstep.tape import Var, upstream
from converter.proof.inputs import Feed, Trial, fresh_feed, rescaled_feeds
from converter.proof.live import LiveModel
from converter.proof.proving import prove
from converter.proof.reference import Reference
from converter.proof.result import Verification


class Trace(NamedTuple):
    """A run on which the ported model agrees with the file. `live` is the part of the model that ran."""

    live: LiveModel
    run: Run
    pairing: Mapping[str, str]

    def feeding(self) -> list[Var]:
        return upstream(self.run.tape.outputs[place] for place in self.pairing.values())


def agreeing_trace(parts: Iterable[LiveModel], reference: Reference, trial: Trial) -> Trace:
    """The model must hold the ported values."""
    for part in parts:
        with closing(Runner(part, reference, trial).first_runs()) as runs, suppress(WeightportError):
            for run in runs:
                for pairing in run.pairings:
                    if (result := prove(reference, part, run.feed, pairing)) or result.unstable:
                        return Trace(part, run, pairing)
    raise MatchError(f"{reference.model.label}: the ported model agrees with it on none of the trial inputs")


def compared(
    reference: Reference, trial: Trial, live: LiveModel, like: Feed, pairing: Mapping[str, str]
) -> Verification:
    """On new inputs of that kind."""
    feed = fresh_feed(reference, trial, like, 1)
    for each in chain([feed], rescaled_feeds(reference, trial, feed)):
        if not (result := prove(reference, live, each, pairing)).unstable:
            break
    return result


def disagreement(result: Verification) -> list[str]:
    """The lines that say how the two differ, if they do."""
    return [] if result else result.findings() or [str(result)]

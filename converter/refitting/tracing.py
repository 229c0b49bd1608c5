"""Finds a run on which a filled model agrees with the file, and compares the two again after a change."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from converter.errors import MatchError, WeightportError
from converter.lockstep.probe import Probe
from converter.lockstep.runs import Run, Runner
from converter.lockstep.tape import Var, upstream
from converter.proof.inputs import Feed, Trial, branch_feeds, candidate_feeds, fresh_feed, rescaled_feeds
from converter.proof.judging import Tolerance
from converter.proof.live import LiveModel
from converter.proof.outputs import output_pairings
from converter.proof.proving import compare, may_move, prove
from converter.proof.reference import Reference
from converter.proof.result import Verification
from converter.text import listed

MOST_BRANCHES = 12


class Agreement(NamedTuple):
    """A feed on which `live` agrees with the file, with the place of each output."""

    live: LiveModel
    feed: Feed
    pairing: Mapping[str, str]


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
    raise _no_agreement(reference)


def agreeing_feeds(
    live: LiveModel, reference: Reference, trial: Trial, names: Collection[str]
) -> list[Agreement]:
    """Without a trace, which JAX cannot make of a branch on data. The model must hold the ported values.

    Together, the feeds make the file read all the stored tensors of these `names`. Raises MatchError.
    """

    def agreed(feeds: Iterable[Feed]) -> Iterator[Agreement]:
        for feed in feeds:
            with suppress(WeightportError):
                expected = reference.run(feed.onnx)
                if any(array.dtype.kind == "f" and np.isnan(array).any() for array in expected.values()):
                    continue
                live.build(feed)
                actual = live.run(feed.ported)
                shapes = [{name: array.shape for name, array in side.items()} for side in (expected, actual)]
                pairing = next(output_pairings(shapes[0], shapes[1], trial, may_move(live, feed)))
                if (
                    result := compare(reference, live, feed, actual, pairing, Tolerance())
                ) or result.unstable:
                    yield Agreement(live, feed, pairing)

    def read_on(feed: Feed) -> set[str]:
        return Probe(reference.graph, reference.model.tensors, feed.onnx, {}).exercised

    if not (found := list(islice(agreed(candidate_feeds(reference, live, trial)), 1))):
        raise _no_agreement(reference)
    waiting = set(names) - read_on(found[0].feed) if any(op.bodies for op in reference.graph.ops) else set()
    for each in agreed(
        islice(branch_feeds(reference, trial, found[0].feed), MOST_BRANCHES if waiting else 0)
    ):
        if reached := waiting & read_on(each.feed):
            found.append(each)
            if not (waiting := waiting - reached):
                break
    if waiting:
        raise MatchError(f"{reference.model.label}: no trial input makes it read {listed(sorted(waiting))}")
    return found


def _no_agreement(reference: Reference) -> MatchError:
    return MatchError(f"{reference.model.label}: the ported model agrees with it on none of the trial inputs")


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

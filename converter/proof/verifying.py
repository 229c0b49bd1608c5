"""Looks for inputs on which both models run, and compares the models there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import groupby

import numpy as np

from converter.errors import MatchError, ModelError, WeightportError
from converter.proof.failures import RunError
from converter.proof.inputs import Feed, Trial, candidate_feeds, rescaled_feeds
from converter.proof.judging import Tolerance
from converter.proof.live import LiveModel
from converter.proof.outputs import likeliest_pairing, output_pairings
from converter.proof.proving import compare, diagnosed, may_move
from converter.proof.reference import Reference
from converter.proof.result import Verification
from converter.proof.sizes import leaves_sizes_open
from converter.tensor import Array

_MOST_EQUAL_FAILURES = 12
_OPEN_SIZES = "the ONNX model leaves sizes open; give them with --shape, in ONNX's axis order"


class Verifier:
    """`load` fills the model once it is built, and gives the types that its weights were stored in."""

    def __init__(
        self,
        reference: Reference,
        live: LiveModel,
        trial: Trial,
        tolerance: Tolerance,
        load: Callable[[], Collection[str]],
    ) -> None:
        self._reference, self._live, self._trial = reference, live, trial
        self._tolerance, self._load = tolerance, load
        self._stored: Collection[str] | None = None
        self._errors: list[WeightportError] = []

    def verify(self) -> Verification:
        """The first inputs that both accept decide, in whichever arrangement suits the port."""
        feeds = candidate_feeds(self._reference, self._live, self._trial)
        for _, arrangements in groupby(feeds, key=lambda feed: id(feed.onnx)):
            mismatches = []
            for feed, result in (found for each in arrangements for found in self._results(each)):
                if result:
                    return result
                mismatches.append((feed, result))
            if mismatches:
                return self._explained(*mismatches[0])
            if self._fails_at_any_size():
                break
        raise self._failure()

    def _fails_at_any_size(self) -> bool:
        causes = [repr(error.__cause__) for error in self._errors if isinstance(error, RunError)]
        return len(causes) >= _MOST_EQUAL_FAILURES and len(set(causes)) == 1

    def _explained(self, feed: Feed, result: Verification) -> Verification:
        """A graph may be unstable, or give NaN, only because the made-up values are far from its own."""
        if self._shows_nothing(feed, result):
            for other in rescaled_feeds(self._reference, self._trial, feed):
                found = [again for _, again in self._results(other)]
                if found and not self._shows_nothing(other, best := next(filter(None, found), found[0])):
                    return diagnosed(best, self._reference, self._live, other)
            return result
        return diagnosed(result, self._reference, self._live, feed)

    def _shows_nothing(self, feed: Feed, result: Verification) -> bool:
        expected = self._reference.run(feed.onnx)
        compared = (expected[check.name] for check in result.outputs)
        return result.unstable or any(array.dtype.kind == "f" and np.isnan(array).any() for array in compared)

    def _results(self, feed: Feed) -> Iterator[tuple[Feed, Verification]]:
        """One for each way to pair the outputs, and none if either model refuses the feed."""
        reference, live = self._reference, self._live
        try:
            expected = reference.run(feed.onnx)
        except ModelError as error:
            self._errors.append(error)
            return
        try:
            live.build(feed)
            if self._stored is None:
                self._stored = self._load()
            actual = live.run(feed.ported)
        except RunError as error:
            self._errors.append(error)
            return
        for pairing in self._pairings(feed, expected, actual):
            yield feed, compare(reference, live, feed, actual, pairing, self._tolerance, self._stored)

    def _pairings(
        self, feed: Feed, expected: Mapping[str, Array], actual: Mapping[str, Array]
    ) -> list[dict[str, str]]:
        wanted, got = ({name: array.shape for name, array in side.items()} for side in (expected, actual))
        with suppress(MatchError):
            return list(output_pairings(wanted, got, self._trial, may_move(self._live, feed)))
        return [likeliest_pairing(wanted, got, self._trial, may_move(self._live, feed))]

    def _failure(self) -> WeightportError:
        """The port's first error, if the graph ever ran."""
        error = next((error for error in self._errors if isinstance(error, RunError)), self._errors[0])
        is_made_up = self._trial.inputs is None and not self._trial.shapes
        if isinstance(error, RunError) and is_made_up and leaves_sizes_open(self._reference):
            advised = RunError(*error.problems, _OPEN_SIZES)
            advised.__cause__ = error.__cause__
            return advised
        return error

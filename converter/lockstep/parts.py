"""Finds the part of the user's model that a file computes: its inputs suggest one, and the search decides."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

from converter.errors import MatchError, ModelError, WeightportError
from converter.lockstep.porting import Porting
from converter.proof.calling import required_inputs
from converter.proof.failures import RunError
from converter.proof.inputs import Trial, candidate_feeds
from converter.proof.live import LiveModel
from converter.proof.outputs import output_pairings
from converter.proof.proving import may_move
from converter.proof.reference import Reference
from converter.reader import Model
from converter.text import listed

_MOST_PARTS = 24
_MOST_SEARCHES = 6
_MOST_MISFITS = 2
# A method reads an unknown share of the model. It ranks with a member of half or twice the file's size.
_UNKNOWN_GAP = math.log(2)


class NoPartFits(MatchError):
    """Nothing in the model takes the file's inputs and gives outputs of its shapes."""


class Candidates:
    """The parts that take a file's inputs and give outputs of its shapes, the likeliest first."""

    def __init__(self, live: LiveModel, reference: Reference, trial: Trial) -> None:
        self._live, self._reference, self._trial = live, reference, trial
        self._model = reference.model
        self._fitting: list[LiveModel] = []
        self._untested = iter(self._ranked())

    def __iter__(self) -> Iterator[LiveModel]:
        yield from self._fitting
        for part in self._untested:
            if self._fits(part):
                self._fitting.append(part)
                yield part

    def likeliest(self) -> str | None:
        with closing(self._reference):
            return next((each.part for each in self), None)

    def ported(self, porting_for: Callable[[LiveModel], Porting]) -> Porting:
        """The finished port into the one part that computes the file. The model is left as it was."""
        found: list[Porting] = []
        refusals: list[WeightportError] = []
        for part in islice(self, _MOST_SEARCHES):
            if found and self._named_inputs(part) < self._named_inputs(found[0].live):
                break
            porting = porting_for(part)
            if found:
                # A twin would take the same search.
                porting.most_steps = 3 * found[0].steps
            try:
                porting.port(keep=False)
            except (MatchError, RunError) as refusal:
                refusals.append(refusal)
                continue
            if not any(_are_nested(porting.filled, other.filled) for other in found):
                found.append(porting)
            if not self._may_have_twin(found[0]):
                break
        if found:
            return found[0] if len(found) == 1 else self._named_by_file(found)
        if refusals:
            raise refusals[0]
        if not callable(self._live.model):
            raise NoPartFits(f"no member or method of {self._live.label} fits {self._model.label}")
        # Shapes that depend on the weights fit only once those are found.
        porting = porting_for(self._live.facing(self._model))
        try:
            porting.port(keep=False)
        except (MatchError, RunError) as refusal:
            misfit = f"no member or method of {self._live.label} fits {self._model.label} either"
            raise NoPartFits(*refusal.problems, misfit) from refusal.__cause__
        return porting

    def _ranked(self) -> list[LiveModel]:
        size = max(sum(tensor.size for tensor in self._model.weights.values()), 1)

        def rank(each: tuple[LiveModel, int | None]) -> tuple[int, float]:
            part, own = each
            return -self._named_inputs(part), abs(math.log(own / size)) if own else _UNKNOWN_GAP

        whole = self._live.facing(self._model)
        if not whole.has_parts:
            return [whole]
        own = sum(math.prod(each.slot.shape) for each in whole.survey.parameters.values())
        parts = [(whole, own if whole.is_whole else None)] if callable(whole.model) else []
        parts += whole.parts()
        parts = [each for each in parts if required_inputs(each[0].signature()) <= len(self._model.inputs)]
        chosen = [part for part, _ in sorted(parts, key=rank)]
        return chosen[:_MOST_PARTS] + [part for part in chosen[_MOST_PARTS:] if part is whole]

    def _named_inputs(self, part: LiveModel) -> int:
        return len({value.name for value in self._model.inputs} & part.signature().parameters.keys())

    def _fits(self, part: LiveModel) -> bool:
        misfits = 0
        for feed in candidate_feeds(self._reference, part, self._trial):
            with suppress(RunError, ModelError):
                part.build(feed)
                actual = {place: array.shape for place, array in part.run(feed.ported).items()}
                expected = {name: array.shape for name, array in self._reference.run(feed.onnx).items()}
                with suppress(MatchError):
                    output_pairings(expected, actual, self._trial, may_move(part, feed))
                    return True
                if (misfits := misfits + 1) >= _MOST_MISFITS:
                    break
        return False

    def _may_have_twin(self, porting: Porting) -> bool:
        """Whether the rest of the model has room for most of the same weights."""
        shapes = {key: each.slot.shape for key, each in self._live.survey.parameters.items()}
        taken = Counter(shapes[key] for key in porting.filled)
        return 2 * (taken & (Counter(shapes.values()) - taken)).total() >= taken.total()

    def _named_by_file(self, twins: Sequence[Porting]) -> Porting:
        """No run tells towers of one design apart, so the file must say which it is."""
        words = [_words(twin.live.part) for twin in twins]
        for said in _names_in(self._model):
            named = [twin for twin, own in zip(twins, words) if said & (own - set.intersection(*words))]
            if len(named) == 1:
                return named[0]
        labels = [twin.live.label for twin in twins]
        raise MatchError(
            f"{self._model.label} fits {listed(labels)} equally well; "
            f"name the file after its part, as in {twins[0].live.part or 'model'}.onnx"
        )


def _are_nested(first: frozenset[str], second: frozenset[str]) -> bool:
    return first <= second or second <= first


def _names_in(model: Model) -> Iterator[set[str]]:
    yield _words(os.path.splitext(os.path.basename(model.path or ""))[0])
    yield _words(" ".join(value.name for value in (*model.inputs, *model.outputs)))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", text.lower()))

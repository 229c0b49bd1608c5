"""What became of every parameter of the user's model, and of every weight of the file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from converter.errors import MatchError
from converter.lockstep.advice import allowing_flags, listing, partial_problems
from converter.lockstep.choices import Choice
from converter.lockstep.filling import Filling, Piece, joined, whole
from converter.lockstep.finishing import notes_on, tidied
from converter.lockstep.probe import Probe
from converter.lockstep.tape import Kind, Tape, feeding, upstream
from converter.mapping.match import Match
from converter.mapping.patterns import is_allowed
from converter.mapping.target import Slot
from converter.proof.live import LiveModel
from converter.proof.reference import Reference
from converter.tensor import Entry, steps

UNFED = "it feeds no output of the ONNX model"


class Accounts:
    def __init__(
        self,
        live: LiveModel,
        reference: Reference,
        allow_missing: Sequence[str],
        dropped: Callable[[], frozenset[str]],
        has_own_inputs: bool,
        leaves_gaps: bool,
    ) -> None:
        self._live, self._model, self._graph = live, reference.model, reference.graph
        self._allow_missing, self._dropped, self._has_own_inputs = allow_missing, dropped, has_own_inputs
        self._exercised: set[str] = set()
        self._leaves_gaps = leaves_gaps
        self._read: set[str] = set()
        self._feeding: set[str] = set()
        self._evidence: dict[str, str] = {}
        self._failures: list[str] = []

    @property
    def read(self) -> frozenset[str]:
        """The parameters that any output of the user's model depends on."""
        return frozenset(self._read)

    def empty_filling(self) -> Filling:
        slots = {key: each.slot for key, each in self._live.survey.parameters.items()}
        allowed = {key: slot._replace(optional=True) for key, slot in slots.items() if self._is_allowed(key)}
        return Filling(slots | allowed, lambda key: self._live.value(key).astype(np.float32, copy=False))

    def note(self, probe: Probe, tape: Tape, choices: Sequence[Choice], places: Iterable[str]) -> None:
        """A search has succeeded, for the outputs in these places."""
        guarded = (var for node in tape.nodes if node.kind is Kind.GUARD for var in node.inputs)
        self._read.update(var.key for var in upstream([*tape.outputs.values(), *guarded]) if var.key)
        self._feeding.update(var.key for var in feeding([tape.outputs[place] for place in places]) if var.key)
        self._exercised |= probe.exercised
        for choice in choices:
            self._evidence |= dict.fromkeys(choice.outcome.pieces, choice.outcome.evidence)

    def note_failure(self, problems: Sequence[str]) -> None:
        self._failures = self._failures or [f"on inputs that reach them, {problems[0]}"]

    def wants_more(self, filling: Filling) -> bool:
        return bool(self._untried(filling) or self.partial(filling) or self._overlooked(filling))

    def may_gain_from(self, probe: Probe, filling: Filling) -> bool:
        is_new = not probe.exercised.isdisjoint(self._untried(filling))
        return is_new or bool(self.partial(filling) or self._overlooked(filling))

    def stored_integers(self) -> dict[str, Entry]:
        """For the model's tables of whole numbers: the file's of that name, or its only one of that shape."""
        constants = (value.constant for op in self._graph.ops for value in op.inputs if value.constant)
        names = {name for entry in constants if not entry.tensor.dtype.is_float for name in entry.sources}
        found = {}
        for key, (slot, *_) in self._live.survey.parameters.items():
            if slot.dtype.is_float or np.prod(slot.shape) < 2:
                continue
            alike = [
                t
                for name in names
                if (t := self._model.tensors[name]).shape == slot.shape and not t.dtype.is_float
            ]
            named = [tensor for tensor in alike if f".{tensor.name}".endswith(f".{key}")] or alike
            own = self._live.value(key)
            if len(named) == 1 and not np.array_equal(named[0].numpy(), own):
                found[key] = steps.cast(steps.stored(named[0]), slot.dtype)
        return found

    def match(self, filling: Filling, integers: Mapping[str, Entry]) -> Match:
        """Raises MatchError if a parameter has no value, or a weight no place."""
        if problems := list(self._problems(filling)):
            raise MatchError(*problems)
        entries, kept = {}, {}
        for key, slot in filling.slots.items():
            pieces = filling.pieces.get(key, [])
            if key in integers:
                pieces, self._evidence[key] = [Piece(integers[key])], "the models agree with these numbers"
            elif not filling.is_complete(key) or pieces[0].is_kept:
                kept[key] = self._why_kept(key, slot, pieces)
                pieces = [
                    *(piece for piece in pieces if not piece.is_kept),
                    Piece(steps.from_array(self._live.value(key))),
                ]
            entries[key] = tidied(whole(joined(pieces)), slot, self._model.tensors)
        placed = {name for entry in entries.values() for name in entry.sources}
        left_out = {name: self._why_left_out(name) for name in self._model.weights if name not in placed}
        return Match(
            self._live.layout.name,
            entries,
            {key: self._evidence.get(key, "") for key in entries if key not in kept},
            kept,
            left_out,
            list(notes_on(self._live.survey, entries, kept, self._untried(filling))),
            unread=frozenset(key for key in kept if self._is_idle(key, filling)),
            weight_count=len(self._model.weights),
        )

    @cached_property
    def _weights(self) -> dict[str, int]:
        """The size of each stored tensor that an operation reads as floats."""
        constants = (value.constant for op in self._graph.ops for value in op.operands() if value.constant)
        names = {name for entry in constants if entry.tensor.dtype.is_float for name in entry.sources}
        names -= set(self._graph.factors())
        tensors = self._model.tensors.items()
        return {
            n: t.size for n, t in tensors if n in names and (t.dtype.is_float or n in self._graph.dequantized)
        }

    def _is_allowed(self, key: str) -> bool:
        return bool(self._allow_missing) and is_allowed(key, self._allow_missing)

    def _is_gap(self, key: str) -> bool:
        return self._leaves_gaps and key not in self._feeding

    def _untried(self, filling: Filling) -> list[str]:
        """The weights that no run has read, other than copies of those that one did read."""
        done = self._exercised | filling.sources() | self._dropped()
        names = [name for name, size in self._weights.items() if size > 1 and name not in done]
        sizes = {self._weights[name] for name in names}
        twins = {self._content(name) for name in done if self._weights.get(name) in sizes}
        return [name for name in names if self._content(name) not in twins and not self._is_uniform(name)]

    def _content(self, name: str) -> int:
        return hash(np.sort(self._model.tensors[name].raw(), axis=None).tobytes())

    def _is_uniform(self, name: str) -> bool:
        array = self._model.tensors[name].raw()
        return bool((array == array.flat[0]).all())

    def partial(self, filling: Filling) -> list[str]:
        return [
            key for key in filling.pieces if not filling.is_complete(key) and not filling.slots[key].optional
        ]

    def _unread(self, filling: Filling) -> list[str]:
        return [key for key, slot in filling.slots.items() if key not in self._read and not slot.optional]

    def _overlooked(self, filling: Filling) -> list[str]:
        """Weights without a place that would fit a parameter which the model did not read."""
        sizes = {int(np.prod(filling.slots[key].shape)) for key in self._unread(filling)} - {0, 1}
        done = filling.sources() | self._dropped()
        return [
            n
            for n, size in self._weights.items()
            if size in sizes and n not in done and not self._is_uniform(n)
        ]

    def _problems(self, filling: Filling) -> Iterator[str]:
        unread, untried = self._unread(filling), self._untried(filling)
        lacking = [
            k
            for k, s in filling.slots.items()
            if k in self._read and k not in filling.pieces and not s.optional and not self._is_gap(k)
        ]
        if lacking:
            yield listing(
                "the file has no output that these parameters feed, and so no values for them", lacking
            )
            yield f"to keep the values that they have, pass {allowing_flags(lacking, filling.slots)}"
        if not self._leaves_gaps:
            yield from partial_problems(self.partial(filling), filling.slots)
        if untried and (unread or not self._has_own_inputs):
            yield listing(
                "no trial input made the ONNX model and yours use these weights of the file", untried
            )
            yield from self._failures
            yield "give inputs that do with --inputs, or leave the weights out with a config's `drop` rule"
        elif overlooked := self._overlooked(filling):
            yield listing("these weights of the file have no place in your model", overlooked)
            flags = allowing_flags(unread, filling.slots)
            yield f"if the parameters below are not meant for them, pass {flags}"
        else:
            return
        if unread:
            yield listing("your model did not use these parameters", unread)

    def _is_idle(self, key: str, filling: Filling) -> bool:
        """Whether a parameter that keeps its value has no effect on the file's outputs."""
        pieces = filling.pieces.get(key)
        if not filling.slots[key].dtype.is_float or (pieces and not pieces[0].is_kept):
            return False
        return key not in self._read or (not pieces and self._is_gap(key))

    def _why_kept(self, key: str, slot: Slot, pieces: Sequence[Piece]) -> str:
        if pieces and not pieces[0].is_kept:
            return "the file holds only a part of it"
        if not slot.dtype.is_float:
            return "integers that your model sets"
        if key not in self._read:
            return "inference never reads it"
        if not pieces and self._is_gap(key):
            return UNFED
        return "allowed to be missing" if self._is_allowed(key) else "a buffer that your model sets"

    def _why_left_out(self, name: str) -> str:
        if name in self._dropped():
            return "dropped by the config"
        if name in self._exercised:
            return "a constant that your model has in its code"
        return "on a branch that was not taken" if name in self._weights else "no weight of any operation"

"""The way back for tuned weights that come with a model to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from converter.api.calibrating import parts_of
from converter.api.filling import port_to
from converter.api.generated import generated_port
from converter.api.sources import trials_for
from converter.api.tuned import Solved, Tuned, from_plans, with_parting
from converter.errors import ConfigError, MatchError, WeightportError
from converter.mapping.match import Match
from converter.pretrained.saving import stored_keys
from converter.proof.given import Trial
from converter.proof.live import LiveModel
from converter.reader import Model
from converter.refitting.keys import Expected, Given, given_for, named_tensors
from converter.refitting.parting import Parted
from converter.refitting.spool import Spool
from converter.refitting.traced import Traced
from converter.refitting.undoing import as_tensor
from converter.tensor import Tensor, ops


@contextmanager
def from_model(model: Model, tuned: Tuned) -> Iterator[Solved]:
    """The proof can be called for within the block. The model ends with the values that it came with."""
    assert tuned.like
    with tuned.like.opened([model], tuned.config, tuned.insisted_layout) as (live, options):
        if not (live.holds_weights or tuned.checkpoint):
            raise ConfigError(
                f"{live.label} is a {live.layout.title} module, which holds no weights; "
                "save its variables, and call converter.refit(model, checkpoint, output, like=module)"
            )
        (trial,) = trials_for([model], Trial(options.inputs, options.shapes, options.outputs))
        # A parted model has more weights than the config counted, so the file itself is held to that.
        config = tuned.config
        if config.expect.get("weights") == len(model.weights):
            config = config._replace(
                expect={kind: n for kind, n in config.expect.items() if kind != "weights"}
            )

        parts = partial(parts_of, live, options.leaves_gaps)

        def find(source: Model) -> Match:
            return port_to(live, [source], config, options)

        def attempt(parted: Parted) -> Solved:
            is_stated = config.layers or config.rules or config.tensors
            if match := None if is_stated else generated_port(live, model, parted):
                given = _given(live, tuned)
                with suppress(MatchError):
                    return met(parted, match, given)
            return met(parted, find(parted.model), _given(live, tuned))

        def met(parted: Parted, match: Match, given: Given) -> Solved:
            values = {key: given.tensors.get(key) or entry.tensor for key, entry in match.entries.items()}
            traced = Traced(live, parted, match, trial, values, tuned.allowed)
            solution = traced.solve(parts) if match.proved else traced.solve_untraced()

            def prove(new: Model) -> bool:
                with live.borrowing(values if tuned.checkpoint else {}):
                    return traced.prove(new, solution)

            ignored = [*given.surplus, *traced.unread]
            return Solved(parted, solution, traced.folded, traced.followed, given.missing, ignored, prove)

        if options.proof:
            yield with_parting(model, attempt)
        else:
            plan = find(model).plan()
            given = _given(live, tuned)
            values = {key: given.tensors.get(key) or entry.tensor for key, entry in plan.entries.items()}
            solved = from_plans(model, plan, lambda source: find(source).plan(), tuned, live.label, values)
            yield solved._replace(kept=given.missing, ignored=[*given.surplus, *solved.ignored])


def _given(live: LiveModel, tuned: Tuned) -> Given:
    """By the model's own keys. A counter of training steps is no part of it."""
    slots = {key: each.slot for key, each in live.survey.parameters.items()}
    counters = live.layout.counters
    if not tuned.checkpoint:
        # Copied now: the model holds other values at times, and some frameworks mind other threads.
        spool, keys = Spool(), (key for key in slots if key.rpartition(".")[2] not in counters)
        return Given({key: spool.keep(_held(live, key)) for key in keys})
    tensors = named_tensors(tuned.checkpoint, live.layout)
    names = max(_namings(live, tuned), key=lambda names: len(names.keys() & tensors.keys()))
    expected = {name: Expected(key, slots[key].shape, slots[key].dtype) for name, key in names.items()}
    return given_for(tuned.checkpoint.label, tensors, expected, tuned.allowed, counters)


def _held(live: LiveModel, key: str) -> Tensor:
    return ops.cast(as_tensor(live.value(key), key), live.survey.parameters[key].slot.dtype)


def _namings(live: LiveModel, tuned: Tuned) -> Iterator[Mapping[str, str]]:
    """The ways in which a file may name the model's parameters, each with the key for every name."""
    assert tuned.checkpoint and tuned.like
    yield {name: key for key, each in live.survey.parameters.items() for name in (key, *each.aliases)}
    for suffix in (".weights.h5", ".h5") if tuned.checkpoint.format in ("hdf5", "keras") else ():
        with suppress(WeightportError):
            yield live.file_keys(suffix)
    if pretrained := tuned.like.pretrained:
        yield stored_keys(live.model, pretrained.library, live.file_keys(None))

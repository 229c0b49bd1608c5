"""The weights that `refit` is given, and the way back for those that come without a model to run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.checkpoints import Checkpoint, open_checkpoint
from converter.errors import ConfigError, WeightportError
from converter.frameworks import FRAMEWORKS, layout_if_named
from converter.mapping.config import Config, load_config
from converter.mapping.plan import Plan
from converter.mapping.planner import make_plan
from converter.pipeline.provenance import EPSILON_KEY
from converter.pipeline.stream import Progress
from converter.reader import Model
from converter.refitting import stated
from converter.refitting.goals import Unfit
from converter.refitting.keys import Expected, Misfit, given_for, named_tensors
from converter.refitting.parting import Parted, likely_merged, parted, shared_tensors
from converter.refitting.solution import Solution
from converter.tensor import Entry

if TYPE_CHECKING:
    from converter.api.porting import Like
    from converter.refitting.norms import Norm


class Solved(NamedTuple):
    """`prove` takes the new model, and raises unless it computes what the tuned one does.

    It gives whether they were compared in stretches.
    """

    parted: Parted
    solution: Solution
    folded: Sequence[str]
    followed: Sequence[str]
    kept: Sequence[str]
    ignored: Sequence[str]
    prove: Callable[[Model], bool] | None = None


class Tuned:
    """A checkpoint, a target, or both. `files` are those that they are read from."""

    def __init__(
        self,
        weights: object,
        like: object,
        config: Config,
        layout: str | None,
        trial: Mapping[str, Any],
        allow_missing: Sequence[str] | None,
        proof: bool,
        progress: Progress | None,
    ) -> None:
        self.checkpoint: Checkpoint | None = None
        self.like: Like | None = None
        self.config, self.insisted_layout = config, layout
        self.allowed = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing or ())
        if isinstance(weights, str | os.PathLike):
            self.checkpoint = open_checkpoint(weights)
            self.config = _with_recorded_epsilon(config, self.checkpoint, like is not None)
        elif like is not None:
            raise ConfigError(
                "a live model holds its own weights; leave out `like`, or give a checkpoint's path"
            )
        if (target := like if self.checkpoint else weights) is not None or not self.checkpoint:
            from converter.api.filling import Options
            from converter.api.porting import Like

            options = Options(allow_missing=self.allowed, proof=proof, progress=progress, **trial)
            is_folder = isinstance(target, str | os.PathLike) and os.path.isdir(target)
            self.like = Like(target, options, is_folder)
        elif any(option is not None for option in trial.values()):
            raise ConfigError("--inputs, --shape and --outputs need a model to run; add --like")
        self.files = [
            *(self.checkpoint.files if self.checkpoint else ()),
            *(self.like.files if self.like else ()),
        ]

    @property
    def runs_a_model(self) -> bool:
        return self.like is not None and not self.like.is_template


def with_parting(model: Model, attempt: Callable[[Parted], Solved]) -> Solved:
    """First with copies of the tensors that look merged. If that fails, with copies of all shared ones."""
    shared = shared_tensors(model)
    likely = likely_merged(model, shared)
    try:
        return attempt(parted(model, likely))
    except (Unfit, Misfit) as refusal:
        others = shared.keys() - likely
        if not (others & refusal.sources if isinstance(refusal, Unfit) else others):
            raise
        try:
            return attempt(parted(model, shared))
        except Unfit:
            raise
        except WeightportError:
            raise refusal from None


def from_checkpoint(model: Model, tuned: Tuned) -> Solved:
    assert tuned.checkpoint
    config, like = tuned.config, tuned.like
    # A list of tensors takes no such option, but its batch norms need one to be folded.
    own = config._replace(batchnorm_epsilon=None) if config.tensors else config

    def find(source: Model) -> Plan:
        if like:
            return like.find([source], own, None, tuned.insisted_layout).match.plan()
        return make_plan(source, own, layout_if_named(config.layout), list(FRAMEWORKS))

    plan = find(model)
    tensors = named_tensors(tuned.checkpoint, layout_if_named(plan.layout))
    return from_plans(model, plan, find, tuned, tuned.checkpoint.label, tensors)


def from_plans(
    model: Model,
    old: Plan,
    find: Callable[[Model], Plan],
    tuned: Tuned,
    label: str,
    tensors: Mapping[str, Any],
) -> Solved:
    """`old` is the port, and `find` gives it for a parted model."""
    config, layout = tuned.config, layout_if_named(old.layout)

    def attempt(parts: Parted) -> Solved:
        plan, entries = old, old.entries
        if parts.copies:
            try:
                plan = find(parts.model)
                entries = stated.under_old_keys(plan, old.entries, parts)
            except WeightportError:
                entries = {}
            if not old.entries.keys() <= entries.keys():
                plan, entries, parts = old, old.entries, Parted(model, {})
        expected = {
            key: Expected(key, entry.tensor.shape, entry.tensor.dtype, key not in old.entries)
            for key, entry in entries.items()
        }
        given = given_for(label, tensors, expected, tuned.allowed, layout.counters if layout else ())
        extra = {name for key, e in entries.items() if key not in old.entries for name in e.sources}
        entries = {key: entry for key, entry in entries.items() if key in old.entries or key in given.tensors}
        norms = _norms(parts.model, plan, entries, config)
        solution, folded, ignored = stated.solved(parts.model, entries, given.tensors, norms, tuned.allowed)
        if config.tensors or (layout and not parts.copies):
            stated.check_accounted(solution, entries, bool(config.tensors))
        placed = {name for entry in entries.values() for name in entry.sources}
        followed = stated.follow(solution, parts, placed, extra, plan.layers)
        return Solved(parts, solution, folded, followed, given.missing, [*given.surplus, *ignored])

    if layout and not config.tensors:
        return with_parting(model, attempt)
    try:
        return attempt(Parted(model, {}))
    except Unfit as refusal:
        if refusal.sources.isdisjoint(shared_tensors(model)):
            raise
        raise Unfit(*refusal.problems, "to part tensors that the exporter merged, use --like") from None


def _norms(model: Model, plan: Plan, entries: Mapping[str, Entry], config: Config) -> Iterator[Norm]:
    from converter.refitting.norms import norms_in

    yield from norms_in(model, entries, plan.layers, layout_if_named(plan.layout), config.batchnorm_epsilon)


def _with_recorded_epsilon(config: Config, checkpoint: Checkpoint, has_target: bool) -> Config:
    recorded = checkpoint.metadata.get(EPSILON_KEY)
    if recorded is None or config.batchnorm_epsilon is not None or not (config.layout or has_target):
        return config
    with suppress(ConfigError):
        return load_config(config, batchnorm_epsilon=recorded)
    raise ConfigError(f"{checkpoint.label}: its metadata's {EPSILON_KEY}, {recorded[:40]!r}, is no epsilon")

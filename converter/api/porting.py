"""Finds the port to a target of any kind: a template, code that builds a model, or a live model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.api.factories import Factory
from converter.collector import collector_paused
from converter.errors import ConfigError
from converter.frameworks import LAYOUTS
from converter.mapping.config import Config
from converter.mapping.match import Match
from converter.pipeline.stream import Progress
from converter.reader import Model
from converter.tensor import Entry, steps

if TYPE_CHECKING:
    from converter.checkpoints import Checkpoint
    from converter.proof.given import Trial
    from converter.proof.live import LiveModel


class Options(NamedTuple):
    """The arguments that `load_into`, `convert` and `match` share."""

    inputs: Any = None
    shapes: Mapping[str, Sequence[int]] | None = None
    outputs: Sequence[str] | str | None = None
    allow_missing: Sequence[str] | str | None = None
    proof: bool = True
    progress: Progress | None = None

    @property
    def patterns(self) -> Sequence[str]:
        return [self.allow_missing] if isinstance(self.allow_missing, str) else self.allow_missing or ()


class Like:
    """What `like=` names. `files` are those that it is read from, and that no output may replace."""

    def __init__(self, like: object, options: Options) -> None:
        self._like, self._options = like, options
        self._factory = Factory.named_by(like)
        self._template: Checkpoint | None = None
        self.files = [os.fspath(options.inputs)] if isinstance(options.inputs, str | os.PathLike) else []
        if self._factory:
            self.files += filter(None, [self._factory.source()])
        elif isinstance(like, str | os.PathLike):
            from converter.checkpoints import open_checkpoint

            if options.inputs is not None or options.shapes or options.outputs:
                raise ConfigError(
                    f"{os.fspath(like)}: a template cannot be run, so --inputs, --shape and --outputs "
                    "do not apply; name your model's code instead, as in --like my_model.py:build"
                )
            self._template = open_checkpoint(like)
            self.files += self._template.files

    def match(self, model: Model, config: Config, output: str | None, layout: str | None) -> Match:
        """Keyed as the target's loader wants it in `output`. `layout` is the one that the user insists on."""
        if self._template:
            from converter.api.template import describe_template
            from converter.mapping.templates import match_template

            with collector_paused():
                target = describe_template(self._template)
                return match_template(model, target, config, LAYOUTS, self._options.patterns)
        with self._live() as live:
            if layout and config.layout != live.layout:
                raise ConfigError(
                    f"{live.label} has the {live.layout} layout, not {layout}; leave out --layout"
                )
            found = port_to(live, model, config, self._options, keep=False)
            return _for_file(found, live, config, output)

    @contextmanager
    def _live(self) -> Iterator[LiveModel]:
        from converter.frameworks.adapting import adapt

        with self._factory.built() if self._factory else nullcontext(self._like) as built:
            yield adapt(built)


def port_to(live: LiveModel, model: Model, config: Config, options: Options, keep: bool) -> Match:
    """By the model's own keys, and in its own types. With `keep`, the model is left filled."""
    from converter.proof.given import Trial, check_trial, given_arrays

    config = config._replace(layout=live.layout, dtype=None)
    trial = Trial(options.inputs, options.shapes, options.outputs)
    check_trial(model, trial)
    trial = trial._replace(inputs=given_arrays(model, trial))
    model.check_files(checksums=True)
    if options.proof:
        from converter.lockstep import port

        layout = LAYOUTS[live.layout]
        return port(live, model, config, layout, trial, options.patterns, keep, options.progress)
    from converter.mapping.templates import match_template

    if not live.is_built:
        _build(live, model, trial)
    found = match_template(model, live.describe(), config, LAYOUTS, options.patterns)
    if keep:
        live.assign({key: entry.tensor for key, entry in found.entries.items() if key not in found.kept})
    return found


def _build(live: LiveModel, model: Model, trial: Trial) -> None:
    from converter.graph import build_graph
    from converter.proof.failures import RunError
    from converter.proof.inputs import candidate_feeds
    from converter.proof.reference import Reference

    errors = []
    for feed in candidate_feeds(Reference(model, build_graph(model)), live, trial):
        try:
            return live.build(feed)
        except RunError as error:
            errors.append(error)
    # A model that cannot be run may still have all its weights.
    if not getattr(live.model, "built", False):
        raise errors[0]


def _for_file(found: Match, live: LiveModel, config: Config, output: str | None) -> Match:
    keys = live.file_keys(output)
    entries, kept = dict(found.entries), dict(found.kept)
    for key in dict.fromkeys(keys.values()):
        if key not in entries:
            own = steps.from_array(live.value(key))
            entries[key] = steps.cast(own, live.survey.parameters[key].slot.dtype)
            kept.setdefault(key, "the model's own value")

    def renamed(by_key: Mapping[str, Any]) -> dict[str, Any]:
        return {name: by_key[key] for name, key in keys.items() if key in by_key}

    def cast(entry: Entry) -> Entry:
        return steps.cast(entry, config.dtype) if config.dtype and entry.tensor.dtype.is_float else entry

    note = f"The port was proved before its cast to {config.dtype}"
    return found._replace(
        entries={name: cast(entry) for name, entry in renamed(entries).items()},
        evidence=renamed(found.evidence),
        kept=renamed(kept),
        unread=frozenset(name for name, key in keys.items() if key in found.unread),
        notes=[*found.notes, *([note] if found.proved and config.dtype else [])],
    )

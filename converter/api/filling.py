"""Finds the port to a live model, from one ONNX file or from several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.api.sources import prefixes, trials_for
from converter.errors import ConfigError
from converter.frameworks import layouts
from converter.mapping.config import Config
from converter.mapping.match import Match
from converter.pipeline.stream import Progress
from converter.reader import Model
from converter.tensor import Entry, steps

if TYPE_CHECKING:
    from converter.proof.given import Trial
    from converter.proof.live import LiveModel


class Options(NamedTuple):
    """The arguments that `load_into`, `convert` and `match` share.

    With `leaves_gaps`, the files may hold any part of the model. `worth_searching` is as for `port_parts`.
    """

    inputs: Any = None
    shapes: Mapping[str, Sequence[int]] | None = None
    outputs: Sequence[str] | str | None = None
    allow_missing: Sequence[str] | str | None = None
    proof: bool = True
    progress: Progress | None = None
    leaves_gaps: bool = False
    worth_searching: Callable[[Sequence[str | None]], bool] | None = None
    calibrate: Any = None

    @property
    def patterns(self) -> Sequence[str]:
        return [self.allow_missing] if isinstance(self.allow_missing, str) else self.allow_missing or ()


def port_to(
    live: LiveModel, models: Sequence[Model], config: Config, options: Options, keep: bool = False
) -> Match:
    """By the model's own keys, and in its own types. With `keep`, the model is left filled."""
    from converter.proof.given import Trial

    if len(models) > 1 and not options.proof:
        raise ConfigError("only a run tells which part of the model each file computes; leave out --no-proof")
    if len(models) > 1 and (config.layers or config.rules or config.tensors):
        raise ConfigError(
            f"{config.where}: its layers, rules and tensors speak of one ONNX file, not of several"
        )
    config = config._replace(layout=live.layout.name, dtype=None)
    trials = trials_for(models, Trial(options.inputs, options.shapes, options.outputs))
    for model in models:
        model.check_files(checksums=True)
    if options.calibrate is None:
        return _port(live, models, trials, config, options, keep)
    from converter.api.calibrating import calibrated_port
    from converter.refitting.samples import Samples

    samples = Samples(options.calibrate, models)
    found = _port(live, models, trials, config, options, keep=False)
    found = calibrated_port(live, models, trials, found, samples, options.leaves_gaps)
    if keep:
        live.assign(found.changed_tensors())
    return found


def _port(
    live: LiveModel,
    models: Sequence[Model],
    trials: Sequence[Trial],
    config: Config,
    options: Options,
    keep: bool,
) -> Match:
    if options.proof:
        from converter.lockstep import PartFile, Settings, port, port_parts

        settings = Settings(config, live.layout, options.patterns, options.progress, options.leaves_gaps)
        if len(models) == 1 and not options.leaves_gaps:
            return port(live, models[0], trials[0], settings, keep)
        sources = list(map(PartFile, models, trials, prefixes(models)))
        return port_parts(live, sources, settings, keep, options.worth_searching)
    from converter.mapping.templates import match_template

    if not live.is_built:
        _build(live, models[0], trials[0])
    found = match_template(models[0], live.describe(), config, layouts(), options.patterns)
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


def for_file(found: Match, live: LiveModel, config: Config, keys: Mapping[str, str]) -> Match:
    """Under the names that a file must have. `keys` gives the parameter for each."""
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

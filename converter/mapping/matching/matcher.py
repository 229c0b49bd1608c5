"""From a model and a target to a config."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from converter.errors import ConfigError, MatchError
from converter.layers import Network, find_layers
from converter.layers.kinds import Found
from converter.mapping.config import Config, LayerSetting, load_config
from converter.mapping.layouts import LAYOUTS
from converter.mapping.matching import vocabulary
from converter.mapping.matching.layout_choice import infer_layout
from converter.mapping.matching.loose import pair_loose
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.solver import Pair, solve
from converter.mapping.matching.writing import ConfigWriter, as_yaml
from converter.mapping.porting.batch_norms import norms_after
from converter.mapping.porting.selectors import Selectors
from converter.mapping.rules import RuleIndex
from converter.mapping.target import Call, Target
from converter.reader import Model
from converter.tensor import DType
from converter.text import suggestion


class Match(NamedTuple):
    """`data` is the config as plain data, and `evidence` says why for each entry of its `layers`."""

    data: dict[str, Any]
    evidence: dict[str, str]
    pairs: list[Pair]
    calls: Sequence[Call] | None

    @property
    def config(self) -> Config:
        return load_config(self.data)

    def to_yaml(self) -> str:
        return as_yaml(
            self.data,
            self.evidence,
            "Written by `weightport match`. Each comment is the evidence for its pairing.",
        )

    def __repr__(self) -> str:
        return f"Match({len(self.pairs)} layers, layout={self.data['layout']!r})"


def match_target(model: Model, target: Target, config: Config) -> Match:
    """The config's `layers` settle pairings, and its `drop` rules leave layers and weights out."""
    try:
        return _match(find_layers(model), target, config)
    except MatchError as error:
        raise MatchError(
            *(f"{model.label} and {target.label}: {problem}" for problem in error.problems)
        ) from None


def _match(network: Network, target: Target, config: Config) -> Match:
    if network.flow.problems:
        raise MatchError(*network.flow.problems)
    stated = config.layout or target.layout
    layout = LAYOUTS[stated] if stated else infer_layout(network, target)
    selectors = Selectors(network)
    settings, part_settings = _settings(selectors, config)
    dropped = {key for key, setting in settings.items() if setting.drop} | _dropped_by_rules(network, config)
    folded = norms_after(network).values() if config.fold_batchnorm else ()
    gone = {*(use for use in dropped if isinstance(use, Found)), *folded}
    problem = Problem(network, selectors, target, layout, gone)
    calls = target.trace() if target.trace else None
    loose_pins = {
        name: setting.name for name, setting in settings.items() if isinstance(name, str) and setting.name
    }
    pairs: list[Pair] = []
    problems: list[str] = []
    try:
        pairs = solve(problem, _pins(problem, settings, part_settings), calls)
    except MatchError as error:
        problems += error.problems
    try:
        loose = pair_loose(problem, pairs, loose_pins, {name for name in dropped if isinstance(name, str)})
    except MatchError as error:
        problems += error.problems
    if problems:
        raise MatchError(*problems)
    dtype = config.dtype or _usual_dtype(target)
    writer = ConfigWriter(problem, dtype, overrides=config.dtype is not None)
    writer.add_layers(pairs)
    writer.add_loose(loose)
    writer.add_rules()
    for use in network.uses:
        selector = selectors.position[use]
        if selector not in writer.layers and not use.repeats and use not in gone - dropped:
            writer.leave_out(
                selector, "set by the config" if use in dropped else "it changes nothing, or is a tied copy"
            )
        elif use in settings and settings[use].flatten is not None:
            writer.layers[selector]["flatten"] = list(settings[use].flatten or ()) or False
    for name in [name for name in network.loose if name not in writer.layers]:
        writer.leave_out(
            name, "set by the config" if name in dropped else "a mask, an index or a fixed number"
        )
    options = {
        "layout": layout.name,
        "dtype": dtype and dtype.name,
        "batchnorm_epsilon": config.batchnorm_epsilon,
        "fold_batchnorm": config.fold_batchnorm or None,
    }
    data = {key: value for key, value in options.items() if value is not None}
    return Match(data | {"layers": writer.layers, "rules": writer.rules}, writer.evidence, pairs, calls)


def _settings(
    selectors: Selectors, config: Config
) -> tuple[dict[Found | str, LayerSetting], dict[tuple[Found | str, str], LayerSetting]]:
    """The config's settings by layer, and by layer and part for a selector such as `MatMul#0.query`."""
    whole, parts = [], {}
    for setting in config.layers:
        selector, _, part = setting.selector.rpartition(".")
        is_part = part in (*vocabulary.ATTENTION_ROLES, *vocabulary.DIRECTION_ROLES) and not selectors.find(
            setting.selector
        )
        if is_part and len(found := selectors.find(selector)) == 1:
            parts[found[0], part] = setting
        else:
            whole.append(setting)
    problems: list[str] = []
    settings = selectors.resolve(config._replace(layers=tuple(whole)), problems)
    if problems:
        raise ConfigError(*problems)
    return settings, parts


def _dropped_by_rules(network: Network, config: Config) -> set[Found | str]:
    if other := next((rule for rule in config.rules if not rule.drop), None):
        raise ConfigError(
            f"{other.where}: the target decides the names, so only `drop` rules apply; use `layers`"
        )
    index = RuleIndex(config.rules)
    layers = {
        use
        for use in network.uses
        if any(index.first(n) for n in (use.layer.name, f"{use.layer.name}.weight"))
    }
    return {*layers, *filter(index.first, network.loose)}


def _pins(
    problem: Problem,
    settings: Mapping[Found | str, LayerSetting],
    parts: Mapping[tuple[Found | str, str], LayerSetting],
) -> dict[int, int]:
    by_name = {vocabulary.tokens(destination.label): destination for destination in problem.destinations}
    norms = {norm: settings[use] for use, norm in problem.norms_after.items() if use in settings}
    pins: dict[int, int] = {}
    problems = []
    for source in problem.sources:
        setting = (
            parts.get((source.use, source.part or "")) or settings.get(source.use) or norms.get(source.use)
        )
        if setting is None:
            continue
        name = setting.batchnorm if source.folded_into or setting is norms.get(source.use) else setting.name
        # A whole layer's name also stands for the target's parts of that name.
        spellings = (
            [f"{name}.{role}" for role in sorted(source.roles)] + [f"{name}.0.{source.part}", name]
            if name
            else []
        )
        destination = next(
            filter(None, (by_name.get(vocabulary.tokens(spelling or "")) for spelling in spellings)), None
        )
        if name and destination is None:
            known = (destination.label for destination in problem.destinations)
            problems.append(
                f"{setting.where}: the target has no layer {name!r} that fits{suggestion(name, known)}"
            )
        elif destination and not problem.fits[source.index] >> destination.index & 1:
            problems.append(f"{setting.where}: {source} does not fit {destination}")
        elif destination:
            pins[source.index] = destination.index
    twice = [index for index, count in Counter(pins.values()).items() if count > 1]
    problems += [f"the config gives {problem.destinations[index]} more than one layer" for index in twice]
    if problems:
        raise ConfigError(*problems)
    return pins


def _usual_dtype(target: Target) -> DType | None:
    floats = Counter(slot.dtype for slot in target.slots if slot.dtype.is_float and slot.dtype.bits >= 16)
    return floats.most_common(1)[0][0] if floats else None

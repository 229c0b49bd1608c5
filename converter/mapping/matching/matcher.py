"""From a model and a target to a config."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from converter.errors import MatchError
from converter.frameworks import LAYOUTS
from converter.layers import Network, find_layers
from converter.layers.kinds import Found
from converter.mapping.config import Config, LayerSetting, load_config
from converter.mapping.matching.config_text import as_yaml
from converter.mapping.matching.hints import dropped_by_rules, pinned_pairings, read_settings
from converter.mapping.matching.layout_choice import infer_layout
from converter.mapping.matching.loose import pair_loose
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.solver import Pair, solve
from converter.mapping.matching.writing import ConfigWriter, LoosePair
from converter.mapping.porting.batch_norms import norms_after
from converter.mapping.porting.selectors import Selectors
from converter.mapping.target import Call, Target
from converter.reader import Model
from converter.tensor import DType


class Match(NamedTuple):
    """`data` is the config as plain data, and `evidence` says why for each entry of its `layers`."""

    data: dict[str, Any]
    evidence: dict[str, str]
    pairs: list[Pair]
    calls: Sequence[Call] | None
    network: Network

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
    if network.graph.problems:
        raise MatchError(*network.graph.problems)
    stated = config.layout or target.layout
    layout = LAYOUTS[stated] if stated else infer_layout(network, target)
    network.keep([*(setting.selector for setting in config.layers), *(slot.key for slot in target.slots)])
    selectors = Selectors(network)
    settings, part_settings = read_settings(selectors, config)
    dropped = {key for key, setting in settings.items() if setting.drop} | dropped_by_rules(network, config)
    folded = norms_after(network).values() if config.fold_batchnorm else ()
    gone = {*(use for use in dropped if isinstance(use, Found)), *folded}
    problem = Problem(network, selectors, target, layout, gone, settings)
    calls = target.trace() if target.trace else None
    pairs, loose = _pair(problem, settings, part_settings, dropped, calls)
    dtype = config.dtype or _usual_dtype(target)
    writer = ConfigWriter(problem, dtype, overrides=config.dtype is not None)
    writer.add_layers(pairs)
    writer.add_loose(loose)
    writer.add_rules()
    for use in network.uses:
        selector = selectors.position[use]
        is_folded_away = use in gone and use not in dropped
        if selector not in writer.layers and not use.repeats and not is_folded_away:
            why = "set by the config" if use in dropped else "it changes nothing, or is a tied copy"
            writer.leave_out(selector, why)
        elif use in settings:
            writer.layers.get(selector, {}).update(_channel_orders(settings[use]))
    for name in network.loose:
        if name not in writer.layers:
            why = "set by the config" if name in dropped else "a mask, an index or a fixed number"
            writer.leave_out(name, why)
    data = _options(config, layout.name, dtype) | {"layers": writer.layers, "rules": writer.rules}
    return Match(data, writer.evidence, pairs, calls, network)


def _pair(
    problem: Problem,
    settings: Mapping[Found | str, LayerSetting],
    part_settings: Mapping[tuple[Found | str, str], LayerSetting],
    dropped: Collection[Found | str],
    calls: Sequence[Call] | None,
) -> tuple[list[Pair], list[LoosePair]]:
    """The loose weights are tried even if the layers fail, so that one error has every problem."""
    loose_pins = {
        name: setting.name for name, setting in settings.items() if isinstance(name, str) and setting.name
    }
    pairs: list[Pair] = []
    problems: list[str] = []
    try:
        pairs = solve(problem, pinned_pairings(problem, settings, part_settings), calls)
    except MatchError as error:
        problems += error.problems
    try:
        loose = pair_loose(problem, pairs, loose_pins, {name for name in dropped if isinstance(name, str)})
    except MatchError as error:
        problems += error.problems
    if problems:
        raise MatchError(*problems)
    return pairs, loose


def _channel_orders(setting: LayerSetting) -> dict[str, Any]:
    """The settings that no template shows, and so carry over from the user's config."""
    stated = {"flatten": False if setting.flatten == () else setting.flatten, "unflatten": setting.unflatten}
    return {key: value for key, value in stated.items() if value is not None}


def _options(config: Config, layout_name: str, dtype: DType | None) -> dict[str, Any]:
    options = {
        "layout": layout_name,
        "dtype": dtype and dtype.name,
        "batchnorm_epsilon": config.batchnorm_epsilon,
        "fold_batchnorm": config.fold_batchnorm or None,
    }
    return {key: value for key, value in options.items() if value is not None}


def _usual_dtype(target: Target) -> DType | None:
    floats = Counter(slot.dtype for slot in target.slots if slot.dtype.is_float and slot.dtype.bits >= 16)
    return floats.most_common(1)[0][0] if floats else None

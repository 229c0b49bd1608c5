"""What the user's config says to the matcher: layers that it names, and weights that it drops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from converter.errors import ConfigError
from converter.layers import Network
from converter.layers.kinds import Found
from converter.mapping.config import Config, LayerSetting
from converter.mapping.matching import vocabulary
from converter.mapping.matching.destinations import Destination
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.sources import Source
from converter.mapping.porting.selectors import Selectors
from converter.mapping.rules import RuleIndex
from converter.text import suggestion


def read_settings(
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


def dropped_by_rules(network: Network, config: Config) -> set[Found | str]:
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


def pinned_pairings(
    problem: Problem,
    settings: Mapping[Found | str, LayerSetting],
    parts: Mapping[tuple[Found | str, str], LayerSetting],
) -> dict[int, int]:
    """The destination of each source that the config names."""
    # A layer also goes by the last part of its path, if no other has the same.
    leaves = Counter(destination.label.rpartition(".")[2] for destination in problem.destinations)
    by_name = {
        vocabulary.tokens(leaf): destination
        for destination in problem.destinations
        if leaves[leaf := destination.label.rpartition(".")[2]] == 1 and not leaf.isdecimal()
    }
    by_name |= {vocabulary.tokens(destination.label): destination for destination in problem.destinations}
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
        if not name:
            continue
        destination = _named_destination(name, source, by_name)
        if destination is None:
            known = (destination.label for destination in problem.destinations)
            problems.append(
                f"{setting.where}: the target has no layer {name!r} that fits{suggestion(name, known)}"
            )
        elif not problem.fits[source.index] >> destination.index & 1:
            problems.append(f"{setting.where}: {source} does not fit {destination}")
        else:
            pins[source.index] = destination.index
    twice = [index for index, count in Counter(pins.values()).items() if count > 1]
    problems += [f"the config gives {problem.destinations[index]} more than one layer" for index in twice]
    if problems:
        raise ConfigError(*problems)
    return pins


def _named_destination(
    name: str, source: Source, by_name: Mapping[tuple[str, ...], Destination]
) -> Destination | None:
    """A whole layer's name also stands for the target's parts of that name."""
    parts = [f"{name}.{role}" for role in sorted(source.roles)]
    for spelling in (*parts, f"{name}.0.{source.part}", name):
        if destination := by_name.get(vocabulary.tokens(spelling)):
            return destination
    return None

"""Plans a conversion whose output has exactly a target's keys."""

from __future__ import annotations

from contextlib import suppress

from converter.errors import ConfigError, MatchError, WeightportError
from converter.frameworks import LAYOUTS
from converter.mapping.config import Config
from converter.mapping.matching.matcher import Match, match_target
from converter.mapping.plan import Plan
from converter.mapping.planner import make_plan
from converter.mapping.target import Target
from converter.reader import Model
from converter.text import listed


def plan_for_target(model: Model, target: Target, config: Config) -> Plan:
    """There is nothing to match if the config names every layer, and already gives the target's keys."""
    if config.layers:
        with suppress(WeightportError):
            name = config.layout or target.layout
            plan = make_plan(model, config._replace(layout=name), LAYOUTS.get(name or ""))
            named = {
                name
                for setting in config.layers
                for name in (setting.name, setting.batchnorm, setting.batchnorm_before)
            }
            if all(layer.name in named for layer in plan.layers) and not _misfits(plan, target):
                return plan
    return plan_for_match(model, target, match_target(model, target, config))


def plan_for_match(model: Model, target: Target, match: Match) -> Plan:
    try:
        plan = make_plan(model, match.config, LAYOUTS.get(match.config.layout or ""))
    except ConfigError as error:
        causes = (problem.partition("]: ")[2] or problem for problem in error.problems)
        raise MatchError(*(f"{model.label} and {target.label}: {cause}" for cause in causes)) from error
    if misfits := _misfits(plan, target):
        raise MatchError(f"{model.label} and {target.label}: the match fails for {listed(misfits)}")
    return plan


def _misfits(plan: Plan, target: Target) -> list[str]:
    wanted = {slot.key: slot.shape for slot in target.slots if not slot.optional or slot.key in plan.entries}
    made = {key: entry.tensor.shape for key, entry in plan.entries.items()}
    return sorted(key for key in wanted.keys() | made.keys() if wanted.get(key) != made.get(key))

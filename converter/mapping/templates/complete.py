"""A config that needs no matching, as it already gives just the target's keys."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from converter.errors import ConfigError, WeightportError
from converter.mapping.config import Config, LayerSetting
from converter.mapping.layout import Layout
from converter.mapping.plan import Plan
from converter.mapping.planner import make_plan
from converter.mapping.target import Target
from converter.mapping.templates.leftovers import may_stay, typed
from converter.reader import Model


def complete_plan(
    model: Model, target: Target, config: Config, layout: Layout | None, allow_missing: Sequence[str] = ()
) -> Plan | None:
    """None if the config leaves a layer unnamed, or gives other keys or shapes than the target has.

    The plan has the target's types, and may lack its optional slots. A config's `tensors` are no hints, so
    they raise ConfigError if they do not fit.
    """
    renames = any(not rule.drop for rule in config.rules)
    if not (config.layers or config.tensors or renames):
        return None
    epsilons = [_epsilons(setting, target) for setting in config.layers]
    if any(len(stated) > 1 for stated in epsilons):
        return None
    # A live batch norm's own epsilon counts for more than a config's.
    layers = tuple(
        setting._replace(batchnorm_epsilon=stated.pop()) if stated else setting
        for setting, stated in zip(config.layers, epsilons)
    )
    try:
        plan = make_plan(
            model, config._replace(layout=layout.name if layout else None, layers=layers), layout
        )
    except WeightportError:
        if config.tensors:
            raise
        return None
    _use_own_keys(plan, target)
    misfits = _misfits(plan, target, allow_missing)
    if misfits and config.tensors:
        raise ConfigError(*(f"{config.where}: {misfit}" for misfit in misfits))
    named = {
        name for setting in layers for name in (setting.name, setting.batchnorm, setting.batchnorm_before)
    }
    if misfits or not (renames or all(layer.name in named for layer in plan.layers)):
        return None
    slots = {slot.key: slot for slot in target.slots}
    # With a `dtype`, the config has said what each type is to be.
    if config.dtype is None:
        plan.entries = {key: typed(entry, slots[key], None) for key, entry in plan.entries.items()}
        plan.original_dtypes = {}
    return plan


def _epsilons(setting: LayerSetting, target: Target) -> set[float]:
    names = filter(None, (setting.name, setting.batchnorm, setting.batchnorm_before))
    norms = (module for name in names if (module := target.modules.get(name)) and module.kind == "batch_norm")
    return {norm.attributes["epsilon"] for norm in norms if "epsilon" in norm.attributes}


def _use_own_keys(plan: Plan, target: Target) -> None:
    """A config names tensors as a file does, and a live model's keys may be other ones."""
    if target.file_keys is None or plan.entries.keys() <= {slot.key for slot in target.slots}:
        return
    with suppress(WeightportError):
        keys = target.file_keys()
        if plan.entries.keys() <= keys.keys():
            plan.entries = {keys[name]: entry for name, entry in plan.entries.items()}


def _misfits(plan: Plan, target: Target, allowed: Sequence[str]) -> list[str]:
    keys = {slot.key for slot in target.slots}
    misfits = [f"{target.label} has no {key!r}" for key in plan.entries if key not in keys]
    for slot in target.slots:
        entry = plan.entries.get(slot.key)
        if entry is None and not may_stay(slot, allowed):
            misfits.append(f"nothing fills {slot.key!r} of {target.label}")
        elif entry and entry.tensor.shape != slot.shape:
            shapes = f"{list(entry.tensor.shape)}, but {list(slot.shape)}"
            misfits.append(f"{slot.key!r} would be {shapes} in {target.label}")
    return misfits

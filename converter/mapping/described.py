"""A config's `tensors`: the output is exactly these, and no layer is looked for."""

from __future__ import annotations

from converter.errors import ConfigError
from converter.mapping.config import Config
from converter.mapping.config.scope import Scope
from converter.mapping.plan import Plan
from converter.reader import Model


def described_plan(model: Model, config: Config, scope: Scope) -> Plan:
    _check_options(model, config)
    plan, problems = Plan({}, config.layout), []
    for name, description in config.tensors.items():
        try:
            plan.entries[name] = description.build(scope)
        except ValueError as error:
            problems.append(f"{description.where}: {name!r}: {error}")
    if problems:
        raise ConfigError(*problems)
    plan.left_out = dict.fromkeys(model.weights, "not among the config's tensors")
    return plan


def _check_options(model: Model, config: Config) -> None:
    about_layers = {
        "layers": config.layers,
        "dequantize": config.dequantize,
        "fold_batchnorm": config.fold_batchnorm,
        "batchnorm_epsilon": config.batchnorm_epsilon is not None,
        **{f"expect: {{{kind}: ...}}": True for kind in config.expect if kind != "weights"},
    }
    if problems := [
        f"{config.where}: `tensors` says exactly what to write, so `{key}` cannot go with it"
        for key, is_set in about_layers.items()
        if is_set
    ]:
        raise ConfigError(*problems)
    if (expected := config.expect.get("weights", len(model.weights))) != len(model.weights):
        raise ConfigError(
            f"{config.where}: this config is for another model: "
            f"this one has {len(model.weights):,} weights where it expects {expected:,}"
        )

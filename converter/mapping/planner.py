"""Runs the three levels of mapping in order: weights, layout, rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from converter.errors import ConfigError, ModelError
from converter.mapping.config import Config
from converter.mapping.config.scope import Scope
from converter.mapping.described import described_plan
from converter.mapping.plan import Plan
from converter.mapping.rules import apply_rules
from converter.reader import Model
from converter.tensor import DType, steps
from converter.tensor.entry import untouched
from converter.text import listed

if TYPE_CHECKING:
    from converter.mapping.layout import Layout


def make_plan(model: Model, config: Config, layout: Layout | None, on_offer: Sequence[str] = ()) -> Plan:
    """`layout` is the one that the config names, of those `on_offer`.

    Raises one ConfigError with every problem found.
    """
    if not model.weights and not config.tensors:
        raise ModelError(f"{model.label}: the model has no weights to export")
    problems: list[str] = []
    scope = Scope(model.tensors)
    if config.tensors:
        plan = described_plan(model, config, scope)
    else:
        _check_layout(config, layout, on_offer)
        plan = _first_plan(model, config, layout, problems)
    if len(model.tensors) > len(model.weights):
        plan.left_out |= {name: "shape constant" for name in model.tensors if name not in model.weights}
    plan = apply_rules(plan, config, scope, problems)
    if not plan.entries and not problems:
        problems.append(f"{model.label}: no weights are left to export")
    if problems:
        raise ConfigError(*problems)
    if config.dtype:
        _cast_floats(plan, config.dtype)
    if layout:
        from converter.mapping.porting.types import with_loadable_types

        plan = with_loadable_types(plan, layout)
    if unknown := list(dict.fromkeys(f"{node.domain}.{node.op_type}" for node in model.undefined_calls())):
        plan.notes.append(
            f"The file does not define {listed(unknown, 3)}: custom operators, or it is cut short"
        )
    return plan


def _check_layout(config: Config, layout: Layout | None, on_offer: Sequence[str]) -> None:
    is_needed = (
        config.layers or config.expect or config.fold_batchnorm or config.batchnorm_epsilon is not None
    )
    if is_needed and not layout:
        names = " or ".join(filter(None, [", ".join(on_offer[:-1]), *on_offer[-1:]]))
        advice = f": add --layout {names}" if names else ""
        raise ConfigError(f"{config.where}: layers and batch-norm options need a layout{advice}")


def _first_plan(model: Model, config: Config, layout: Layout | None, problems: list[str]) -> Plan:
    if layout:
        from converter.mapping.porting import port

        return port(model, config, layout, problems)
    if config.dequantize:
        from converter.mapping.dequantizing import dequantize

        return dequantize(model)
    return Plan(untouched(model.weights))


def _cast_floats(plan: Plan, dtype: DType) -> None:
    for name, entry in plan.entries.items():
        tensor = entry.tensor
        chosen_by_rule = any(step.fixes_type for step in entry.history)
        # A layout has left the rank-0 constants out, so what remains of that rank is a parameter.
        is_weight = tensor.dtype.is_float and (tensor.shape or plan.layout)
        if is_weight and tensor.dtype is not dtype and not chosen_by_rule:
            plan.entries[name] = steps.cast(entry, dtype)

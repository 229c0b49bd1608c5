"""Gives a layer the parameters that its PyTorch module had, where the exporter added or removed some."""

from __future__ import annotations

import re

from converter.graph.values import PARAMETER_PATH
from converter.layers.entries import filled, is_filled_with, is_only_transposed
from converter.layers.exporters import Traces
from converter.layers.layer import CONVS, NORMS, RECURRENT
from converter.layers.use import LayerUse

NEUTRAL = {"weight": 1, "bias": 0}
_STOCK_NAME = re.compile(r"(?:^|\.|(?:in|q|k|v)_proj_)(?:weight|bias)$")


def restore_parameters(use: LayerUse, traces: Traces) -> None:
    _unmerge_aliases(use, traces)
    if use.layer.kind in NORMS:
        _remove_added_affine(use, traces)
    elif use.layer.kind in (*CONVS, "linear") and "bias" not in use.layer.tensors:
        _restore_zero_bias(use, traces)
    use.is_custom_module = _is_custom_module(use, traces)


def _unmerge_aliases(use: LayerUse, traces: Traces) -> None:
    """A parameter may have been merged into another module's equal one, and bear its name."""
    called_with = dict.fromkeys(name for op in use.ops for name in traces.parameters(op))
    foreign = [role for role, name in use.aliases.items() if name not in called_with]
    own = [name for name in called_with if name not in use.aliases.values()]
    if len(own) == len(foreign) and traces.state.issuperset(use.aliases.values()):
        if len(own) == 2:
            own.sort(key=lambda name: name.endswith("bias"))
        use.aliases.update(zip(foreign, own))


def _remove_added_affine(use: LayerUse, traces: Traces) -> None:
    tensors = use.layer.tensors
    roles = [role for role in NEUTRAL if role in tensors]
    added = [r for r in roles if _is_added(use, r, traces) and is_filled_with(tensors[r], NEUTRAL[r])]
    use.has_invented_affine = added == roles
    if added == ["bias"] and "weight" in roles and use.layer.kind == "layer_norm":
        use.neutral += tensors.pop("bias").sources
        del use.aliases["bias"]


def _restore_zero_bias(use: LayerUse, traces: Traces) -> None:
    """torch.export's optimiser removes a bias that is all zeros."""
    layer, main = use.layer, use.ops[0]
    had_bias = not {f"{layer.name}.bias", f"{layer.name}bias"}.isdisjoint(traces.parameters(main))
    if had_bias and traces.call(main) not in map(traces.call, use.output.readers()):
        layer.tensors["bias"] = filled(layer.tensors["weight"], 0, [layer.output_channels])


def _is_custom_module(use: LayerUse, traces: Traces) -> bool:
    layer, names = use.layer, use.aliases.values()
    if _is_reparametrised(use, traces):
        return True
    if layer.kind in (*RECURRENT, "batch_norm") or any(len(e.sources) != 1 for e in layer.tensors.values()):
        return False
    # GPT-2's Conv1D is a linear layer whose weight is [in, out].
    is_transposed = layer.kind == "linear" and is_only_transposed(layer.tensors["weight"])
    is_unusual = is_transposed or not all(map(_STOCK_NAME.search, names))
    return is_unusual and all(traces.is_parameter(name, use.ops[0]) for name in names)


def is_worked_out(use: LayerUse) -> bool:
    """Whether the file computes the weight from others, as it does for weight norm."""
    if "weight" not in use.late_roles or "weight" not in use.layer.tensors:
        return False
    return all(step.op != "dequantize" for step in use.layer.tensors["weight"].history)


def _is_reparametrised(use: LayerUse, traces: Traces) -> bool:
    """Whether the weight is worked out from parameters that kept their names."""
    names = [name for name in use.layer.sources if not traces.is_made_up(name)] if is_worked_out(use) else []
    return bool(names) and all(map(PARAMETER_PATH.fullmatch, names))


def _is_added(use: LayerUse, role: str, traces: Traces) -> bool:
    """ONNX's norms must have a scale, so exporters give ones and zeros to a norm that had none."""
    if traces.state:
        # A constant may bear the name of another layer's equal parameter, so only the call itself tells.
        given = max(len(traces.parameters(op)) for op in use.ops)
        if use.layer.kind == "batch_norm":
            given -= 2  # The mean and the variance.
        is_given = given >= (2 if role == "bias" else 1)
        is_one_call = len(set(map(traces.call, use.ops))) == 1
        return is_one_call and not is_given and f"{use.layer.name}.{role}" not in traces.state
    return traces.is_made_up(use.aliases.get(role, ""))

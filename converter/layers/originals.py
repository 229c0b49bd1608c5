"""Gives a layer the parameters that its PyTorch module had, where the exporter added or removed some."""

from __future__ import annotations

import re

from converter.layers.entries import filled, is_filled_with
from converter.layers.exporters import Traces
from converter.layers.kinds import Found
from converter.layers.layer import CONVS, NORMS, RECURRENT

NEUTRAL = {"weight": 1, "bias": 0}
_STOCK_NAME = re.compile(r"(?:^|\.|(?:in|q|k|v)_proj_)(?:weight|bias)$")


def restore_parameters(use: Found, traces: Traces) -> None:
    layer, main = use.layer, use.ops[0]
    tensors = layer.tensors
    if layer.kind in NORMS:
        added = [
            role
            for role, value in NEUTRAL.items()
            if role in tensors and _is_added(use, role, traces) and is_filled_with(tensors[role], value)
        ]
        use.has_invented_affine = added == [role for role in NEUTRAL if role in tensors]
        if added == ["bias"] and layer.kind == "layer_norm":
            use.neutral += tensors.pop("bias").sources
            del use.aliases["bias"]
    elif layer.kind in (*CONVS, "linear") and "bias" not in tensors:
        # torch.export's optimiser removes a bias that is all zeros.
        had_bias = any(
            name in (f"{layer.name}.bias", f"{layer.name}bias") for name in traces.parameters(main)
        )
        if had_bias and traces.call(main) not in map(traces.call, use.output.readers()):
            tensors["bias"] = filled(tensors["weight"], 0, [layer.output_channels])
    names = use.aliases.values()
    use.has_custom_names = (
        layer.kind not in (*RECURRENT, "batch_norm")
        and all(len(entry.sources) == 1 for entry in tensors.values())
        and all(traces.is_parameter(name, main) for name in names)
        and not all(map(_STOCK_NAME.search, names))
    )


def _is_added(use: Found, role: str, traces: Traces) -> bool:
    """ONNX's norms must have a scale, so exporters give ones and zeros to a norm that had none."""
    if traces.state:
        # A constant may bear the name of another layer's equal parameter, so only the call itself tells.
        given = max(len(traces.parameters(op)) for op in use.ops) - 2 * (use.layer.kind == "batch_norm")
        is_one_call = len(set(map(traces.call, use.ops))) == 1
        return is_one_call and given <= (role == "bias") and f"{use.layer.name}.{role}" not in traces.state
    return traces.is_made_up(use.aliases.get(role, ""))

"""Names the steps of either model in a refusal, and gives the advice that fits them."""

from __future__ import annotations

from collections.abc import Sequence

from converter.graph import Op
from converter.graph.op_types import RECURRENT_OPS
from converter.lockstep.sites import Family, Site, sites_of
from converter.lockstep.tape import REARRANGING, Kind, Node, Tape

CHECK_CELL = (
    "check the kind of cell, its size and direction, the number of layers, and which axis is the batch"
)
_CHECK_HEADS = "check the number of heads, the scale and the mask of your attention"
_MOST_STEPS_SHOWN = 8
_SETTINGS = (
    *("kernel_shape", "strides", "pads", "auto_pad", "ceil_mode", "count_include_pad"),
    *("hidden_size", "direction", "mode", "coordinate_transformation_mode", "epsilon", "approximate"),
)
_ADVICE = {
    **dict.fromkeys(RECURRENT_OPS, CHECK_CELL),
    **dict.fromkeys(["MaxPool", "AveragePool"], "check the kind, window, stride and padding of your pooling"),
    "Resize": "check the mode of your resizing, and how it aligns the corners",
    "Pad": "check the amount, the sides and the mode of your padding",
}


def contrast(ours: Sequence[Node], our_tape: Tape, theirs: Sequence[Node], their_tape: Tape) -> str:
    """Empty if both only move values. The advice is for the first step, since the later ones may be right."""
    ours, theirs = _computing(ours, our_tape), _computing(theirs, their_tape)
    if not ours and not theirs:
        return ""
    text = (
        f"the ONNX model applies {_listed(theirs, their_tape)}, and yours applies {_listed(ours, our_tape)}"
    )
    advice = ours and theirs and (_ADVICE.get(theirs[0].name) or (_is_attention(theirs) and _CHECK_HEADS))
    return f"{text}; {advice}" if advice else text


def _is_attention(nodes: Sequence[Node]) -> bool:
    products = [node for node in nodes if node.kind is Kind.PRODUCT]
    return bool(products) and not products[0].is_layer and any(node.name == "Softmax" for node in nodes)


def shapes(ours: Site, theirs: Site) -> str:
    own, other = (list(each.kernel_shape if each.node.axes else each.weight.shape) for each in (ours, theirs))
    return f"its weight has the shape {own}, and the node's has {other}"


def step(node: Node, tape: Tape) -> str:
    """With what tells it from another operation of its name, where that is a usual mistake."""
    site, name = next(sites_of(node), None), tape.public_name(node.name)
    if site and site.family is Family.PRODUCT and node.axes:
        return f"{name} (weight {list(site.kernel_shape)})"
    if site and site.family is Family.SHIFT:
        return f"{name} (a bias)"
    stated = node.origin.attributes if isinstance(node.origin, Op) else {}
    shown = [
        f"{key}={_shown(value)}" for key in _SETTINGS if (value := stated.get(key)) and value != "NOTSET"
    ]
    return f"{name} ({', '.join(shown)})" if shown else name


def _shown(value: object) -> object:
    return list(value) if isinstance(value, tuple) else f"{value:g}" if isinstance(value, float) else value


def _computing(nodes: Sequence[Node], tape: Tape) -> list[Node]:
    """Those that do more than move a value, or return it."""
    ordered = sorted(set(nodes) - {var.node for var in tape.outputs.values()}, key=lambda node: node.index)
    return [node for node in ordered if node.kind not in (*REARRANGING, Kind.BROADCAST)]


def _listed(nodes: Sequence[Node], tape: Tape) -> str:
    names = list(dict.fromkeys(step(node, tape) for node in nodes))
    more = " and more" if names[_MOST_STEPS_SHOWN:] else ""
    return ", ".join(names[:_MOST_STEPS_SHOWN]) + more or "nothing"

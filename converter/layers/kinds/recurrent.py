"""LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Iterator

from converter.graph import Op
from converter.graph.op_types import RECURRENT_OPS
from converter.layers.layer import Layer
from converter.layers.use import LayerUse

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
DEFAULT_ACTIVATIONS = {"lstm": ("Sigmoid", "Tanh", "Tanh"), "gru": ("Sigmoid", "Tanh"), "rnn": ("Tanh",)}


def has_default_activations(layer: Layer) -> bool:
    """A bidirectional layer may list them once for each direction."""
    defaults = DEFAULT_ACTIVATIONS[layer.kind]
    return layer.attributes["activations"] in (defaults, defaults * 2)


def _recurrent(op: Op) -> Iterator[LayerUse]:
    kind, stated = op.type.lower(), op.attributes
    directions, _, hidden = op.input(2).weight.tensor.shape
    rows = GATES[kind] * hidden
    found = LayerUse(
        kind,
        op,
        op.input(0),
        hidden_size=hidden,
        direction=stated.get("direction", "forward"),
        activations=tuple(name.capitalize() for name in stated.get("activations", DEFAULT_ACTIVATIONS[kind])),
        clip=stated.get("clip"),
    )
    found.take("input", op.input(1), [directions, rows, -1])
    found.take("hidden", op.input(2), [directions, rows, hidden])
    found.take("bias", op.input(3), [directions, 2 * rows])
    if kind == "gru":
        found.layer.attributes["linear_before_reset"] = stated.get("linear_before_reset", 0)
    if kind == "lstm":
        found.layer.attributes["input_forget"] = stated.get("input_forget", 0)
        found.take("peephole", op.input(7))
    if "input" in found.layer.tensors and directions in (1, 2):
        yield found


RECOGNISERS = dict.fromkeys(RECURRENT_OPS, _recurrent)

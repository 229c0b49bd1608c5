"""One direction of a recurrent layer, cut into gates."""

from __future__ import annotations

import operator
from typing import NamedTuple

from converter.layers.entries import filled, is_filled_with
from converter.layers.kinds.recurrent import has_default_activations
from converter.layers.layer import Layer
from converter.tensor import Entry, ops

# Gates are named by one letter. LSTM: input, forget, cell (g), output. GRU: reset, update (z), new.
_ONNX_ORDER = {"lstm": "iofg", "gru": "zrn", "rnn": "h"}
USUAL_ORDER = {"lstm": "ifgo", "gru": "rzn", "rnn": "h"}


class Direction(NamedTuple):
    """`input` is [gates * hidden, in], and `hidden` is [gates * hidden, hidden]. Absent biases are zeros."""

    layer: Layer
    input: Entry
    hidden: Entry
    input_bias: Entry
    hidden_bias: Entry

    @property
    def kind(self) -> str:
        return self.layer.kind

    @property
    def has_bias(self) -> bool:
        return "bias" in self.layer.tensors

    def gates(self, entry: Entry, order: str | None = None) -> Entry:
        """The given gates' rows, by default all of them in the order that most frameworks use."""
        stored, order = _ONNX_ORDER[self.kind], order or USUAL_ORDER[self.kind]
        if order == stored:
            return entry
        blocks = dict(zip(stored, ops.split(entry.tensor, 0, len(stored))))
        return entry.then(ops.concat([blocks[gate] for gate in order], 0), f"gates {', '.join(order)}")

    def summed_bias(self) -> Entry:
        """Both biases as one. A GRU that resets after its matrix keeps the hidden bias of n apart."""
        hidden = self.hidden_bias.tensor
        if self.layer.attributes.get("linear_before_reset"):
            zeros = filled(self.hidden_bias, 0, [hidden.size // 3]).tensor
            hidden = ops.concat([self.gates(self.hidden_bias, "zr").tensor, zeros], 0)
        return self.input_bias.then(
            ops.calculate(operator.add, self.input_bias.tensor, hidden), "add both biases"
        )

    def require_reset_after(self, framework: str) -> None:
        if self.kind == "gru" and not self.layer.attributes["linear_before_reset"]:
            raise ValueError(f"{framework}'s GRU has no form with linear_before_reset = 0; only Keras has")

    def require_usual_activations(self, framework: str) -> None:
        found = self.layer.attributes["activations"]
        is_relu_rnn = self.kind == "rnn" and set(found) == {"Relu"}
        if not (has_default_activations(self.layer) or is_relu_rnn):
            raise ValueError(
                f"{framework}'s {self.kind.upper()} cannot use the activations {', '.join(found)}"
            )


def directions(layer: Layer) -> list[Direction]:
    tensors, stated = layer.tensors, layer.attributes
    for feature, used in {
        "peephole weights": "peephole" in tensors and not is_filled_with(tensors["peephole"], 0),
        "`clip`": stated.get("clip") is not None,
        "`input_forget`": stated.get("input_forget"),
    }.items():
        if used:
            raise ValueError(f"no framework's {layer.kind.upper()} has {feature}")
    count, rows, _ = tensors["input"].tensor.shape
    bias = tensors.get("bias") or filled(tensors["input"], 0, [count, 2 * rows])
    found = []
    for at in range(count):
        matrix, recurrent, both = (
            entry.then(ops.squeeze(ops.take(entry.tensor, 0, slice(at, at + 1)), [0]), f"direction {at}")
            for entry in (tensors["input"], tensors["hidden"], bias)
        )
        halves = map(both.then, ops.split(both.tensor, 0, 2), ("input bias", "hidden bias"))
        found.append(Direction(layer, matrix, recurrent, *halves))
    return found

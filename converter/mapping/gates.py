"""One direction of a recurrent layer, cut into gates."""

from __future__ import annotations

from typing import NamedTuple

from converter.layers.entries import filled, is_filled_with
from converter.layers.kinds.recurrent import has_default_activations
from converter.layers.layer import Layer
from converter.tensor import Entry, steps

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
        blocks = dict(zip(stored, steps.split(entry, 0, len(stored))))
        joined = steps.concat([blocks[gate] for gate in order], 0)
        return steps.worded(joined, f"gates {', '.join(order)}", entry)

    def summed_bias(self) -> Entry:
        """Both biases as one. A GRU that resets after its matrix keeps the hidden bias of n apart."""
        hidden = self.hidden_bias
        if self.layer.attributes.get("linear_before_reset"):
            zeros = filled(hidden, 0, [hidden.tensor.size // 3])
            hidden = steps.concat([self.gates(hidden, "zr"), zeros], 0)
        return steps.worded(steps.add(self.input_bias, hidden), "add both biases", self.input_bias)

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
        matrix, recurrent, both = (_direction(e, at) for e in (tensors["input"], tensors["hidden"], bias))
        halves = zip(steps.split(both, 0, 2), ("input bias", "hidden bias"))
        biases = (steps.worded(half, label, both) for half, label in halves)
        found.append(Direction(layer, matrix, recurrent, *biases))
    return found


def _direction(entry: Entry, at: int) -> Entry:
    part = steps.reshape(steps.slice_axis(entry, 0, slice(at, at + 1)), entry.tensor.shape[1:])
    return steps.worded(part, f"direction {at}", entry)

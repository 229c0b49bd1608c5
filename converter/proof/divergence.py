"""Finds the first module of a port that disagrees with the ONNX model, and the likely cause.

Nothing is known of which module is which layer. A module is right if its output is one of the ONNX
model's values, and its counterpart is a layer of its kind and size that was given the same input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from converter.layers import Layer
from converter.layers.layer import CONVS, RECURRENT
from converter.layers.padding import Geometry
from converter.proof.live import LiveModel, Observation
from converter.proof.result import Divergence
from converter.proof.settings import differences
from converter.proof.values import Values
from converter.tensor import Array


class Search:
    """`layers` has every use of a layer, and `calls` every call of a module, both in order."""

    def __init__(
        self, live: LiveModel, calls: Sequence[Observation], layers: Sequence[Layer], values: Values
    ) -> None:
        self._live = live
        self._calls = [call for call in calls if call.outputs]
        self._layers = [layer for layer in layers if layer.top_level]
        self._values = values

    def first_divergence(self) -> Divergence | None:
        matched: set[str] = set()
        last_right = None
        unexplained = None
        for index, call in enumerate(self._calls):
            if found := self._values.holding(call.outputs[0]):
                matched |= found
                last_right = call.path
                continue
            norm = self._norm_after(index)
            # ONNX holds no value between a layer and a batch norm that was folded into it.
            if norm and self._values.holding(norm.outputs[0]):
                continue
            alike = [la for la in self._layers if la.output not in matched and self._is_alike(la, call.path)]
            if fed := self._fed_the_same(alike, call):
                layer = next((layer for layer in fed if self._has_weight(call.path, layer)), fed[0])
                return self._explain(call, layer, norm)
            kind = self._live.survey.modules[call.path].kind
            # An embedding of positions, or a module that wraps others, may have no value in ONNX at all.
            if kind not in (None, "embedding") and alike and not self._values.holding(call.input):
                return unexplained or self._wrong_input(call.path, alike, last_right)
            if unexplained is None and self._is_never_right_after(index):
                unexplained = Divergence(call.path, None, "its output is none of the ONNX model's values")
        return unexplained

    def _wrong_input(self, path: str, alike: Sequence[Layer], last_right: str | None) -> Divergence:
        after = f"after {last_right!r}" if last_right else "before it, or in how inputs are passed"
        cause = (
            "its input is already wrong. Look at the steps without weights "
            f"(activation, pooling, padding, scaling, sums) {after}, "
            "and for swapped layers that share an input, such as query and key"
        )
        twin = next((layer for layer in alike if self._has_weight(path, layer)), None)
        return Divergence(path, twin.nodes[0] if twin else None, cause)

    def _is_never_right_after(self, index: int) -> bool:
        return not any(self._values.holding(call.outputs[0]) for call in self._calls[index + 1 :])

    def _norm_after(self, index: int) -> Observation | None:
        modules, call = self._live.survey.modules, self._calls[index]
        if modules[call.path].kind not in (*CONVS, "linear"):
            return None
        norms = (c for c in self._calls[index + 1 :] if modules[c.path].kind in ("batch_norm", None))
        return next(
            (c for c in norms if c.input is not None and np.array_equal(c.input, call.outputs[0])), None
        )

    def _is_alike(self, layer: Layer, path: str) -> bool:
        kind = self._live.survey.modules[path].kind
        if kind and _family(kind) != _family(layer.kind):
            return False
        if kind in RECURRENT or "weight" not in layer.tensors:
            return kind is not None
        size = layer.tensors["weight"].tensor.size
        return any(math.prod(own.slot.shape) == size for own in self._live.survey.directly_under(path))

    def _fed_the_same(self, layers: Sequence[Layer], call: Observation) -> list[Layer]:
        if (given := call.input) is None:
            return []
        names = self._values.holding(given)
        convs = (layer for layer in layers if layer.kind == "conv" and layer.input in self._values.arrays)
        return [layer for layer in layers if layer.input in names] or [
            layer for layer in convs if self._values.zero_padded(layer.input, given)
        ]

    def _has_weight(self, path: str, layer: Layer) -> bool:
        """Whether the module holds the layer's main weight, in any order."""
        if "weight" not in layer.tensors:
            return False
        weight: Array = layer.tensors["weight"].tensor.numpy()
        return any(self._values.same_elements(weight, own) for own in self._live.weights_of(path))

    def _explain(self, call: Observation, layer: Layer, norm: Observation | None) -> Divergence:
        assert call.input is not None
        path, node, values = call.path, layer.nodes[0], self._values
        shape = self._live.channels_first(path, call.input.shape)
        sized = _with_input_shape(layer, values.arrays[layer.input].shape)
        found = differences(sized, self._live.survey.modules[path], shape)
        if found and not all(difference.fixable for difference in found):
            return Divergence(path, node, "; ".join(map(str, found)))
        if "weight" in layer.tensors and not self._has_weight(path, layer):
            others = (other for other in self._layers if self._is_alike(other, path))
            if owner := next((other for other in others if self._has_weight(path, other)), None):
                cause = f"it holds the weights of ONNX node {owner.nodes[0]!r}: the layers are swapped"
                return Divergence(path, node, cause)
            return Divergence(path, node, "its weights are not this node's")
        if found:
            return Divergence(path, node, str(found[0]))
        if misplaced := self._misplaced_input(sized, call.input):
            return Divergence(path, node, misplaced)
        cause = "its input is right, so check its bias, its statistics and the axis order of its weights"
        if norm and self._live.survey.modules[norm.path].kind and not self._feeds_a_norm(layer):
            epsilon = self._live.survey.modules[norm.path].attributes["epsilon"]
            cause = (
                f"ONNX has it folded into the layer before, {path!r}, whose input is right. Check that its "
                f"statistics suit its epsilon of {epsilon:g}, and the axis order of that layer's weight"
            )
            return Divergence(norm.path, node, cause)
        return Divergence(path, node, cause)

    def _misplaced_input(self, layer: Layer, given: Array) -> str | None:
        """What is wrong with an input that has the right values, if they lie in the wrong places."""
        values = self._values
        is_padded = given.size != values.arrays[layer.input].size
        pads = (Geometry(layer).pads(layer.attributes) or ()) if is_padded else ()
        if is_padded and not values.same_order(layer.input, given, pads):
            return f"the padding before it should be {list(pads)}"
        if layer.kind == "linear" and given.ndim == 2 and not values.same_order(layer.input, given):
            return (
                "its input has the right values in another order, as after a flatten of H,W,C where ONNX "
                "flattens C,H,W, and its weight is not permuted to match"
            )
        if layer.kind in CONVS and not values.same_order(layer.input, given, pads):
            return "its input has the right values in another order"
        return None

    def _feeds_a_norm(self, layer: Layer) -> bool:
        return any(other.kind == "batch_norm" and other.input == layer.output for other in self._layers)


def _family(kind: str) -> str:
    return "group_norm" if kind == "instance_norm" else kind


def _with_input_shape(layer: Layer, shape: tuple[int, ...]) -> Layer:
    sized = layer.copy()
    sized.input_shape = shape
    return sized

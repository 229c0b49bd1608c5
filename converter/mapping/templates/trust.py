"""How far a layer's name and values can be trusted. An exporter renames just the tensors that it changes."""

from __future__ import annotations

from converter.layers import Layer, LayerUse, NamedBy
from converter.layers.entries import has_arithmetic
from converter.layers.exporters import Traces
from converter.layers.layer import CONVS, RECURRENT
from converter.layers.names import own_name
from converter.reader import Model
from converter.tensor import Entry


def recovered_name(layer: Layer) -> str | None:
    """A layer's path. A recurrent stack's first layer may also be `path.0`."""
    if layer.named_by is NamedBy.NODE:
        return None
    name, index = layer.name.removesuffix("_"), layer.attributes.get("stack_index")
    return f"{name}.{index}".lstrip(".") if index else name


class Trust:
    def __init__(self, model: Model, traces: Traces) -> None:
        self._tensors = model.tensors
        self._is_pytorch = model.producer_name == "pytorch"
        self.traces = traces

    def is_name_sound(self, use: LayerUse) -> bool:
        """A scope names a matrix, which was only transposed. A vector may hold `1 + weight`."""
        has_matrix = any(entry.tensor.ndim > 1 for entry in use.layer.tensors.values())
        return has_matrix or not self._renamed_vectors(use)

    def changed_vector(self, use: LayerUse) -> str | None:
        """The role of a vector that is known to be computed from its parameter, and not to be it."""
        for role in self._renamed_vectors(use):
            # A vector that got further axes was renamed for that.
            is_as_trained = self._tensors[use.layer.tensors[role].sources[0]].ndim == 1
            keeps_names = self._is_pytorch and use.layer.named_by is not NamedBy.NODE
            if is_as_trained and (keeps_names or use.aliases.get(role, "").startswith("onnx::")):
                return role
        return next((role for role, entry in self._vectors(use) if self.is_computed(entry)), None)

    def is_computed(self, entry: Entry) -> bool:
        """Whether the module's own code does arithmetic on the stored parameter."""
        if not self._is_pytorch or not has_arithmetic(entry):
            return False
        return any(self._tensors[name].dtype.is_float and own_name(name) for name in entry.sources)

    def folded_norm(self, use: LayerUse) -> str | None:
        """torch.export gives a layer the metadata of the batch norm that it folded in."""
        names = (name for op in use.ops for name in self.traces.parameters(op))
        return next((own_name(name) for name in names if name.endswith("running_mean")), None)

    def _vectors(self, use: LayerUse) -> list[tuple[str, Entry]]:
        layer = use.layer
        # These change in ways that are understood: by folding, by the order of gates, or by being cut up.
        if layer.kind in (*CONVS, *RECURRENT, "batch_norm") or layer.named_by is NamedBy.ATTENTION:
            return []
        return [(role, e) for role, e in layer.tensors.items() if e.tensor.ndim == 1 and e.sources]

    def _renamed_vectors(self, use: LayerUse) -> list[str]:
        called_with = {name for op in use.ops for name in self.traces.parameters(op)}
        return [
            role
            for role, _ in self._vectors(use)
            if own_name(use.aliases.get(role, "")) is None and f"{use.layer.name}.{role}" not in called_with
        ]

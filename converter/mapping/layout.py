"""What a layout says about a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeAlias

from converter.layers.layer import CONVS, NORMS, RECURRENT, Layer
from converter.mapping.gates import Direction, directions
from converter.tensor import DType, Entry, Tensor, steps

if TYPE_CHECKING:
    from converter.mapping.target import Slot

# By the framework's name for each, in the framework's order.
Parameters: TypeAlias = dict[str, Entry]
# In every layout: a ConvTranspose as a plain conv over its input with zeros between the elements.
DILATED_INPUT = "dilated_input"
# In some: a linear layer that keeps its matrix the other way round.
TRANSPOSED = "transposed"


class Layout(ABC):
    """A subclass needs `name`, `title`, `names`, `metadata_format` and `conv_weight`.

    A layer's tensors come in ONNX's axis order, and a linear layer's weight as [out, in]. A method raises
    ValueError for a layer that the framework cannot represent.

    Attributes:
        name, title: as `--layout` takes it, and as messages give it.
        channels_last: whether the framework's feature maps have their channels last.
        names: by kind, the parameter name for each role.
        variants: by kind, the framework's other classes for it.
        epsilons: by kind of norm, the framework's default.
        default_padding: "none" or "same".
        offers_same: whether users reach for the framework's "same" padding.
        metadata_format: the `format` in a file's metadata, without which transformers rejects the file.
        counters: the names of the numbers that only count training steps.
        training_state: the starts of the keys under which its files hold an optimizer or metrics.
        loading_note: a warning about the files that need `group_attributes`.
        spells_dots_as_underscores: whether a layer `a.0` may be called `a_0`.
        is_exporters_own: whether exported files name and shape their weights as this framework does.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    channels_last: ClassVar[bool] = True
    names: ClassVar[Mapping[str, Mapping[str, str]]]
    variants: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    epsilons: ClassVar[Mapping[str, float]] = dict.fromkeys(NORMS, 1e-5)
    default_padding: ClassVar[str] = "none"
    offers_same: ClassVar[bool] = False
    metadata_format: ClassVar[str]
    counters: ClassVar[tuple[str, ...]] = ()
    training_state: ClassVar[tuple[str, ...]] = ()
    loading_note: ClassVar[str] = ""
    spells_dots_as_underscores: ClassVar[bool] = False
    is_exporters_own: ClassVar[bool] = False
    direction_prefixes: ClassVar[tuple[str, str]] = ("forward.", "backward.")

    def parameters(self, layer: Layer, variant: str | None) -> Parameters:
        if variant == DILATED_INPUT and layer.kind == "conv_transpose":
            return self.parameters(_as_conv(layer), None)
        if variant is not None and variant not in self.variants.get(layer.kind, ()):
            known = ", ".join(self.variants.get(layer.kind, ())) or "none"
            raise ValueError(
                f"{self.title} has no variant {variant!r} of a {layer.kind}; its variants: {known}"
            )
        if layer.kind in RECURRENT:
            return {
                name: entry for part in self.recurrent_parts(layer, variant) for name, entry in part.items()
            }
        if layer.kind not in self.names:
            raise ValueError(f"{self.title} has no {layer.kind} layer")
        tensors = dict(layer.tensors)
        if layer.kind in CONVS:
            tensors["weight"] = self.conv_weight(layer, variant)
        elif layer.kind == "linear":
            tensors["weight"] = self.linear_weight(layer, variant)
        elif layer.kind == "prelu":
            tensors["weight"] = self.prelu_weight(layer)
        return {name: tensors[role] for role, name in self.names[layer.kind].items() if role in tensors}

    def recurrent_parts(self, layer: Layer, variant: str | None) -> list[Parameters]:
        """The parameters of each direction."""
        parts = directions(layer)
        return [
            {
                self.recurrent_name(name, layer, at, len(parts)): entry
                for name, entry in self.cell(part, variant).items()
            }
            for at, part in enumerate(parts)
        ]

    def recurrent_name(self, name: str, layer: Layer, direction: int, count: int) -> str:
        return name if count == 1 else self.direction_prefixes[direction] + name

    @abstractmethod
    def conv_weight(self, layer: Layer, variant: str | None) -> Entry:
        """From [out, in / groups, *kernel], or for a transposed conv from [in, out / groups, *kernel]."""

    def linear_weight(self, layer: Layer, variant: str | None) -> Entry:
        return layer.tensors["weight"]

    def prelu_weight(self, layer: Layer) -> Entry:
        if layer.tensors["weight"].tensor.ndim > 1:
            raise ValueError(
                f"{self.title}'s PReLU has one slope for each channel, and this one varies by position"
            )
        return layer.tensors["weight"]

    def cell(self, direction: Direction, variant: str | None) -> Parameters:
        raise ValueError(f"{self.title} has no {direction.kind} layer")

    def module_name(self, layer: Layer) -> str:
        """Most frameworks have one module for each layer of a recurrent stack."""
        name, index = layer.name.removesuffix("_"), layer.attributes.get("stack_index")
        return name if index is None else f"{name}.{index}".lstrip(".")

    def key(self, layer: Layer, parameter: str) -> str:
        return f"{module}.{parameter}" if (module := self.module_name(layer)) else parameter

    def dotted(self, name: str) -> str:
        """A slot's name as its layer's path, a dot, and the name that `parameters` gives to a lone layer."""
        return name

    def norm_role(self, key: str) -> tuple[str, str | None]:
        """The layer that a file's key belongs to, and the role that the key would have in a batch norm."""
        path, _, name = key.replace("/", ".").rpartition(".")
        return path, next((role for role, own in self.names["batch_norm"].items() if own == name), None)

    def unusual_settings(self, layer: Layer) -> list[str]:
        """What only this framework needs to be told, for the layer to compute what ONNX's does."""
        return []

    def loads(self, dtype: DType) -> bool:
        """Whether the framework's usual call reads this floating-point type."""
        return True

    def weights_in(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A file's tensors as the framework's loader names them, without the state of training."""
        return {name: each for name, each in tensors.items() if not name.startswith(self.training_state)}

    def own_template(self, slots: Sequence[Slot], attributes: Mapping[str, Mapping[str, str]]) -> list[Slot]:
        """If only this framework writes such keys, the slots with their true names; otherwise none.

        `attributes` are the texts on an HDF5 file's groups.
        """
        return []

    def loading_order(self, lists: Mapping[str, Mapping[str, Sequence[str]]]) -> list[str]:
        """The keys that the loader takes by position, given the lists on an HDF5 file's groups."""
        return []

    def group_attributes(
        self, keys: Collection[str], path: str = "", layers: Iterable[Layer] = ()
    ) -> dict[str, dict[str, str | list[str]]]:
        """What the framework's loader expects on the groups of an HDF5 file. `layers` gave the keys."""
        return {}

    def refuse_groups(self, layer: Layer) -> None:
        groups, rank = layer.attributes["group"], len(spatial_axes(layer))
        if groups > 1 and layer.kind == "conv":
            raise ValueError(f"{self.title} has no grouped {rank}-D Conv, and this one has {groups} groups")
        if groups > 1:
            raise ValueError(
                f"{self.title} has no grouped {rank}-D ConvTranspose, and this one has {groups} groups; "
                f"`variant: {DILATED_INPUT}` under `layers` writes it as a conv over the dilated input"
            )


def role_names(
    weight: str, norm: tuple[str, str, str, str], prelu: str, embedding: str
) -> dict[str, dict[str, str]]:
    """The table for `Layout.names`. `norm` names the weight, the bias, the mean and the variance."""
    return {
        **{kind: {"weight": weight, "bias": "bias"} for kind in (*CONVS, "linear")},
        **{kind: dict(zip(("weight", "bias", "mean", "variance"), norm)) for kind in NORMS},
        "prelu": {"weight": prelu},
        "embedding": {"weight": embedding},
    }


def _as_conv(layer: Layer) -> Layer:
    weight, groups = layer.tensors["weight"], layer.attributes["group"]
    inputs, outputs, *kernel = weight.tensor.shape
    flipped = steps.flip(weight, spatial_axes(layer))
    grouped = steps.reshape(flipped, [groups, inputs // groups, outputs, -1])
    swapped = steps.reshape(steps.transpose(grouped, [0, 2, 1, 3]), [groups * outputs, -1, *kernel])
    tensors = layer.tensors | {"weight": steps.worded(swapped, "flip, and swap inputs with outputs", weight)}
    return Layer("conv", layer.op_type, tensors, layer.attributes)


def spatial_axes(layer: Layer) -> range:
    return range(2, layer.tensors["weight"].tensor.ndim)

"""Keras 3: `model.load_weights("x.h5", by_name=True)`, the one Keras format that goes by layer names."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import ClassVar

from converter.errors import OutputError
from converter.frameworks.keras.templates import (
    TOP_LEVEL,
    WHOLE_MODEL,
    by_attribute,
    is_native_key,
    listed_keys,
)
from converter.layers.layer import NORMS, Layer
from converter.mapping.gates import Direction
from converter.mapping.layout import Layout, Parameters, role_names, spatial_axes
from converter.mapping.target import Slot
from converter.tensor import DType, Entry, Tensor, steps

# Keras quotes this as a layer that it cannot find.
_MISNAMED = "Keras reads this file only if its name ends in .weights.h5"
_SEPARATOR = re.compile(r"[./]")
_MOST_MODULES = 8


class Keras(Layout):
    name = "keras"
    title = "Keras"
    names: ClassVar = {
        **role_names("kernel", ("gamma", "beta", "moving_mean", "moving_variance"), "alpha", "embeddings"),
        "rms_norm": {"weight": "scale", "bias": "beta"},
    }
    variants: ClassVar = {"conv": ("depthwise",)}
    epsilons: ClassVar = {**dict.fromkeys(NORMS, 1e-3), "rms_norm": 1e-6}
    offers_same = True
    spells_dots_as_underscores = True
    metadata_format = "tf"
    training_state = ("optimizer/", "optimizer_weights/", "metrics/", "_compile_metrics/", "compile_metrics/")
    loading_note = (
        "Keras loads this file into top-level layers only, and leaves those of a nested model as they were; "
        "if yours has one, convert with --like"
    )

    def conv_weight(self, layer: Layer, variant: str | None) -> Entry:
        if layer.kind == "conv_transpose":
            self.refuse_groups(layer)
        kernel = steps.transpose(layer.tensors["weight"], [*spatial_axes(layer), 1, 0])
        if variant is None:
            return kernel
        if kernel.tensor.shape[-2] != 1:
            raise ValueError("it is not depthwise: each of its groups reads several channels")
        return steps.reshape(kernel, [*kernel.tensor.shape[:-2], layer.attributes["group"], -1])

    def linear_weight(self, layer: Layer, variant: str | None) -> Entry:
        return steps.transpose(layer.tensors["weight"])

    def prelu_weight(self, layer: Layer) -> Entry:
        slope = layer.tensors["weight"]
        if slope.tensor.ndim == 1:
            return steps.reshape(slope, [*[1] * (layer.attributes["input_rank"] - 2), -1])
        return slope

    def cell(self, direction: Direction, variant: str | None) -> Parameters:
        order = "zrn" if direction.kind == "gru" else None
        parameters = {
            "kernel": steps.transpose(direction.gates(direction.input, order)),
            "recurrent_kernel": steps.transpose(direction.gates(direction.hidden, order)),
        }
        if direction.has_bias and direction.layer.attributes.get("linear_before_reset"):
            both = steps.reshape(steps.concat([direction.input_bias, direction.hidden_bias], 0), [2, -1])
            parameters["bias"] = both.labelled("stack", direction.input_bias)
        elif direction.has_bias:
            parameters["bias"] = direction.gates(direction.summed_bias(), order)
        return parameters

    def loads(self, dtype: DType) -> bool:
        return not dtype.widened

    def key(self, layer: Layer, parameter: str) -> str:
        # Keras forbids `/` in a layer's name, and its PyTorch backend forbids `.`.
        return f"{_SEPARATOR.sub('_', self.module_name(layer)) or layer.kind}/{parameter.replace('.', '_')}"

    def norm_role(self, key: str) -> tuple[str, str | None]:
        if not is_native_key(key):
            return super().norm_role(key)
        path, _, number = key.rpartition("/")
        return path, dict(enumerate(self.names["batch_norm"])).get(int(number))

    def weights_in(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = super().weights_in(tensors).items()
        return {name.removeprefix(f"{WHOLE_MODEL}/"): tensor for name, tensor in weights}

    def own_template(self, slots: Sequence[Slot], attributes: Mapping[str, Mapping[str, str]]) -> list[Slot]:
        return by_attribute(slots, attributes) if all(is_native_key(slot.key) for slot in slots) else []

    def loading_order(self, lists: Mapping[str, Mapping[str, Sequence[str]]]) -> list[str]:
        return listed_keys(lists)

    def group_attributes(
        self, keys: Collection[str], path: str = "", layers: Iterable[Layer] = ()
    ) -> dict[str, dict[str, str | list[str]]]:
        """Loading by name skips what it does not find. Where that can be foreseen, the file makes it fail."""
        is_named_native = path.lower().endswith(".weights.h5")
        if any(map(is_native_key, keys)):
            return {} if is_named_native or not path else {"": {"layer_names": [_MISNAMED]}}
        if is_named_native:
            raise OutputError(
                f"{path}: a .weights.h5 file goes by the structure of your Keras model, so it needs "
                "--like TEMPLATE; or name the file .h5, and load it with by_name=True"
            )
        root = WHOLE_MODEL if keys and all(key.startswith(f"{WHOLE_MODEL}/") for key in keys) else ""
        weights: dict[str, list[str]] = {}
        for key in keys:
            group, _, name = key.removeprefix(root and f"{root}/").partition("/")
            if group and name:
                weights.setdefault(group, []).append(name)
        # Keras does not look inside a nested model. One that has its module's name meets an empty group.
        for layer in layers:
            *modules, _ = _SEPARATOR.split(self.module_name(layer), _MOST_MODULES)
            for module in accumulate(filter(str.isprintable, modules), "{}_{}".format):
                if module and module not in keys:
                    weights.setdefault(module, [])
        listed = [group for group in weights if group != TOP_LEVEL]
        return {
            root: {"layer_names": listed, "keras_version": "3.0.0", "backend": "jax"},
            **{posixpath.join(root, group): {"weight_names": names} for group, names in weights.items()},
        }

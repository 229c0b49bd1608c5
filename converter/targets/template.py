"""A checkpoint of the untrained target. Only its names, shapes and dtypes are read."""

from __future__ import annotations

import re
from collections.abc import Mapping

from converter.checkpoints import Checkpoint
from converter.errors import ModelError
from converter.mapping.layouts.keras import is_native_key
from converter.mapping.target import Slot, Target

_LINEN_COLLECTION = re.compile(r"^(params|batch_stats)\.")
_KERAS_TRAINING_STATE = ("optimizer/", "metrics/", "_compile_metrics/", "compile_metrics/")
_KERAS_INNER_NAMES = {"cell": "", "layers": "", "forward_layer": "forward", "backward_layer": "backward"}


def describe_template(template: Checkpoint) -> Target:
    tensors = {
        key: tensor for key, tensor in template.tensors.items() if not key.startswith(_KERAS_TRAINING_STATE)
    }
    if not tensors:
        raise ModelError(
            f"{template.label}: the template holds no weights; build the model before you save it"
        )
    layout = None
    if all(map(is_native_key, tensors)):
        layout = "keras"
        subclassed = {group for key in tensors for group in _groups_with_attributes(key)}
        names = {key: _keras_name(key, template.group_attributes, subclassed) for key in tensors}
    else:
        names = {key: key.replace("/", ".").removesuffix(":0").removesuffix(".value") for key in tensors}
        if all(map(_LINEN_COLLECTION.match, names.values())):
            layout, names = (
                "flax-linen",
                {key: _LINEN_COLLECTION.sub("", name) for key, name in names.items()},
            )
    slots = [Slot(key, names[key], tensor.shape, tensor.dtype) for key, tensor in tensors.items()]
    return Target(template.label, layout, sorted(slots, key=_natural_order))


def _natural_order(slot: Slot) -> list[tuple[int, str]]:
    """This order is no evidence. It makes the search quick, and its result the same for any file format."""
    return [(len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", slot.name)]


def _groups_with_attributes(key: str) -> list[str]:
    """The groups on a path that hold a layer under an attribute's name, and so are subclassed models."""
    parts = key.split("/")[:-2]
    return ["/".join(parts[:depth]) for depth, part in enumerate(parts) if part != "layers"]


def _keras_name(key: str, attributes: Mapping[str, Mapping[str, str]], subclassed: set[str]) -> str:
    """Keras files go by attribute, or else by class and count; a name that the user gave says more."""
    *parts, _, position = key.split("/")
    names = []
    for depth, part in enumerate(parts):
        name = _KERAS_INNER_NAMES.get(part, part)
        if depth and parts[depth - 1] == "layers":
            given = attributes.get("/".join([*parts[: depth + 1], "vars"]), {}).get("name", part)
            if re.sub(r"_\d+$", "", given) != re.sub(r"_\d+$", "", part):
                name = given
            elif "/".join(parts[: depth - 1]) in subclassed:
                # Here the count follows the order of definition, and not of execution.
                name = re.sub(r"_(\d+)$", r"#\1", part)
        names.append(name)
    return ".".join([*filter(None, names), position])

"""A checkpoint of the untrained target. Its values are read only for slots that keep them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from itertools import count, takewhile
from math import prod

from converter.checkpoints import Checkpoint
from converter.errors import ModelError
from converter.frameworks.keras.layout import TOP_LEVEL, WHOLE_MODEL, is_native_key
from converter.mapping.match import Match
from converter.mapping.target import Slot, Target
from converter.tensor import Shape

_LINEN_COLLECTION = re.compile(r"^(params|batch_stats)\.")
_COUNT = re.compile(r"_(\d+)$")
_KERAS_TRAINING_STATE = (
    "optimizer/",
    "metrics/",
    "_compile_metrics/",
    "compile_metrics/",
    "optimizer_weights/",
)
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
        names = {key: _keras_name(key, template.group_attributes) for key in tensors}
        halves = _separable_halves({names[key]: tensor.shape for key, tensor in tensors.items()})
        names = {key: halves.get(name, name) for key, name in names.items()}
    else:
        names = {key: key.replace("/", ".").removesuffix(":0").removesuffix(".value") for key in tensors}
        if all(map(_LINEN_COLLECTION.match, names.values())):
            layout = "flax-linen"
            names = {key: _LINEN_COLLECTION.sub("", name) for key, name in names.items()}
    slots = [Slot(key, names[key], tensor.shape, tensor.dtype) for key, tensor in tensors.items()]
    return Target(template.label, layout, sorted(slots, key=_natural_order), read=tensors.__getitem__)


def in_loading_order(found: Match, template: Checkpoint) -> Match:
    """In Keras's `.h5` files, only the order within a layer's group tells which weight is which."""
    root = WHOLE_MODEL if WHOLE_MODEL in template.group_lists else ""
    groups = [posixpath.join(root, name) for name in _listed(template, root, "layer_names")]
    groups += [group for group in template.group_lists if posixpath.basename(group) == TOP_LEVEL]
    keys = [f"{group}/{name}" for group in groups for name in _listed(template, group, "weight_names")]
    first = {key: found.entries[key] for key in keys if key in found.entries}
    return found._replace(entries={**first, **found.entries})


def _listed(template: Checkpoint, group: str, name: str) -> list[str]:
    """Keras numbers the parts of a long list."""
    lists = template.group_lists.get(group, {})
    parts = [name, *takewhile(lists.__contains__, (f"{name}{number}" for number in count()))]
    return [item for part in parts for item in lists.get(part, ())]


def _natural_order(slot: Slot) -> list[tuple[int, str]]:
    """This order is no evidence. It makes the result the same for any file format."""
    return [(len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", slot.name)]


def _keras_name(key: str, attributes: Mapping[str, Mapping[str, str]]) -> str:
    """Keras files go by attribute. The other layers go by class and count, in a group called `layers`."""
    *parts, _, position = key.split("/")
    names = []
    for depth, part in enumerate(parts):
        if depth and parts[depth - 1] == "layers":
            names.append(_listed_name(parts[: depth - 1], part, attributes))
        else:
            names.append(_KERAS_INNER_NAMES.get(part, part))
    return ".".join([*filter(None, names), position])


def _listed_name(model: list[str], counted: str, attributes: Mapping[str, Mapping[str, str]]) -> str:
    """A name that Keras made up says nothing, so such a layer goes by its class and count, as `dense#1`."""
    given = attributes.get("/".join([*model, "layers", counted, "vars"]), {}).get("name") or counted
    return _COUNT.sub(r"#\1", counted) if _uncounted(given) == _uncounted(counted) else given


def _separable_halves(shapes: Mapping[str, Shape]) -> dict[str, str]:
    """New names for the slots of separable convs, each of which is two convs in ONNX."""
    names: dict[str, str] = {}
    for path in (name.removesuffix(".1") for name in shapes if name.endswith(".1")):
        depthwise, pointwise = shapes.get(f"{path}.0", ()), shapes[f"{path}.1"]
        if len(depthwise) == len(pointwise) > 2 and prod(pointwise[:-1]) == prod(depthwise[-2:]):
            halves = ("depthwise.0", "pointwise.0", "pointwise.1")
            names |= {f"{path}.{position}": f"{path}.{half}" for position, half in enumerate(halves)}
    return names


def _uncounted(name: str) -> str:
    return _COUNT.sub("", name)

"""What Keras's own HDF5 files tell of the model that saved them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from math import prod

from converter.mapping.target import Slot
from converter.tensor import Shape

_NATIVE_KEY = re.compile(r"(^|/)vars/\d+$")
# In a `.h5` file, the group for the weights that belong to no layer.
TOP_LEVEL = "top_level_model_weights"
# In a `.h5` file from `model.save`, the group for all the layers.
WHOLE_MODEL = "model_weights"
_COUNT = re.compile(r"_(\d+)$")
_INNER_NAMES = {"cell": "", "layers": "", "forward_layer": "forward", "backward_layer": "backward"}


def is_native_key(key: str) -> bool:
    """Whether a key has the form of Keras 3's own `.weights.h5` files."""
    return _NATIVE_KEY.search(key) is not None


def by_attribute(slots: Sequence[Slot], attributes: Mapping[str, Mapping[str, str]]) -> list[Slot]:
    """The slots of a `.weights.h5` file, each named by its layer's path and its position in that."""
    names = {slot.key: _name(slot.key, attributes) for slot in slots}
    halves = _separable_halves({names[slot.key]: slot.shape for slot in slots})
    return [slot._replace(name=halves.get(names[slot.key], names[slot.key])) for slot in slots]


def listed_keys(lists: Mapping[str, Mapping[str, Sequence[str]]]) -> list[str]:
    """In a `.h5` file, only the order within a layer's group tells which weight is which."""
    root = WHOLE_MODEL if WHOLE_MODEL in lists else ""
    groups = [posixpath.join(root, name) for name in _listed(lists.get(root, {}), "layer_names")]
    groups += [group for group in lists if posixpath.basename(group) == TOP_LEVEL]
    return [f"{group}/{name}" for group in groups for name in _listed(lists.get(group, {}), "weight_names")]


def _listed(lists: Mapping[str, Sequence[str]], name: str) -> list[str]:
    """Keras numbers the parts of a long list."""
    parts = [name, *takewhile(lists.__contains__, (f"{name}{number}" for number in count()))]
    return [item for part in parts for item in lists.get(part, ())]


def _name(key: str, attributes: Mapping[str, Mapping[str, str]]) -> str:
    """Keras files go by attribute. The other layers go by class and count, in a group called `layers`."""
    *parts, _, position = key.split("/")
    names = []
    for depth, part in enumerate(parts):
        if depth and parts[depth - 1] == "layers":
            names.append(_listed_name(parts[: depth - 1], part, attributes))
        else:
            names.append(_INNER_NAMES.get(part, part))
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

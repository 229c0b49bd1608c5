"""A checkpoint of the untrained target. Only its names, shapes and dtypes are read."""

from __future__ import annotations

import re
from collections.abc import Mapping

from converter.checkpoints import Checkpoint
from converter.errors import ModelError
from converter.frameworks.keras.layout import is_native_key
from converter.mapping.target import Slot, Target

_LINEN_COLLECTION = re.compile(r"^(params|batch_stats)\.")
_COUNT = re.compile(r"_(\d+)$")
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
        names = {key: _keras_name(key, template.group_attributes) for key in tensors}
    else:
        names = {key: key.replace("/", ".").removesuffix(":0").removesuffix(".value") for key in tensors}
        if all(map(_LINEN_COLLECTION.match, names.values())):
            layout = "flax-linen"
            names = {key: _LINEN_COLLECTION.sub("", name) for key, name in names.items()}
    slots = [Slot(key, names[key], tensor.shape, tensor.dtype) for key, tensor in tensors.items()]
    return Target(template.label, layout, sorted(slots, key=_natural_order))


def _natural_order(slot: Slot) -> list[tuple[int, str]]:
    """This order is no evidence. It makes the search quick, and its result the same for any file format."""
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
    """The count in a name such as `dense_2` follows execution only in a Sequential or a Functional model."""

    def name_of(*path: str) -> str:
        return attributes.get("/".join([*model, *path, "vars"]), {}).get("name", "")

    given = name_of("layers", counted) or counted
    is_automatic = _uncounted(given) == _uncounted(counted)
    if "sequential" in map(_uncounted, [name_of(), *model[-1:]]):
        numbered = counted if _COUNT.search(counted) else f"{counted}_0"
        return numbered if is_automatic else f"{numbered}.{given}"
    if not is_automatic:
        return given
    is_functional = bool(name_of("layers", "input_layer"))
    return counted if is_functional else _COUNT.sub(r"#\1", counted)


def _uncounted(name: str) -> str:
    return _COUNT.sub("", name)

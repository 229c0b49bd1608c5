"""A checkpoint of the untrained target. Its values are read only for slots that keep them."""

from __future__ import annotations

import re
from collections.abc import Collection

from converter.checkpoints import Checkpoint
from converter.errors import ModelError
from converter.mapping.layout import Layout
from converter.mapping.match import Match
from converter.mapping.target import Slot, Target


def describe_template(template: Checkpoint, layouts: Collection[Layout]) -> Target:
    state = tuple(prefix for layout in layouts for prefix in layout.training_state)
    tensors = {key: tensor for key, tensor in template.tensors.items() if not key.startswith(state)}
    if not tensors:
        raise ModelError(
            f"{template.label}: the template holds no weights; build the model before you save it"
        )
    names = {key: key.replace("/", ".").removesuffix(":0").removesuffix(".value") for key in tensors}
    slots = [Slot(key, names[key], tensor.shape, tensor.dtype) for key, tensor in tensors.items()]
    owner = None
    for layout in layouts:
        if renamed := layout.own_template(slots, template.group_attributes):
            owner, slots = layout.name, renamed
            break
    return Target(template.label, owner, sorted(slots, key=_natural_order), read=tensors.__getitem__)


def in_loading_order(found: Match, template: Checkpoint, layout: Layout) -> Match:
    keys = layout.loading_order(template.group_lists)
    first = {key: found.entries[key] for key in keys if key in found.entries}
    return found._replace(entries={**first, **found.entries})


def _natural_order(slot: Slot) -> list[tuple[int, str]]:
    """This order is no evidence. It makes the result the same for any file format."""
    return [(len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", slot.name)]

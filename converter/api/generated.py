"""The port to a model that `generate` wrote. It is known without a search."""

from __future__ import annotations

from converter.errors import WeightportError
from converter.frameworks import spelling_for
from converter.generation.source.naming import MODEL_CLASS
from converter.generation.spelling import Spelling
from converter.generation.translation import translated
from converter.layers import find_layers
from converter.mapping.match import Match
from converter.proof.live import LiveModel
from converter.reader import Model
from converter.refitting.parting import Parted
from converter.tensor import Entry, steps


def generated_port(live: LiveModel, model: Model, parted: Parted) -> Match | None:
    """None unless the model has just the keys and shapes that `generate` gives for this file.

    Its code may have been edited, so only a run shows that the port is right.
    """
    if type(live.model).__name__ != MODEL_CLASS or not live.is_built:
        return None
    try:
        spelling = spelling_for(live.layout.name)
        keys = live.file_keys(spelling.weights_file)
        written = _written(model, spelling)
        # Copies have other names, which may reach the keys. They keep their order.
        entries = list((_written(parted.model, spelling) if parted.copies else written).values())
    except WeightportError:
        return None
    slots = {name: live.survey.parameters[key].slot for name, key in keys.items()}
    if {name: slot.shape for name, slot in slots.items()} != {n: e.tensor.shape for n, e in written.items()}:
        return None
    if list(map(parted.origin, entries)) != list(map(parted.origin, written.values())):
        return None
    ported = {keys[name]: steps.cast(entry, slots[name].dtype) for name, entry in zip(written, entries)}
    kept = {key: "the file holds no tensor for it" for key, entry in ported.items() if not entry.sources}
    return Match(live.layout.name, ported, {}, kept)


def _written(model: Model, spelling: Spelling) -> dict[str, Entry]:
    return spelling.keys(translated(model, find_layers(model), spelling)[1].members)

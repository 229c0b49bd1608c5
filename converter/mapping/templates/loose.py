"""Tensors that go one by one, by the name that they kept: class tokens, scales and custom layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod

from converter.graph import Op
from converter.layers import Layer, LayerUse, NamedBy
from converter.layers.layer import CONVS, RECURRENT
from converter.layers.leftovers import MASKED_BELOW
from converter.mapping.porting.attention import with_packed_projections
from converter.mapping.target import Slot
from converter.mapping.templates.leftovers import Account
from converter.mapping.templates.sides import Sides
from converter.tensor import Entry, ops, squeezed, steps

_KEPT = "the name that it kept"
# How many operations may lie between a table of frequencies and its sine.
_WAY_TO_AN_ANGLE = 8


def place_tensors(sides: Sides, account: Account) -> dict[str, Entry]:
    """Fills slots with the weights outside layers. Gives those that must wait until the layers are placed."""
    network, waiting = sides.network, {}
    held = {name for source in sides.sources for name in source.layer.sources}
    for name, entry in network.loose.items():
        setting = sides.pins.settings.get(name)
        if name in sides.pins.dropped:
            continue
        if setting and setting.name:
            found = sides.pinned(setting.name, setting, account.faults)
            slot = sides.slots.get(found or "")
            fitted = slot and _fitted(sides, name, entry, slot)
            if slot and fitted and slot.key not in account.entries:
                account.fill(slot, fitted, "set by the config")
            elif found is not None:
                account.faults.append(f"{setting.where}: {_shown(name, entry)} does not fit {found!r}")
        # What nothing reads may be left over from a folded batch norm, and a layer's weight is the layer's.
        elif name not in network.first_reader or name in held or not _place(sides, account, name, entry):
            waiting[name] = entry
    return waiting


def place_the_rest(sides: Sides, account: Account, waiting: Mapping[str, Entry]) -> None:
    placed = {source for entry in account.entries.values() for source in entry.sources}
    homeless = {
        name: entry
        for name, entry in waiting.items()
        if not _place(sides, account, name, entry) and (name not in placed or sides.slot_named(name))
    }
    for name in sides.network.left_out:
        if name in sides.model.tensors and sides.slot_named(name):
            _place(sides, account, name, steps.stored(sides.model.tensors[name]))
    # A buffer that would keep its own value may be just where such a tensor belongs.
    empty = (slot for slot in sides.target.slots if slot.key not in account.entries)
    open_sizes = {prod(slot.shape) for slot in empty if slot.optional and slot.dtype.is_float} - {1}
    for name, entry in homeless.items():
        is_wanted = entry.tensor.dtype.is_float and entry.tensor.size in open_sizes
        if not is_wanted and (reason := _why_unneeded(sides, name, entry)):
            account.left_out |= dict.fromkeys(entry.sources, reason)
        else:
            account.problems.append(
                f"the weight {_shown(name, entry)} has no place: the target has no tensor of that name and "
                "shape. If your model computes it, drop it in a config"
            )


def place_custom_layers(sides: Sides, account: Account) -> set[LayerUse]:
    """Layers whose parameters the target holds just as the file does, though not as a standard layer's."""
    standard = {slot.key for place in sides.all_places for slot in place.slots.values()}
    placed: set[LayerUse] = set()
    for source in sides.sources:
        use, kind = source.use, source.layer.kind
        if source.setting or kind in RECURRENT or (kind in CONVS and not sides.layout.is_exporters_own):
            continue
        stored = dict(_as_stored(sides, use))
        slots = _slots_for(sides, stored)
        is_computed = any(map(sides.trust.is_computed, use.layer.tensors.values()))
        if slots and (is_computed or any(slot.key not in standard for slot in slots)):
            for slot, entry in zip(slots, stored.values()):
                account.fill(slot, entry, _KEPT)
            placed.add(use)
    return placed


def place_attention(sides: Sides, account: Account) -> set[LayerUse]:
    """The projections of a MultiheadAttention that its export cut apart."""
    modules: dict[str, dict[LayerUse, Layer]] = {}
    for source in sides.sources if sides.layout.is_exporters_own else ():
        if source.layer.named_by is NamedBy.ATTENTION and not source.setting:
            modules.setdefault(source.layer.name.rpartition(".")[0], {})[source.use] = source.layer
    placed: set[LayerUse] = set()
    for parts in modules.values():
        entries = {layer.name + role: e for layer in parts.values() for role, e in layer.tensors.items()}
        entries = with_packed_projections(entries, parts.values())
        if slots := _slots_for(sides, entries):
            for slot, entry in zip(slots, entries.values()):
                account.fill(slot, entry, next(iter(parts.values())).name_evidence)
            placed.update(parts)
    return placed


def _as_stored(sides: Sides, use: LayerUse) -> Iterator[tuple[str, Entry]]:
    tensors, dequantized = sides.model.tensors, sides.network.graph.dequantized
    for role, entry in use.layer.tensors.items():
        for name in entry.sources:
            kept = use.aliases.get(role, name) if len(entry.sources) == 1 else name
            kept = kept if sides.slot_named(kept) else name
            # A single number that the target lacks is a literal in its code.
            if name not in use.neutral and (tensors[name].size > 1 or sides.slot_named(kept)):
                yield kept, dequantized.get(name) or steps.stored(tensors[name])


def _slots_for(sides: Sides, entries: Mapping[str, Entry]) -> list[Slot]:
    """One for each, of just its shape, or none at all."""
    slots = []
    for name, entry in entries.items():
        slot = sides.slot_named(name)
        if slot is None or slot.shape != entry.tensor.shape or not entry.tensor.dtype.is_float:
            return []
        slots.append(slot)
    return slots


def _place(sides: Sides, account: Account, name: str, entry: Entry) -> bool:
    slot = sides.slot_named(name)
    fitted = slot and _fitted(sides, name, entry, slot)
    if not slot or not fitted:
        return False
    if slot.key in account.entries:
        return set(entry.sources) <= set(account.entries[slot.key].sources)
    account.fill(slot, fitted, _KEPT)
    return True


def _fitted(sides: Sides, name: str, entry: Entry, slot: Slot) -> Entry | None:
    """A weight that is laid over a feature map follows the map's channels."""
    reader, rank = sides.network.first_reader.get(name), entry.tensor.ndim
    maps = [value.rank for value in reader.inputs if value.channel_axis == 1] if reader else []
    axis = rank - maps[0] + 1 if maps and maps[0] else -1
    if sides.layout.channels_last and axis >= 0 and len(squeezed(entry.tensor.shape)) > 1:
        entry = steps.transpose(entry, [*(at for at in range(rank) if at != axis), axis])
    if squeezed(entry.tensor.shape) != squeezed(slot.shape):
        return None
    return steps.reshape(entry, slot.shape) if entry.tensor.dtype.is_float == slot.dtype.is_float else None


def _why_unneeded(sides: Sides, name: str, entry: Entry) -> str | None:
    """Indices, masks, angles and unnamed single numbers belong to the code, and not to training."""
    tensor, reader = entry.tensor, sides.network.first_reader.get(name)
    if reader is None:
        return "never read" if name in sides.network.loose else None
    if not tensor.dtype.is_float:
        return "an index or a mask"
    if _is_an_angle(reader):
        return "the angles of a position encoding"
    if tensor.size == 1:
        # Of the rank-0 constants, only the learned ones are loose.
        is_kept = sides.trust.traces.is_parameter(name, reader) or ("." in name and name[0] != "/")
        return None if is_kept or not tensor.shape else "a fixed number"
    data = ops.values(tensor)
    return "an index or a mask" if ((data == 0) | (data == 1) | (data < MASKED_BELOW)).all() else None


def _is_an_angle(reader: Op) -> bool:
    """Whether all ways from here soon end in a sine or a cosine."""
    ahead = {reader}
    for _ in range(_WAY_TO_AN_ANGLE):
        readers = [list(op.output.readers()) for op in ahead if op.type not in ("Cos", "Sin")]
        ahead = {op for each in readers for op in each}
        if not all(readers) or not 0 < len(ahead) <= _WAY_TO_AN_ANGLE:
            break
    return not readers


def _shown(name: str, entry: Entry) -> str:
    return f"{name!r} {list(entry.tensor.shape)}"

"""Finds out in which order a live model flattens its feature maps, and reshapes features into maps.

That is in the model's code, and not in its layers. So the model is run once with weights that make
every map the same at all positions: the order then shows in how the values repeat.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod

import numpy as np

from converter.graph.feature_maps import is_plain
from converter.layers.kinds import Found
from converter.layers.layer import CONVS
from converter.mapping.config.model import CHANNELS_FIRST
from converter.mapping.matching import Match
from converter.mapping.matching.destinations import Destination
from converter.mapping.matching.solver import Pair
from converter.mapping.porting.channel_order import segment_sizes
from converter.mapping.porting.unflattening import Unflattening, unflattenings
from converter.proof.inputs import arrangements, make_inputs
from converter.proof.live import LiveModel, Observation, RunError
from converter.reader import Model
from converter.tensor import Array


def other_orders(
    live: LiveModel, model: Model, found: Match, arrays: Mapping[str, Array]
) -> Iterator[tuple[str, str, str | bool]]:
    """The settings that the match lacks, as (selector, key, value). `arrays` are its weights."""
    pairs = [pair for pair in found.pairs if not pair.source.folded_into]
    places = {pair.source.use: pair.destination for pair in pairs}
    makers = unflattenings(found.network) if live.channels_last else {}

    def lacks(pair: Pair, key: str) -> bool:
        return key not in found.data["layers"][pair.source.selector]

    readers = [pair for pair in pairs if _reads_a_map(pair.source.use, live) and lacks(pair, "flatten")]
    writers = [pair for pair in pairs if pair.source.use in makers and lacks(pair, "unflatten")]
    if not readers and not writers:
        return
    even = {key: np.zeros_like(arrays[key]) for pair in pairs for key in _kernel(pair)}
    for pair in writers:
        even |= _evened(makers[pair.source.use], found.pairs, arrays)
    seen = _inputs_seen(live, model, {**arrays, **even})
    # Behind a norm, the features no longer repeat, so one layer answers for all that read the same ones.
    channels_first = {
        _map_of(source.use)
        for source, place, _ in readers
        if _is_channels_first(source.use, seen.get(place.path))
    }
    for source, _, _ in readers:
        if _map_of(source.use) in channels_first:
            yield source.selector, "flatten", CHANNELS_FIRST
    for source, _, _ in writers:
        conv = places.get(makers[source.use].conv)
        if conv and conv.path in seen and _varies_by_position(seen[conv.path], conv):
            yield source.selector, "unflatten", False


def _reads_a_map(use: Found, live: LiveModel) -> bool:
    if use.layer.kind in CONVS:
        return False
    return bool(use.input.flattened_channels_last) or (live.channels_last and not is_plain(use.input))


def _map_of(use: Found) -> object:
    return use.input.segments or use.input.flattened_channels_last


def _kernel(pair: Pair) -> list[str]:
    return [pair.destination.slots["weight"].key] if pair.source.layer.kind in CONVS else []


def _evened(
    unflattening: Unflattening, pairs: Sequence[Pair], arrays: Mapping[str, Array]
) -> dict[str, Array]:
    """The layers' parameters, with every position's features as the first position's."""
    features, even = unflattening.layers[0].layer.output_channels, {}
    for source, destination, _ in pairs:
        if source.use not in unflattening.layers:
            continue
        for slot in destination.slots.values():
            if features in slot.shape:
                # A kernel is [in, out], and a weight [out, in].
                axis = -1 if slot.key.endswith("kernel") else 0
                even[slot.key] = arrays[slot.key].take(np.arange(features) % unflattening.channels, axis)
    return even


def _inputs_seen(live: LiveModel, model: Model, arrays: Mapping[str, Array]) -> dict[str, Array]:
    seen: dict[str, Array] = {}

    def note(call: Observation) -> None:
        if call.input is not None:
            seen.setdefault(call.path, call.input.astype(np.float64))

    with live.borrowing(arrays):
        for inputs in arrangements(model, make_inputs(model), live.channels_last):
            seen.clear()
            with suppress(RunError):
                live.run(inputs, note)
                break
    return seen


def _is_channels_first(use: Found, rows: Array | None) -> bool:
    if rows is None or not rows.size:
        return False
    row, start, verdicts = rows.reshape(-1, rows.shape[-1])[0], 0, []
    with suppress(ValueError):
        for channels, positions in segment_sizes(use, len(row)):
            part, start = row[start : start + channels * positions], start + channels * positions
            first, last = part.reshape(channels, positions).T, part.reshape(positions, channels)
            verdicts.append(_repeats(first) and not _repeats(last))
    return any(verdicts)


def _varies_by_position(image: Array, conv: Destination) -> bool:
    """Judged in the middle, away from any padding."""
    channels_last = image[0] if conv.stated.get("channels_last", True) else np.moveaxis(image[0], 0, -1)
    middle = channels_last[tuple(slice(n // 4, n - n // 4) for n in channels_last.shape[:-1])]
    return not _repeats(middle.reshape(prod(middle.shape[:-1]), -1))


def _repeats(rows: Array) -> bool:
    return bool(np.abs(rows - rows[0]).max() <= 1e-3 * np.abs(rows).max())

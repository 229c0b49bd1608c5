"""Finds the layers whose kind and shape occur once on each side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TypeAlias

from converter.mapping.templates.places import Place, Signature
from converter.mapping.templates.sources import Source

# A signature, and the kind that a live model states.
Key: TypeAlias = tuple[Signature, str | None]


def certain_places(
    sources: Sequence[Source],
    places: Sequence[Place],
    keys_of: Callable[[Source, Container[Key]], frozenset[Key]],
    ties: Mapping[Source, Source],
    is_neutral: Callable[[Source], bool],
) -> dict[Source, Iterator[Place] | None]:
    """For each layer that fits any place, those that only it can fill, or None if there is a choice.

    Tied layers count as one, which may fill as many places as they are. A layer that changes nothing is no
    rival to a trained one.
    """
    by_key: dict[Key, list[Place]] = {}
    for place in places:
        for key in _keys(place):
            by_key.setdefault(key, []).append(place)
    keys = {source: found for source in sources if (found := keys_of(source, by_key))}
    rivals: dict[tuple[Key, bool], set[Source]] = {}
    for source, own in keys.items():
        for key in own:
            rivals.setdefault((key, is_neutral(source)), set()).add(ties[source])
    sizes = Counter(ties[source] for source in sources)

    def settled(source: Source) -> Iterator[Place] | None:
        group, kinds = ties[source], {False, is_neutral(source)}
        if sum(len(by_key[key]) for key in keys[source]) > sizes[group]:
            return None
        fitting = [place for key in sorted(keys[source], key=str) for place in by_key[key]]
        claims = (rivals.get((key, kind), set()) for p in fitting for key in _keys(p) for kind in kinds)
        return iter(fitting) if all(groups <= {group} for groups in claims) else None

    # Tied layers draw on one supply.
    supplies: dict[tuple[Source, frozenset[Key]], Iterator[Place] | None] = {}
    for source, own in keys.items():
        if (ties[source], own) not in supplies:
            supplies[ties[source], own] = settled(source)
    return {source: supplies[ties[source], own] for source, own in keys.items()}


def _keys(place: Place) -> list[Key]:
    return [(signature, place.module.kind if place.module else None) for signature in place.signatures]

"""The two sides of a match, and the account of what has been settled so far."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from converter.errors import ConfigError
from converter.layers import NamedBy, Network
from converter.layers.layer import RECURRENT
from converter.mapping.config import Config, LayerSetting
from converter.mapping.config.scope import MOST_SUGGESTIONS
from converter.mapping.layout import Layout
from converter.mapping.porting.adjusting import Adjuster
from converter.mapping.target import Slot, Target
from converter.mapping.templates.leftovers import may_stay
from converter.mapping.templates.naming import Naming
from converter.mapping.templates.pins import DIRECTIONS, read_pins
from converter.mapping.templates.places import Place, group_slots, is_by_position
from converter.mapping.templates.sources import Forms, Source
from converter.mapping.templates.trust import Trust, recovered_name
from converter.reader import Model
from converter.text import suggestion


class Sides:
    """What every stage reads.

    Attributes:
        sources: the layers that need a place, in execution order.
        naming: from a layer's or a tensor's name in the model to a place's path or a slot's name.
    """

    def __init__(
        self,
        model: Model,
        network: Network,
        target: Target,
        config: Config,
        layout: Layout,
        allowed: Sequence[str],
    ) -> None:
        self.model, self.target, self.config = model, target, config
        self.layout, self.allowed = layout, allowed
        self.pins = read_pins(network, config)
        self.network = self.pins.network
        self.trust = Trust(model, network.traces)
        self.adjuster = Adjuster(self.network, config, layout, self.pins.settings)
        self.forms = Forms(layout, is_by_position(target))
        self.sources = list(self._sources())
        self.slots = {slot.name: slot for slot in target.slots}
        self._parameters = {name for roles in layout.names.values() for name in roles.values()}
        if is_by_position(target):
            self._parameters.update(slot.name.rpartition(".")[2] for slot in target.slots)
        for source in self.sources:
            if source.layer.kind in RECURRENT:
                self._parameters.update(*(f.shapes for f in self.forms.of(source.layer, source.direction)))
        self.all_places = self.places(target.slots)
        self.naming = self._naming()

    def places(self, slots: Sequence[Slot]) -> list[Place]:
        return group_slots(slots, self._parameters, self.layout, self.target)

    def slot_named(self, name: str) -> Slot | None:
        """The slot for a name that a tensor kept."""
        found = self.naming(name)
        return None if found is None else self.slots.get(found)

    def pinned(self, name: str, setting: LayerSetting, problems: list[str]) -> str | None:
        """The path or the slot's name that a config means, however it spells the separators."""
        for table in self._spellings:
            found = table.get(name if table is self._spellings[0] else _words(name), set())
            if len(found) == 1:
                return next(iter(found))
            if found:
                choices = " or ".join(map(repr, sorted(found)))
                problems.append(f"{setting.where}: {name!r} could mean {choices} in the target")
                return None
        hint = suggestion(name, self._spellings[0]) if len(problems) < MOST_SUGGESTIONS else ""
        problems.append(f"{setting.where}: the target has no layer {name!r}{hint}")
        return None

    @cached_property
    def _spellings(self) -> list[dict[str, set[str]]]:
        """By exact name; then by the words of a path, of a slot's name, and of a path's last part."""
        paths = [(place.path, place.path) for place in self.all_places]
        slots = [(spelling, slot.name) for slot in self.target.slots for spelling in (slot.key, slot.name)]
        ends = [(end, path) for path, _ in paths if not (end := path.rpartition(".")[2]).isdecimal()]
        tables = [dict[str, set[str]]() for _ in range(4)]
        for table, names in zip(tables, (paths + slots, paths, slots, ends)):
            for spelling, name in names:
                table.setdefault(spelling if table is tables[0] else _words(spelling), set()).add(name)
        return tables

    def _sources(self) -> Iterator[Source]:
        pins, folded = self.pins, set(self.adjuster.folds.values())
        for use in self.network.uses:
            setting, label = pins.settings.get(use), pins.labels[use]
            if use in pins.dropped or use in folded or (use.repeats and not (setting and setting.name)):
                continue
            parts = pins.parts.get(use)
            if not parts:
                yield Source(use, label, setting)
            elif use.layer.kind in RECURRENT and use.layer.tensors["input"].tensor.shape[0] == 2:
                for at, part in enumerate(DIRECTIONS):
                    yield Source(use, f"{label}.{part}", parts.get(part), at)
            else:
                first = next(iter(parts.values()))
                raise ConfigError(
                    f"{first.where}: only a run shows which rows of {label} are {first.selector!r}; "
                    "use --like module:factory"
                )

    def _naming(self) -> Naming:
        named = {
            source.layer: name
            for source in self.sources
            if (name := recovered_name(source.layer)) is not None
            and not (source.setting and source.setting.name)
        }
        trusted = [
            name for layer, name in named.items() if layer.named_by not in (NamedBy.SCOPE, NamedBy.ATTENTION)
        ]
        kept = [name for name in self.model.weights if "." in name or name in self.network.loose]
        needed = [slot.name for slot in self.target.slots if not may_stay(slot, self.allowed)]
        return Naming(
            self.layout,
            {*named.values(), *kept},
            [*(place.path for place in self.all_places), *self.slots],
            trusted or list(named.values()) or [name for name in kept if name in self.network.loose],
            needed,
        )


def _words(name: str) -> str:
    return ".".join(re.findall(r"[^./_#]+", name))

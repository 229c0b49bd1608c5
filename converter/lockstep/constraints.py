"""What the user's config says: the whole port, or some of its pairings, and the weights to leave out."""

from __future__ import annotations

import re
from functools import cached_property
from itertools import combinations

from converter.errors import ConfigError
from converter.lockstep.filling import Pieces
from converter.mapping.config import Config
from converter.mapping.layout import Layout
from converter.mapping.match import Match
from converter.mapping.rules import RuleIndex
from converter.mapping.templates import complete_plan, pinned_sources
from converter.proof.live import LiveModel
from converter.reader import Model
from converter.tensor import steps
from converter.text import suggestion


class Constraints:
    def __init__(self, model: Model, config: Config, layout: Layout, live: LiveModel) -> None:
        self._model, self._config, self._layout, self._live = model, config, layout, live
        self._is_silent = not (config.layers or config.rules or config.tensors)

    @cached_property
    def stated(self) -> Match | None:
        """The config's own result, if it has exactly the model's keys."""
        plan = (
            None
            if self._is_silent
            else complete_plan(self._model, self._live.describe(), self._config, self._layout)
        )
        if plan is None:
            return None
        known = self._live.survey.parameters
        entries, kept = {}, {}
        for key, parameter in known.items():
            if key in plan.entries:
                entries[key] = steps.cast(plan.entries[key], parameter.slot.dtype)
            else:
                entries[key] = steps.cast(steps.from_array(self._live.value(key)), parameter.slot.dtype)
                kept[key] = "the config gives it no value"
        evidence = dict.fromkeys(plan.entries, "set by the config")
        return Match(self._layout.name, entries, evidence, kept, plan.unwritten(), plan.notes)

    @cached_property
    def _pinned(self) -> tuple[dict[str, frozenset[str]], frozenset[str]]:
        """By key, the stored tensors that it must come from; and the dropped ones."""
        if self._is_silent:
            return {}, frozenset()
        if stated := self.stated:
            by_key = {key: frozenset(entry.sources) for key, entry in stated.entries.items() if entry.sources}
            return by_key, frozenset(stated.left_out)
        by_path, dropped = pinned_sources(self._model, self._config)
        under: dict[tuple[str, ...], list[str]] = {}
        for key, parameter in self._live.survey.parameters.items():
            for words in dict.fromkeys(map(_words, (key, parameter.slot.name, *parameter.aliases))):
                for start, end in combinations(range(len(words) + 1), 2):
                    under.setdefault(("", *words[:end]) if not start else words[start:end], []).append(key)
        by_key = {}
        for path, sources in by_path.items():
            if not (keys := under.get(("", *_words(path))) or under.get(_words(path))):
                known = suggestion(path, self._live.survey.modules)
                raise ConfigError(f"{self._config.where}: {self._live.label} has no layer {path!r}{known}")
            by_key |= {key: by_key.get(key, frozenset()) | sources for key in keys}
        rules = RuleIndex([rule for rule in self._config.rules if rule.drop])
        return by_key, dropped | frozenset(filter(rules.first, self._model.weights))

    def dropped(self) -> frozenset[str]:
        return self._pinned[1]

    def holds(self, key: str) -> bool:
        return key in self._pinned[0]

    def allows(self, pieces: Pieces) -> bool:
        if self._is_silent:
            return True
        pinned, dropped = self._pinned
        for key, piece in pieces.items():
            sources = piece.entry.sources
            if sources and (
                dropped.issuperset(sources) or (key in pinned and pinned[key].isdisjoint(sources))
            ):
                return False
        return True


def _words(name: str) -> tuple[str, ...]:
    """Keras and linen spell a path's dots as underscores."""
    return tuple(filter(None, re.split(r"[./_]", name)))

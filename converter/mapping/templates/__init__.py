"""Pairs a model's weights with a template's, where that is certain without running anything."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from converter.mapping.config import Config
from converter.mapping.layout import Layout
from converter.mapping.match import Match
from converter.mapping.matching import match_target, plan_for_match
from converter.mapping.target import Target
from converter.reader import Model


def match_template(
    model: Model,
    target: Target,
    config: Config,
    layouts: Mapping[str, Layout],
    allow_missing: Sequence[str] = (),
) -> Match:
    found = match_target(model, target, config)
    plan = plan_for_match(model, target, found)
    return Match(found.data["layout"], plan.entries, {}, {}, plan.left_out, plan.notes)

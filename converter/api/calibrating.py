"""`calibrate=`, for a port of any kind."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from converter.frameworks import layout_if_named, layout_named
from converter.lockstep.parts import Candidates
from converter.mapping.match import Match
from converter.mapping.plan import Plan
from converter.proof.given import Trial
from converter.proof.live import LiveModel
from converter.proof.reference import Reference
from converter.reader import Model
from converter.refitting.calibration import calibrate_live, calibrate_stated
from converter.refitting.samples import Samples


def parts_of(live: LiveModel, may_be_a_part: bool, reference: Reference, trial: Trial) -> Iterable[LiveModel]:
    """What the file may compute, the likeliest first."""
    return Candidates(live, reference, trial) if may_be_a_part else [live.facing(reference.model)]


def calibrated_plan(model: Model, plan: Plan, given: Any) -> Plan:
    result, layout = copy.copy(plan), layout_if_named(plan.layout)
    arguments = plan.entries, plan.notes, plan.layers, layout, Samples(given, [model])
    result.entries, result.notes = calibrate_stated(model, *arguments)
    return result


def calibrated_match(model: Model, found: Match, samples: Samples) -> Match:
    """For a port that no run has proved."""
    entries, notes = calibrate_stated(
        model, found.entries, found.notes, found.layers, layout_named(found.layout), samples
    )
    return found._replace(entries=entries, notes=notes)


def calibrated_port(
    live: LiveModel,
    models: Sequence[Model],
    trials: Sequence[Trial],
    found: Match,
    samples: Samples,
    leaves_gaps: bool,
) -> Match:
    if not found.proved:
        return calibrated_match(models[0], found, samples)
    parts = partial(parts_of, live, leaves_gaps or len(models) > 1)
    return calibrate_live(live, found, live.layout, zip(models, trials), samples, parts)

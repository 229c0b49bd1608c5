"""Finds the class of a Hugging Face config that fits the files, and the port to it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from converter.api.filling import Options, for_file, port_to
from converter.errors import MatchError, WeightportError
from converter.frameworks import adapt
from converter.lockstep import NoPartFits
from converter.mapping.config import Config
from converter.mapping.match import Match
from converter.mapping.patterns import is_allowed
from converter.pretrained.building import Builder
from converter.pretrained.configs import Pretrained
from converter.pretrained.saving import config_text, stored_keys
from converter.proof.failures import RunError
from converter.proof.live import LiveModel
from converter.reader import Model

_ABSENT = "not written, since the ONNX model has no values for them"


def port_pretrained(
    target: Pretrained, models: Sequence[Model], config: Config, options: Options, to_folder: bool
) -> tuple[Match, str]:
    """The port, and the text of the config that goes with it."""
    builder = Builder(target, models)
    with builder.opened():
        live, found = first_fit(builder, target.classes, models, config, options)
        keys = live.file_keys(None)
        keys = stored_keys(live.model, target.library, keys) if to_folder else keys
        text = config_text(live.model, target.library, config.dtype.name if config.dtype else "float32")
    # No run has vouched for the values that these were built with.
    unfed = (
        found.unread
        if found.proved
        else {k for k in found.kept if not live.survey.parameters[k].slot.optional}
    )
    absent = {name: _ABSENT for name, key in keys.items() if key in unfed}
    found = for_file(found, live, config, {name: key for name, key in keys.items() if name not in absent})
    notes = [f"Filled {target.library}' {live.label}", *found.notes]
    return found._replace(kept={**found.kept, **absent}, notes=notes), text


def first_fit(
    builder: Builder, named: Sequence[str], models: Sequence[Model], config: Config, options: Options
) -> tuple[LiveModel, Match]:
    """A class whose shapes fit no file gets a search only if no class's do: its refusal then says why."""
    choices = builder.choices()
    refusals: list[WeightportError] = []
    for insists in (False, True):
        for cls, settings in choices:
            live = adapt(builder.build(cls, settings))
            _clear(live, options.patterns)
            has_base = type(getattr(live.model, "base_model", None)) in {other for other, _ in choices} - {
                cls
            }
            judge = partial(_needs_class, live.model.base_model_prefix if has_base else None)
            own = options._replace(leaves_gaps=True, worth_searching=None if insists else judge)
            try:
                return live, port_to(live, models, config, own)
            except (MatchError, RunError) as refusal:
                if insists or not isinstance(refusal, NoPartFits):
                    refusals.append(refusal.with_traceback(None))
            del live
        if refusals:
            break
        choices.sort(key=lambda choice: choice[0].__name__ not in named)
    tried = ", ".join(cls.__name__ for cls, _ in choices)
    raise MatchError(*refusals[0].problems, f"the config's classes that were tried: {tried}") from refusals[
        0
    ].__cause__


def _needs_class(base: str | None, parts: Sequence[str | None]) -> bool:
    """Whether every file fits a part, and not all fit its `base` model, which is a class of its own."""
    return None not in parts and any((part or "").partition(".")[0] != base for part in parts)


def _clear(live: LiveModel, allowed: Sequence[str]) -> None:
    """What the file lacks of a parameter that is written all the same must not be random."""
    slots = (each.slot for each in live.survey.parameters.values())
    live.assign(
        {s.key: np.zeros(s.shape, np.float32) for s in slots if not s.optional and is_allowed(s.key, allowed)}
    )

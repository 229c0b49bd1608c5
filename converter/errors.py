"""Everything weightport raises on purpose."""

from __future__ import annotations

import importlib
from types import ModuleType


class WeightportError(Exception):
    """The base of all our errors. `problems` holds one message for each thing that is wrong."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class ModelError(WeightportError):
    """An input file is missing, damaged or past a limit."""


class ConfigError(WeightportError):
    """A config or an option is wrong, or does not fit the model."""


class ConversionError(WeightportError):
    """A tensor or a layer cannot be converted faithfully."""


class MatchError(WeightportError):
    """The model's weights cannot be paired with the target's for certain."""


class OutputError(WeightportError):
    """The output cannot be written."""


class MissingExtraError(WeightportError):
    """An optional dependency is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra: pip install 'weightport[{extra}]' ({error})"
        ) from error

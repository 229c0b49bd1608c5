"""The whole way from a model to source text."""

from __future__ import annotations

from converter.errors import ConversionError
from converter.generation.lowering import lower
from converter.generation.passes import fitted
from converter.generation.program import Body, MixedBatchError, UnsupportedError
from converter.generation.source.classes import Source, written
from converter.generation.spelling import Spelling
from converter.graph import MALFORMED
from converter.layers import Network
from converter.reader import Model


def translated(model: Model, network: Network, spelling: Spelling) -> tuple[Body, Source]:
    """The program as it was lowered, and its source. Raises ConversionError."""
    try:
        try:
            spelled = fitted(program := lower(model, network), spelling)
        except MixedBatchError:  # An expansion may mix what its primitive kept apart.
            spelled = fitted(program := lower(model, network, frees_batch=False), spelling)
    except UnsupportedError as error:
        raise ConversionError(str(error)) from error
    except MALFORMED as error:
        raise ConversionError(f"its operations do not fit together: {error}") from error
    return program, written(spelled, spelling, [value.name for value in model.outputs])

"""`converter.load`."""

from __future__ import annotations

import os

from converter import hub, reader
from converter.api.calls import public
from converter.reader import Model, ModelSource


def load(source: ModelSource, external_data: str | os.PathLike[str] | None = None) -> Model:
    """Open an ONNX model without reading its weights.

    Args:
        source: a path, the file's bytes, or `hf://owner/repo[@revision]/path.onnx`.
        external_data: the folder that holds its data files. The default is the model's own folder.
    """
    model = _load(source, external_data)
    model.watch()  # For a function of ours that goes on to use it.
    return model


@public
def _load(source: ModelSource, external_data: str | os.PathLike[str] | None = None) -> Model:
    return hub.load(source, external_data) if hub.is_address(source) else reader.load(source, external_data)

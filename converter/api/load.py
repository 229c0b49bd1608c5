"""`converter.load`."""

from __future__ import annotations

import os

from converter import hub, reader
from converter.collector import collector_paused
from converter.reader import Model, ModelSource


def load(source: ModelSource, external_data: str | os.PathLike[str] | None = None) -> Model:
    """Open an ONNX model without reading its weights.

    Args:
        source: a path, the file's bytes, or `hf://owner/repo[@revision]/path.onnx`.
        external_data: the folder that holds its data files. The default is the model's own folder.
    """
    if hub.is_address(source):
        return hub.load(source, external_data)
    with collector_paused():
        return reader.load(source, external_data)

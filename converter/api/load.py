"""`converter.load`."""

from __future__ import annotations

import os

from converter import reader
from converter.collector import collector_paused
from converter.reader import Model, ModelSource


def load(source: ModelSource, external_data: str | os.PathLike[str] | None = None) -> Model:
    """Open an ONNX model without reading its weights.

    Args:
        source: a path, or the file's bytes.
        external_data: the folder that holds its data files. The default is the model's own folder.
    """
    with collector_paused():
        return reader.load(source, external_data)

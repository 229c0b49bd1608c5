"""Picks the reader for a path, and names the cause when a file is not what its suffix says."""

from __future__ import annotations

import importlib
import os
import re

from converter.checkpoints.checkpoint import Checkpoint
from converter.errors import ModelError
from converter.reader.diagnosis import other_format, placeholder_cause
from converter.tensor import MappedFile
from converter.text import listed
from converter.writers.shard_index import INDEX_SUFFIX

_FORMATS = {
    ".safetensors": "safetensors",
    ".npz": "npz",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".keras": "keras",
    ".pt": "pytorch",
    ".pth": "pytorch",
}
_SIGNATURES = {
    "safetensors": rb"....\x00{4}\{",
    "npz": rb"PK",
    "hdf5": rb"\x89HDF",
    "keras": rb"PK",
    "pytorch": rb"PK|\x80",
}
_SINGLE_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors")
_HEAD_BYTES = 1024


def is_checkpoint_path(path: object) -> bool:
    """Whether this is the name of a weights file or of a shard index, or a folder that holds a model."""
    if not isinstance(path, str | os.PathLike):
        return False
    name: str = os.fspath(path)
    return name.lower().endswith((*_FORMATS, INDEX_SUFFIX)) or bool(_indexes_in(name))


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Open a weights file without reading its data. Shards open by their index, output name or folder."""
    label = checkpoint_file(os.fspath(path))
    if not label.lower().endswith(INDEX_SUFFIX):
        return _open_file(label)
    from converter.checkpoints import index

    return index.read(label, _mapped(label), _open_file)


def checkpoint_file(path: str) -> str:
    """The weights file or the index that a path stands for."""
    if indexes := _indexes_in(path):
        if len(indexes) > 1:
            raise ModelError(f"{path}: the folder holds several indexes; name one: {listed(indexes)}")
        return os.path.join(path, indexes[0])
    return path + INDEX_SUFFIX if not os.path.exists(path) and os.path.exists(path + INDEX_SUFFIX) else path


def _indexes_in(folder: str) -> list[str]:
    """Or else the one file that a Hugging Face model has without shards."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    indexes = sorted(name for name in names if name.endswith(tuple(s + INDEX_SUFFIX for s in _FORMATS)))
    return indexes or [name for name in _SINGLE_FILES if name in names][:1]


def _mapped(path: str) -> MappedFile:
    file = MappedFile.open(path)
    if cause := placeholder_cause(bytes(file.memory[:_HEAD_BYTES])):
        raise ModelError(f"{path}: the file is {cause}")
    return file


def _open_file(path: str) -> Checkpoint:
    file = _mapped(path)
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _FORMATS:
        raise ModelError(f"{path}: a weights file must end in {', '.join(_FORMATS)} or {INDEX_SUFFIX}")
    format = _FORMATS[suffix]
    try:
        checkpoint: Checkpoint = importlib.import_module(f"converter.checkpoints.{format}").read(path, file)
    except ModelError as error:
        head = bytes(file.memory[:_HEAD_BYTES])
        if not re.match(_SIGNATURES[format], head, re.DOTALL) and (found := other_format(head)):
            raise ModelError(f"{path}: this is {found}, not a {suffix} file") from error
        raise
    return checkpoint

"""An opened weights file, and the checks that every format shares."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

from converter.errors import ModelError, WeightportError
from converter.tensor import Shape, Tensor
from converter.tensor.base import MAX_RANK
from converter.text import counted, elide


class Checkpoint:
    """Named tensors whose data stays in the file until it is asked for.

    Attributes:
        label: what messages call it: the path of the file, or of its index.
        format: safetensors, npz, hdf5 or keras. For an index, the format of its shards.
        tensors: by name, as the file spells it.
        files: every file that it is read from.
        group_attributes: for HDF5, the text attributes of each group that has any. The root is "".
    """

    def __init__(self, label: str, format: str) -> None:
        self.label = label
        self.format = format
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}
        self.files = [label]
        self.group_attributes: dict[str, dict[str, str]] = {}

    def record(self, key: str) -> dict[str, str]:
        """A table that `convert` left in the metadata, such as `original_names`. Empty if there is none."""
        with damage_named(self.label, f"the metadata entry weightport.{key}"):
            table = json.loads(self.metadata.get(f"weightport.{key}", "{}"))
            if not is_text_table(table):
                raise ValueError("it does not map names to text")
            return dict(table)

    def __repr__(self) -> str:
        return f"Checkpoint({self.label!r}, {self.format}, {counted(len(self.tensors), 'tensor')})"


@contextmanager
def damage_named(label: str, part: str) -> Iterator[None]:
    """json, zipfile, zlib and h5py each fail on bad bytes in many ways; all become a ModelError."""
    try:
        yield
    except (WeightportError, MemoryError):
        raise
    except Exception as error:
        cause = f"{error} is missing" if type(error) is KeyError else str(error) or type(error).__name__
        raise ModelError(f"{label}: {part} is damaged or truncated: {elide(cause, 200)}") from error


def is_text_table(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def checked_shape(dims: object, name: str) -> Shape:
    if isinstance(dims, list | tuple) and len(dims) <= MAX_RANK:
        shape = tuple(dims)
        if all(type(length) is int and 0 <= length < 1 << 63 for length in shape):
            return shape
    raise ValueError(f"tensor {name!r} has the impossible shape {dims!r}")

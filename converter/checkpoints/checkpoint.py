"""An opened weights file, and the checks that every format shares."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from converter.errors import ModelError, WeightportError
from converter.tensor import DTYPES, Shape, Tensor
from converter.tensor.base import MAX_RANK
from converter.text import counted, elide


class Checkpoint:
    """Named tensors whose data stays in the file until it is asked for.

    Attributes:
        label: what messages call it: the path of the file, or of its index.
        format: safetensors, npz, hdf5, keras or pytorch. For an index, the format of its shards.
        tensors: by name, as the file spells it.
        files: every file that it is read from.
        group_attributes: for HDF5, the text attributes of each group that has any. The root is "".
        group_lists: likewise, the attributes that are lists of text.
    """

    def __init__(self, label: str, format: str) -> None:
        self.label = label
        self.format = format
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}
        self.files = [label]
        self.group_attributes: dict[str, dict[str, str]] = {}
        self.group_lists: dict[str, dict[str, list[str]]] = {}

    def original_names(self) -> dict[str, str]:
        """Each tensor's name, mapped to what it was before `convert` escaped it for the format."""
        with self._record("original_names", "{}") as table:
            names = {name: str(table.get(name, name)) for name in self.tensors}
            if len(set(names.values())) < len(names):
                raise ValueError("it gives two tensors one name")
            return names

    def original_dtypes(self) -> dict[str, str]:
        """Each tensor's name, mapped to its type before `convert` widened it for the format."""
        dtypes = {}
        with self._record("original_dtypes", "{}") as table:
            for name, tensor in self.tensors.items():
                stored = tensor.dtype.name
                # Another tool may have changed the tensor and kept the metadata.
                still_widened = name in table and DTYPES[table[name]].widened == stored
                dtypes[name] = table[name] if still_widened else stored
        return dtypes

    def recorded_convs(self) -> list[dict[str, Any]]:
        """The attributes of the source model's convolutions, if `convert` wrote this file."""
        with self._record("convs", "[]") as convs:
            return [dict(conv) for conv in convs]

    @contextmanager
    def _record(self, key: str, default: str) -> Iterator[Any]:
        import json

        with damage_named(self.label, f"the metadata entry weightport.{key}"):
            yield json.loads(self.metadata.get(f"weightport.{key}", default))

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

"""HDF5. h5py finds the datasets; those that lie in the file as plain bytes are then read without it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import Any

import h5py
import numpy as np

from converter.checkpoints.archive import Window
from converter.checkpoints.checkpoint import Checkpoint, checked_shape, damage_named
from converter.errors import ModelError
from converter.tensor import (
    BLOCK_BYTES,
    DTYPES,
    Array,
    DType,
    MappedFile,
    Piece,
    Shape,
    Stored,
    Streamed,
    Tensor,
)

# A slab that cuts through chunks would have them inflated again and again, so it may grow this far.
_LARGEST_SLAB_BYTES = 64 << 20


def read(path: str, file: MappedFile) -> Checkpoint:
    return read_into(Checkpoint(path, "hdf5"), file, 0, len(file.memory))


def read_into(checkpoint: Checkpoint, file: MappedFile, start: int, size: int) -> Checkpoint:
    """Fill a checkpoint from the HDF5 data in a part of `file`."""
    label = checkpoint.label

    def reopen() -> Any:
        # By its path, HDF5 would refuse a file that the caller has open with other settings.
        return h5py.File(Window(file, start, size), "r")

    with damage_named(label, "the HDF5 file"), reopen() as root:
        for name, item in _walk(label, root, "", set()):
            if isinstance(item, h5py.Dataset):
                checkpoint.tensors[name] = _tensor(label, name, item, reopen, file, start)
                continue
            if attributes := _text_attributes(item):
                checkpoint.group_attributes[name] = attributes
            if lists := _list_attributes(item):
                checkpoint.group_lists[name] = lists
    checkpoint.metadata = dict(checkpoint.group_attributes.get("", {}))
    return checkpoint


def _walk(label: str, group: Any, path: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Each group once, with its datasets. A soft link only repeats what has a name already."""
    seen.add(group.id)
    yield path, group
    for key in group:
        name = f"{path}/{key}" if path else key
        kind = group.id.links.get_info(key.encode()).type
        if kind == h5py.h5l.TYPE_SOFT:
            continue
        if kind != h5py.h5l.TYPE_HARD:
            raise ModelError(f"{label}: {name!r} is a link to another file, and such links are not followed")
        item = group[key]
        if isinstance(item, h5py.Dataset):
            yield name, item
        elif isinstance(item, h5py.Group) and item.id not in seen:
            yield from _walk(label, item, name, seen)


def _text_attributes(item: Any) -> dict[str, str]:
    return {key: _text(value) for key, value in item.attrs.items() if isinstance(value, str | bytes)}


def _list_attributes(item: Any) -> dict[str, list[str]]:
    return {
        key: list(map(_text, value))
        for key, value in item.attrs.items()
        if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "OS"
    }


def _text(value: str | bytes) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _tensor(
    label: str, name: str, dataset: Any, reopen: Callable[[], Any], file: MappedFile, start: int
) -> Tensor:
    if dataset.is_virtual or dataset.external:
        raise ModelError(f"{label}: tensor {name!r} keeps its data in another file, which is not followed")
    if (dtype := _element_type(dataset)) is None:
        raise ModelError(f"{label}: tensor {name!r} holds the unsupported type {dataset.dtype}")
    shape = checked_shape(dataset.shape, name)
    if not dtype.is_string and (offset := dataset.id.get_offset()) is not None:
        stored = Stored(shape, dtype, file, start + offset, name)
        if stored.nbytes == dataset.id.get_storage_size() and _is_plain(dataset, dtype):
            if stored.offset + stored.nbytes > len(file.memory):
                raise ValueError(f"tensor {name!r} ends past the end of the file")
            return stored

    def pieces() -> Iterator[Piece]:
        with damage_named(label, f"tensor {name!r}"), reopen() as root:
            source = root[name]
            for slab in _slabs(shape, source.chunks, source.dtype.itemsize):
                yield _piece(np.asarray(source[slab]), dtype)

    return Streamed(shape, dtype, pieces, name)


def _element_type(dataset: Any) -> DType | None:
    if h5py.check_string_dtype(dataset.dtype):
        return DTYPES["string"]
    if dataset.dtype.str == "|V2" and _text_attributes(dataset).get("dtype") == "bfloat16":
        return DTYPES["bfloat16"]
    return DTYPES.get(dataset.dtype.name)


def _is_plain(dataset: Any, dtype: DType) -> bool:
    if dataset.dtype.kind == "V":
        return True
    return bool(dataset.id.get_type() == h5py.h5t.py_create(np.dtype(dtype.storage), logical=True))


def _slabs(shape: Shape, chunks: Shape | None, itemsize: int) -> Iterator[tuple[int | slice, ...]]:
    """Selections of bounded size that cover a dataset in C order."""
    if not shape:
        yield ()
    if not shape or 0 in shape:
        return
    sizes = [prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
    axis = next((axis for axis, size in enumerate(sizes) if size <= _LARGEST_SLAB_BYTES), len(shape) - 1)
    unit = max(1, min(chunks[axis] if chunks else 1, _LARGEST_SLAB_BYTES // sizes[axis]))
    step = unit * max(1, BLOCK_BYTES // (unit * sizes[axis]))
    for outer in product(*map(range, shape[:axis])):
        for at in range(0, shape[axis], step):
            yield (*outer, slice(at, at + step))


def _piece(data: Array, dtype: DType) -> Piece:
    if dtype.is_string:
        data = np.array([_text(item) for item in data.flat], dtype=object)
    else:
        data = data.view(dtype.storage) if data.dtype.kind == "V" else data.astype(dtype.storage, copy=False)
    return lambda: data

"""HDF5. h5py lays the file out, and the data is then written straight to its offsets."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import cache
from itertools import accumulate
from typing import Any

import h5py
import numpy as np

from converter.errors import ConversionError
from converter.tensor import DType, Tensor
from converter.writers.files import open_output, percent_escaped
from converter.writers.protocol import Contents, Writer

_DEEPEST_GROUP = 64


class Hdf5Writer(Writer):
    suffixes = (".h5", ".hdf5")

    def holds(self, dtype: DType) -> bool:
        return not dtype.widened

    def escape(self, names: Collection[str]) -> Mapping[str, str]:
        escaped = {
            name: percent_escaped(name, r"[\0/]|\A\.\Z") for name in names if not _is_path(name, names)
        }
        # An escaped name is a dataset at the root, and must not land on a group.
        groups = {name.partition("/")[0] for name in names if "/" in name and name not in escaped}
        # Nor may it once the pipeline has added `~2` to make it distinct.
        groups |= {group.rpartition("~")[0] for group in groups if "~" in group}
        for name, safe in escaped.items():
            while safe in groups:
                escaped[name] = safe = f"{safe}%"
        return escaped

    def write(self, path: str, contents: Contents) -> None:
        try:
            with h5py.File(path, "w", track_order=True, locking=False) as layout:
                offsets = _lay_out(layout, contents.tensors)
                layout.attrs.update(contents.metadata)
                for group, attributes in contents.group_attributes.items():
                    (layout.require_group(group) if group else layout).attrs.update(attributes)
                size = layout.id.get_filesize()
        except RuntimeError as error:
            # When a flush fails, as on a full disk, h5py gives the cause only in HDF5's long message.
            if number := re.search(r"errno = (\d+)", str(error)):
                raise OSError(int(number[1]), str(error)) from error
            raise
        with open_output(path, size, "r+") as file:
            position = 0
            for name, block in contents.stream(offsets):
                if offsets[name] != position:
                    file.seek(offsets[name])
                position = offsets[name] = offsets[name] + file.write(block)


def _is_path(name: str, names: Collection[str]) -> bool:
    """Whether HDF5 keeps the name as it is, with a group for each `/`."""
    if "/" not in name:
        return name != "." and "\0" not in name
    parts = name.split("/")
    if "\0" in name or len(parts) > _DEEPEST_GROUP or "" in parts or "." in parts:
        return False
    return not any(group in names for group in accumulate(parts[:-1], lambda a, b: f"{a}/{b}"))


def _lay_out(file: Any, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Create every dataset without data, and say where the data goes."""
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    creation.set_obj_track_times(False)
    link = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5py.h5t.CSET_UTF8)
    type_of = cache(lambda name: h5py.h5t.py_create(np.dtype(name), logical=True))
    space_of = cache(h5py.h5s.create_simple)
    root, offsets = file.id, {}
    for name, tensor in tensors.items():
        if tensor.dtype.is_string:
            strings = tensor.numpy()
            if any("\0" in string for string in strings.flat):
                raise ConversionError(f"tensor {name!r}: HDF5 cannot hold a string that contains NUL")
            file.create_dataset(name, data=strings, dtype=h5py.string_dtype())
            continue
        dataset = h5py.h5d.create(
            root, name.encode(), type_of(tensor.dtype.name), space_of(tensor.shape), creation, link
        )
        if tensor.size:
            offsets[name] = dataset.get_offset()
    return offsets

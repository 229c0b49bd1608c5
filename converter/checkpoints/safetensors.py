"""safetensors: a JSON table of offsets, then the data."""

from __future__ import annotations

import json

from converter.checkpoints.checkpoint import Checkpoint, checked_shape, damage_named, is_text_table
from converter.errors import ModelError
from converter.tensor import DTYPES, MappedFile, Stored
from converter.writers.safetensors import MAX_HEADER_BYTES, METADATA_KEY, TYPE_CODES

_DTYPE_OF_CODE = {code: DTYPES[name] for name, code in TYPE_CODES.items()}


def read(path: str, file: MappedFile) -> Checkpoint:
    header_bytes = int.from_bytes(file.memory[:8], "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise ModelError(f"{path}: this is not a safetensors file")
    data_start = 8 + header_bytes
    _require(path, file, data_start)
    checkpoint = Checkpoint(path, "safetensors")
    spans = []
    with damage_named(path, "the safetensors header"):
        table = json.loads(bytes(file.view(8, data_start)).decode())
        checkpoint.metadata = table.pop(METADATA_KEY, None) or {}
        if not is_text_table(checkpoint.metadata):
            raise ValueError("the metadata is not all text")
        for name, entry in table.items():
            if (dtype := _DTYPE_OF_CODE.get(entry["dtype"])) is None:
                raise ModelError(f"{path}: tensor {name!r} has the unsupported type {entry['dtype']!r}")
            start, stop = map(int, entry["data_offsets"])
            tensor = Stored(checked_shape(entry["shape"], name), dtype, file, data_start + start, name)
            if stop - start != tensor.nbytes:
                raise ValueError(f"tensor {name!r} has {stop - start:,} bytes, and needs {tensor.nbytes:,}")
            checkpoint.tensors[name] = tensor
            spans.append((start, stop, name))
        end = 0
        for start, stop, name in sorted(spans):
            if start != end:
                raise ValueError(f"tensor {name!r} does not start where the one before it ends")
            end = stop
    _require(path, file, data_start + end)
    if surplus := len(file.memory) - data_start - end:
        raise ModelError(f"{path}: the file is damaged: {surplus:,} bytes follow the last tensor")
    return checkpoint


def _require(path: str, file: MappedFile, needed: int) -> None:
    if (size := len(file.memory)) < needed:
        raise ModelError(
            f"{path}: the file is truncated: it has {size:,} bytes, and needs at least {needed:,}"
        )

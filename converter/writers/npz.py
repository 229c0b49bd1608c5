"""NumPy's .npz: a zip of .npy members, with the metadata as JSON in the zip's comments."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import filterfalse, groupby
from operator import itemgetter

from converter.errors import ConversionError, OutputError
from converter.tensor import DType, Shape, Tensor
from converter.writers.files import open_output, percent_escaped
from converter.writers.protocol import Contents, Writer
from converter.writers.zip_stream import MAX_FIELD_BYTES, ZipStream

# What would cut a name, reach a terminal, or lead out of the folder when unzipped on any system.
_UNSAFE = r"[\x00-\x1f\x7f-\x9f\\]|\A/|(?<=\A[A-Za-z]):|(?:\A|(?<=/))\.\.(?=[. ]*(?:/|\Z))"
_MAYBE_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\\]|\.\.|\A(?:/|.:)")
_LONGEST_NAME = MAX_FIELD_BYTES // 4 - 32
_DISPENSABLE_KEY = "weightport.convs"
MAX_PADDED_STRING_BYTES = 1 << 29
_KIND_CODES = {"float": "f", "int": "i", "uint": "u", "complex": "c", "bool": "b"}


class NpzWriter(Writer):
    suffixes = (".npz",)

    def holds(self, dtype: DType) -> bool:
        return not dtype.widened

    def escape(self, names: Collection[str]) -> Mapping[str, str]:
        escaped = {name: percent_escaped(name, _UNSAFE) for name in filter(_MAYBE_UNSAFE.search, names)}
        for name in names:
            safe = escaped.get(name, name)
            # numpy would answer a request for `d.npy` with the member that holds `d`. Any name with
            # `%` or `~` may be what another one is escaped to.
            if safe.endswith(".npy") and (safe[:-4] in names or "%" in safe or "~" in safe):
                escaped[name] = safe = safe[:-4] + "%2Enpy"
            if len(safe) > _LONGEST_NAME:
                escaped[name] = safe[:_LONGEST_NAME] + "~"
        return {name: safe for name, safe in escaped.items() if safe != name}

    def write(self, path: str, contents: Contents) -> None:
        tensors = contents.tensors
        comments = _comments(contents.metadata, most=len(tensors) + 1)
        sizes = {name: t.size * t.dtype.itemsize for name, t in tensors.items() if t.dtype.kind != "string"}
        with open_output(path, sum(sizes.values())) as file:
            archive = ZipStream(file, member_comments=comments[1:])
            shape, dtype, block_of = None, None, itemgetter(1)
            for name, blocks in groupby(contents.stream(sizes), itemgetter(0)):
                tensor = tensors[name]
                if tensor.shape is not shape or tensor.dtype is not dtype:
                    shape, dtype = tensor.shape, tensor.dtype
                    code = f"{'|' if dtype.itemsize == 1 else '<'}{_KIND_CODES[dtype.kind]}{dtype.itemsize}"
                    header = _npy_header(code, shape)
                archive.add(f"{name}.npy", header, sizes[name], map(block_of, blocks))
            for name in filterfalse(sizes.__contains__, tensors):
                _add_strings(archive, name, tensors[name])
            archive.finish(comments[0])


def _comments(metadata: Mapping[str, str], most: int) -> list[bytes]:
    """A member that is no array would make MLX refuse the file, so the comments carry the metadata."""
    for left_out in (None, _DISPENSABLE_KEY):
        kept = {key: value for key, value in metadata.items() if key != left_out}
        text = json.dumps(kept, separators=(",", ":")).encode()
        if len(text) <= most * MAX_FIELD_BYTES:
            return [text[at : at + MAX_FIELD_BYTES] for at in range(0, len(text), MAX_FIELD_BYTES)]
    raise OutputError("the metadata does not fit in the comments of an npz file; use another format")


def _add_strings(archive: ZipStream, name: str, tensor: Tensor) -> None:
    strings = tensor.numpy()
    if 4 * tensor.size * max(map(len, strings.flat), default=0) > MAX_PADDED_STRING_BYTES:
        padded = f"npz pads strings to the longest, past the limit of {MAX_PADDED_STRING_BYTES:,} bytes"
        raise ConversionError(f"tensor {name!r}: {padded}; write HDF5")
    fixed = strings.astype(str)
    if fixed.tolist() != strings.tolist():
        raise ConversionError(f"tensor {name!r}: npz cannot hold a string that ends in NUL")
    archive.add(f"{name}.npy", _npy_header(fixed.dtype.str, tensor.shape), fixed.nbytes, [fixed.tobytes()])


@lru_cache(maxsize=1024)
def _npy_header(type_code: str, shape: Shape) -> bytes:
    text = f"{{'descr': '{type_code}', 'fortran_order': False, 'shape': {shape}, }}".encode()
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text

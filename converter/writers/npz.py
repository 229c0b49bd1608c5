"""NumPy's .npz: a zip of .npy members, with the metadata as JSON in the zip's comments."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import groupby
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
_KIND_CODES = {"float": "f", "int": "i", "uint": "u", "complex": "c", "bool": "b"}


class NpzWriter(Writer):
    suffixes = (".npz",)

    def holds(self, dtype: DType) -> bool:
        return not dtype.widened

    def escape(self, names: Collection[str]) -> Mapping[str, str]:
        escaped = {name: percent_escaped(name, _UNSAFE) for name in filter(_MAYBE_UNSAFE.search, names)}
        final = {escaped.get(name, name) for name in names}
        for name in names:
            safe = escaped.get(name, name)
            # numpy would answer a request for `d.npy` with the member that holds `d`.
            if safe.endswith(".npy") and safe[:-4] in final:
                escaped[name] = safe = safe[:-4] + "%2Enpy"
            if len(safe) > _LONGEST_NAME:
                escaped[name] = safe[:_LONGEST_NAME] + "~"
        return {name: safe for name, safe in escaped.items() if safe != name}

    def write(self, path: str, contents: Contents) -> None:
        tensors = contents.tensors
        # A member that is no array would make MLX refuse the file, so the comments carry the metadata.
        text = json.dumps(dict(contents.metadata), separators=(",", ":")).encode()
        comments = [text[at : at + MAX_FIELD_BYTES] for at in range(0, len(text), MAX_FIELD_BYTES)]
        if len(comments) > len(tensors) + 1:
            raise OutputError("the metadata does not fit in the comments of an npz file; use another format")
        with open_output(path, sum(tensor.nbytes for tensor in tensors.values())) as file:
            archive = ZipStream(file, member_comments=comments[1:])
            numeric = [name for name, tensor in tensors.items() if not tensor.dtype.is_string]
            for name, blocks in groupby(contents.stream(numeric), itemgetter(0)):
                tensor = tensors[name]
                dtype = tensor.dtype
                code = f"{'|' if dtype.itemsize == 1 else '<'}{_KIND_CODES[dtype.kind]}{dtype.itemsize}"
                archive.add(
                    f"{name}.npy", _npy_header(code, tensor.shape), tensor.nbytes, map(itemgetter(1), blocks)
                )
            for name, tensor in tensors.items():
                if tensor.dtype.is_string:
                    _add_strings(archive, name, tensor)
            archive.finish(comments[0])


def _add_strings(archive: ZipStream, name: str, tensor: Tensor) -> None:
    strings = tensor.numpy()
    fixed = strings.astype(str)
    if fixed.tolist() != strings.tolist():
        raise ConversionError(f"tensor {name!r}: npz cannot hold a string that ends in NUL")
    archive.add(f"{name}.npy", _npy_header(fixed.dtype.str, tensor.shape), fixed.nbytes, [fixed.tobytes()])


@lru_cache(maxsize=1024)
def _npy_header(type_code: str, shape: Shape) -> bytes:
    text = f"{{'descr': '{type_code}', 'fortran_order': False, 'shape': {shape}, }}".encode()
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text

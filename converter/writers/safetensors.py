"""safetensors, streamed. The library needs every tensor in memory at once, so it is not used here."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from json.encoder import encode_basestring

from converter.errors import OutputError
from converter.tensor import DType, Shape
from converter.writers.files import open_output
from converter.writers.protocol import Contents, Writer

# The 4- and 6-bit floats are left out: the format names them, but its loaders cannot read them back as is.
TYPE_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
METADATA_KEY = "__metadata__"
MAX_HEADER_BYTES = 100_000_000


class SafetensorsWriter(Writer):
    suffixes = (".safetensors",)

    def holds(self, dtype: DType) -> bool:
        return dtype.name in TYPE_CODES

    def escape(self, names: Collection[str]) -> Mapping[str, str]:
        return {METADATA_KEY: "%5F_metadata__"} if METADATA_KEY in names else {}

    def write(self, path: str, contents: Contents) -> None:
        # Widest type first, after a padded header, leaves every tensor aligned.
        tensors = contents.tensors
        if len({tensor.dtype.itemsize for tensor in tensors.values()}) > 1:
            tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
        metadata = json.dumps(dict(contents.metadata), separators=(",", ":"), ensure_ascii=False)
        entries = [f'{{"{METADATA_KEY}":{metadata}']
        end, start, form, shape, dtype = 0, "0", "", None, None
        for name, tensor in tensors.items():
            if tensor.shape is not shape or tensor.dtype is not dtype:
                shape, dtype = tensor.shape, tensor.dtype
                form, nbytes = _form(dtype.name, shape), tensor.nbytes
            end += nbytes
            entries.append(f"{encode_basestring(name)}{form}{start},{(start := str(end))}]}}")
        entries[-1] += "}"
        header = ",".join(entries).encode()
        size = len(header) + -len(header) % 8
        if size > MAX_HEADER_BYTES:
            raise OutputError(
                f"the header would pass safetensors' limit of {MAX_HEADER_BYTES:,} bytes; use shards"
            )
        with open_output(path, 8 + size + end) as file:
            file.writelines([size.to_bytes(8, "little"), header, b" " * (size - len(header))])
            for _, block in contents.stream(tensors):
                file.write(block)


@lru_cache(maxsize=1024)
def _form(dtype: str, shape: Shape) -> str:
    return f':{{"dtype":"{TYPE_CODES[dtype]}","shape":[{",".join(map(str, shape))}],"data_offsets":['

"""The element types. Names are numpy's, or ml_dtypes' where numpy has none."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


class DType:
    """An element type. It prints as its name, and equals it: `tensor.dtype == "float32"`."""

    __slots__ = ("name", "bits", "kind", "itemsize", "widened")

    def __init__(self, name: str, bits: int, kind: str, widened: str | None = None) -> None:
        self.name = name
        self.bits = bits
        self.kind = kind
        # In memory, types narrower than a byte take a whole one.
        self.itemsize = (bits + 7) // 8
        # For a type that numpy lacks: the numpy type that holds all its values.
        self.widened = widened

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_signed(self) -> bool:
        return self.kind in ("int", "float", "complex") and self.name != "float8_e8m0fnu"

    @property
    def is_bool(self) -> bool:
        return self.kind == "bool"

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_string(self) -> bool:
        return self.kind == "string"

    @property
    def storage(self) -> str:
        """The numpy type that carries the bits; it spares the slow import of ml_dtypes."""
        if self.widened:
            return f"uint{8 * self.itemsize}"
        return "object" if self.is_string else self.name

    def numpy(self) -> np.dtype[Any]:
        import numpy as np

        if not self.widened:
            return np.dtype(self.storage)
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return dtype

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.name if isinstance(other, str | DType) else False

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


_SMALL_FLOATS = {
    "bfloat16": 16,
    "float8_e4m3fn": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2": 8,
    "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float4_e2m1fn": 4,
}

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(DType(f"float{bits}", bits, "float") for bits in (16, 32, 64)),
        *(DType(name, bits, "float", "float32") for name, bits in _SMALL_FLOATS.items()),
        *(DType(f"{kind}{bits}", bits, kind) for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
        *(DType(f"{kind}{bits}", bits, kind, f"{kind}8") for kind in ("int", "uint") for bits in (2, 4)),
        *(DType(f"complex{bits}", bits, "complex") for bits in (64, 128)),
        DType("bool", 8, "bool"),
        DType("string", 0, "string"),
    )
}

# The types of settings and of most weights, as the struct module calls them.
STRUCT_CODES = {"int32": "i", "int64": "q", "float16": "e", "float32": "f", "float64": "d"}

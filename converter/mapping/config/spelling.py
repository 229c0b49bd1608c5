"""Option values as people type them, in a flag, in a config or in Python. Each raises ValueError."""

from __future__ import annotations

import re
from collections.abc import Iterable

from converter.tensor import DTYPES, DType
from converter.text import suggestion

LAYOUTS = ("pytorch", "keras", "flax", "flax-linen", "mlx")

_LAYOUT_ALIASES = {
    "torch": "pytorch",
    "pt": "pytorch",
    "nnx": "flax",
    "flax-nnx": "flax",
    "linen": "flax-linen",
}
_DTYPE_ALIASES = {
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
    "double": "float64",
}
_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?))?b?")


def choice(value: str, known: Iterable[str], what: str) -> str:
    known = list(known)
    if (plain := value.strip().lower()) not in known:
        raise ValueError(f"{value!r} is not {what} ({', '.join(known)}){suggestion(plain, known)}")
    return plain


def layout(value: str) -> str:
    plain = re.sub(r"[ _.]", "-", value.strip().lower())
    return _LAYOUT_ALIASES.get(plain) or (plain if plain in LAYOUTS else choice(value, LAYOUTS, "a layout"))


def dtype(value: object) -> DType:
    plain = str(getattr(value, "__name__", value)).strip().lower().rpartition(".")[2]
    found = DTYPES.get(_DTYPE_ALIASES.get(plain, plain))
    if found is None or found.is_string:
        raise ValueError(f"{str(value)!r} is not a numeric type{suggestion(plain, DTYPES)}")
    return found


def float_dtype(value: object) -> DType:
    found = dtype(value)
    choice(found.name, ("float16", "bfloat16", "float32", "float64"), "a type for weights")
    return found


def size(value: str | int) -> int:
    match = _SIZE.fullmatch(str(value).strip().lower().replace("_", ""))
    nbytes = 0.0
    if match:
        number, prefix, is_binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        nbytes = float(number) * (1024 if is_binary else 1000) ** power
    if nbytes < 1:
        raise ValueError(f"{value!r} is not a size such as 2GB, 500MB, 1.5GiB or a number of bytes")
    return round(nbytes)


def boolean(value: str | bool) -> bool:
    if (plain := str(value).strip().lower()) not in _BOOLEANS:
        raise ValueError(f"{value!r} is neither true nor false")
    return _BOOLEANS[plain]


def integer(value: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", value.strip()):
        raise ValueError(f"{value!r} is not a whole number")
    return int(value)


def epsilon(value: str | float) -> float:
    try:
        number = float(value)
    except ValueError:
        number = -1
    if not 0 <= number < 1:
        raise ValueError(f"{value!r} is not an epsilon, such as 1e-5 or 0.001")
    return number

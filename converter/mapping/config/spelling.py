"""Option values as people type them, in a flag, in a config or in Python. Each raises ValueError."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from converter.tensor import DTYPES, DType
from converter.text import suggestion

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


def number(value: str) -> float:
    """Also YAML's `.inf` and `.nan`."""
    try:
        return float(re.sub(r"^([-+]?)\.(?=[in])", r"\1", value.strip().lower()))
    except ValueError:
        raise ValueError(f"{value[:80]!r} is not a number") from None


def element(value: str, kind: DType) -> Any:
    if kind.is_float:
        return number(value)
    if kind.is_complex:
        return complex(value)
    if kind.is_bool:
        return boolean(value)
    lowest = -(1 << kind.bits - 1) if kind.is_signed else 0
    if not re.fullmatch(r"[-+]?[0-9]{1,20}", value.strip()) or not 0 <= int(value) - lowest < 1 << kind.bits:
        raise ValueError(f"{kind} cannot hold {value[:80]!r}")
    return int(value)


def element_run(value: str, kind: DType) -> tuple[int, Any]:
    """`3*0.5` is three halves."""
    repeats, star, rest = value.partition("*")
    if star and integer(repeats) < 0:
        raise ValueError(f"{value[:80]!r} repeats a value less than no times")
    return (integer(repeats), element(rest, kind)) if star else (1, element(value, kind))


def index_run(value: str) -> range:
    """One index, or `start:stop` or `start:stop:step`."""
    bounds = [integer(part) for part in value.split(":")]
    if len(bounds) > 3 or bounds[2:] == [0]:
        raise ValueError(f'{value[:80]!r} is neither an index nor a run such as "0:64:2"')
    return range(*bounds) if bounds[1:] else range(bounds[0], bounds[0] + 1)


def epsilon(value: str | float) -> float:
    try:
        found = float(value)
    except ValueError:
        found = -1
    if not 0 <= found < 1:
        raise ValueError(f"{value!r} is not an epsilon, such as 1e-5 or 0.001")
    return found

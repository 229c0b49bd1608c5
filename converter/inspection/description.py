"""A model's parts as plain data that strict JSON can hold."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite, isnan
from typing import Any

from converter.reader.graph import AttributeReference, Function, Graph, Node
from converter.reader.value_info import ValueInfo
from converter.tensor import DType, Tensor


def plain(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become "NaN", "Infinity" and "-Infinity"."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if isfinite(value) else "NaN" if isnan(value) else f"{'-' * (value < 0)}Infinity"
    if isinstance(value, DType):
        return value.name
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, AttributeReference):
        return {"reference": value.name}
    if isinstance(value, Tensor | Node | Graph | Function | ValueInfo):
        value = _fields(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value]


def _fields(value: Tensor | Node | Graph | Function | ValueInfo) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return _named(value, "name", "dtype", "shape", "size", "nbytes")
    if isinstance(value, Node):
        return _named(value, "name", "op_type", "domain", "inputs", "outputs", "attributes")
    if isinstance(value, Graph):
        declared = _named(value, "name", "doc_string", "inputs", "outputs")
        stored = {"initializers": list(value.initializers), "value_info": value.value_info.values()}
        return {**declared, **stored, "nodes": value.nodes}
    return value._asdict()


def _named(value: object, *names: str) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}

"""The types that a graph declares for its values. The numbers are the fields of onnx.proto."""

from __future__ import annotations

from typing import NamedTuple

from converter.reader.tensors import ONNX_DTYPES
from converter.reader.wire import Message
from converter.tensor import DType
from converter.text import printable

_CONTAINERS = {4: ("sequence", 1), 5: ("map", 2), 9: ("optional", 1)}


class ValueInfo(NamedTuple):
    """The declared type of a value.

    `shape` is None if the rank is unknown. A dimension is an int (0 too), a str if it is symbolic,
    or None if it is unknown. For a sequence, a map or an optional, `dtype` and `shape` are the elements'.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    kind: str = "tensor"
    doc_string: str = ""

    @property
    def type(self) -> str:
        """The type as text, such as `float32[batch, 3, ?]`."""
        dims = ["..."] if self.shape is None else ["?" if dim is None else str(dim) for dim in self.shape]
        tensor = f"{self.dtype or '?'}[{', '.join(dims)}]"
        return tensor if self.kind == "tensor" else f"{self.kind} of {tensor}"

    def __repr__(self) -> str:
        return f"ValueInfo({self.name!r}, {printable(self.type)})"


def declared_type(message: Message, name: str, doc_string: str) -> ValueInfo:
    kinds = []
    while number := next(filter(message.has, _CONTAINERS), 0):
        kind, element = _CONTAINERS[number]
        kinds.append(kind)
        message = message.message(number).message(element)
    if message.has(8):
        kinds.append("sparse")
    tensor = message.message(8 if message.has(8) else 1)
    shape = None
    if tensor.has(2):
        dims = tensor.message(2).messages(1)
        shape = tuple(dim.integer(1) if dim.has(1) else dim.text(2) or None for dim in dims)
    return ValueInfo(
        name, ONNX_DTYPES.get(tensor.integer(1)), shape, " of ".join(kinds) or "tensor", doc_string
    )

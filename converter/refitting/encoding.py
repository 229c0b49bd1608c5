"""A tensor's new values, in the form in which the file held the old ones."""

from __future__ import annotations

from collections.abc import Mapping

from converter.reader.wire import FIXED32, VARINT, Data, Message, Span, key, varint
from converter.refitting.places import Form, Place, tensor_message
from converter.refitting.splicing import Parts, field, literal, rebuilt
from converter.tensor import DTYPES, Array, Tensor, computed, ops

_NAME, _RAW, _EXTERNAL_ENTRIES, _IS_EXTERNAL = 8, 9, 13, 14
_FIXED_WIDTH, _VARIABLE_WIDTH = (4, 10), (5, 7, 11)
_CHUNK = 1 << 18


def packed(tensor: Tensor) -> Tensor:
    """As `raw_data` holds it: types narrower than a byte share bytes, low bits first."""
    bits = tensor.dtype.bits
    if bits >= 8:
        return tensor

    def pack() -> Array:
        import numpy as np

        each = np.unpackbits(tensor.raw().reshape(-1, 1), axis=1, count=bits, bitorder="little")
        return np.packbits(each, bitorder="little")

    return computed((tensor.nbytes,), DTYPES["uint8"], pack)


def external_entries(data: Data, place: Place) -> dict[str, str] | None:
    """None for a tensor that lies in the model's own file."""
    if place.form is not Form.DENSE:
        return None
    message = tensor_message(data, place.span)
    return message.properties(_EXTERNAL_ENTRIES) if message.integer(_IS_EXTERNAL) else None


def external(data: Data, span: Span, entries: Mapping[str, str], name: str | None = None) -> Parts:
    pairs = (field(_EXTERNAL_ENTRIES, [*field(1, word), *field(2, text)]) for word, text in entries.items())
    return rebuilt(data, span, {_EXTERNAL_ENTRIES: [part for pair in pairs for part in pair], **_named(name)})


def encoded(data: Data, place: Place, tensor: Tensor, name: str | None = None) -> Parts:
    """The whole message at `place`, under another `name` if one is given."""
    if place.form is Form.DENSE:
        return _dense(data, place.span, tensor, _named(name))
    return (
        _sparse(data, place.span, tensor, name)
        if place.form is Form.SPARSE
        else _numbers(data, place, tensor)
    )


def _named(name: str | None) -> dict[int, Parts]:
    return {} if name is None else {_NAME: field(_NAME, name)}


def _dense(data: Data, span: Span, tensor: Tensor, more: Mapping[int, Parts]) -> Parts:
    message = tensor_message(data, span)
    is_raw = any(start < stop for start, stop in message.spans(_RAW))
    number = next(filter(message.has, () if is_raw else (*_FIXED_WIDTH, *_VARIABLE_WIDTH)), _RAW)
    if number in _VARIABLE_WIDTH:
        payload = _varints(packed(tensor) if tensor.dtype.bits in (2, 4) else tensor)
    else:
        payload = [packed(tensor)]
    return rebuilt(data, span, {number: field(number, payload), **more})


def _sparse(data: Data, span: Span, tensor: Tensor, name: str | None) -> Parts:
    import numpy as np

    flat = tensor.raw().ravel()
    places = np.flatnonzero(flat)
    length = {1: [literal(varint(key(1, VARINT)) + varint(len(places)))]}
    values = computed(places.shape, tensor.dtype, lambda: flat[places])
    indices = [
        *length[1],
        literal(varint(key(2, VARINT)) + b"\x07"),
        *field(_RAW, [literal(places.tobytes())]),
    ]
    old = Message(data, *span).spans(1)[-1]
    return rebuilt(
        data, span, {1: field(1, _dense(data, old, values, length | _named(name))), 2: field(2, indices)}
    )


def _numbers(data: Data, place: Place, tensor: Tensor) -> Parts:
    """An attribute's `f`, `i`, `floats` or `ints`."""
    payload = [tensor] if tensor.dtype.is_float else _varints(tensor)
    if tensor.shape:
        number = 7 if tensor.dtype.is_float else 8
        return rebuilt(data, place.span, {number: field(number, payload)})
    number, wire_type = (2, FIXED32) if tensor.dtype.is_float else (3, VARINT)
    return rebuilt(data, place.span, {number: [literal(varint(key(number, wire_type))), *payload]})


def _varints(tensor: Tensor) -> Parts:
    """Whole numbers by their values, and the others by their bits. Only their lengths are found now."""
    import numpy as np

    shifts = np.arange(0, 64, 7, dtype=np.uint64)
    flat = (ops.values(tensor) if tensor.dtype.is_integer else tensor.raw()).ravel()
    flat = flat if tensor.dtype.is_integer else flat.view(f"u{flat.itemsize}")

    def lengths(numbers: Array) -> Array:
        return np.searchsorted(np.uint64(1) << shifts[1:], numbers.astype(np.uint64), "right") + 1

    def part(numbers: Array) -> Tensor:
        def encode() -> Array:
            counts = lengths(numbers)[:, None]
            at = np.arange(counts.max())
            groups = (numbers.astype(np.uint64)[:, None] >> shifts[at]).astype(np.uint8) & 0x7F
            result: Array = (groups | (at < counts - 1) * np.uint8(0x80))[at < counts]
            return result

        return computed((int(lengths(numbers).sum()),), DTYPES["uint8"], encode)

    return [part(flat[start : start + _CHUNK]) for start in range(0, flat.size, _CHUNK)]

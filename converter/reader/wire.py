"""A protobuf scanner that says where fields lie, instead of copying them."""

from __future__ import annotations

import mmap
import re
import struct
from collections.abc import Callable, Container, Iterator
from functools import cache, lru_cache
from typing import TypeAlias

Data: TypeAlias = mmap.mmap | bytes
Span: TypeAlias = tuple[int, int]
Field: TypeAlias = tuple[int, int, int]

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_VALUE_PATTERNS = {VARINT: rb"[\x80-\xff]{0,9}+[\x00-\x7f]", FIXED64: rb".{8}", FIXED32: rb".{4}"}
_MARK_BYTES = 1 << 20


class WireError(Exception):
    """The bytes are not protobuf. `wanted` is where a field that runs past its message would end."""

    def __init__(self, position: int, wanted: int | None = None) -> None:
        super().__init__(position, wanted)
        self.position = position
        self.wanted = wanted


def key(number: int, wire_type: int = BYTES) -> int:
    return number << 3 | wire_type


def fields(
    data: Data,
    position: int,
    end: int,
    runs: Container[int] = (),
    will_read: Callable[[int, int], None] | None = None,
) -> Iterator[Field]:
    """Yield (key, start, stop) for each field, or (key, value, 0) for a varint.

    A one-byte key in `runs` is an unpacked repeated number. Its whole run comes as one span,
    keys included, so that a million elements cost one step. `will_read` is told of each further megabyte.
    """
    mark = min(position + _MARK_BYTES, end) if will_read else end
    try:
        while position < end:
            field = data[position]
            position += 1
            if field > 0x7F:
                field, position = _varint(data, position - 1)
            if field < 8:
                raise WireError(position - 1)
            wire_type = field & 7
            if wire_type == BYTES:
                length = data[position]
                position += 1
                if length > 0x7F:
                    length, position = _varint(data, position - 1)
                start = position
                stop = position = position + length
            elif field in runs:
                run = _run_pattern(field).match(data, position - 1, end)
                if run is None:
                    raise WireError(position, end + 1)
                start = position - 1
                stop = position = run.end()
            elif wire_type == VARINT:
                start, stop = data[position], 0
                position += 1
                if start > 0x7F:
                    start, position = _varint(data, position - 1)
            elif wire_type in (FIXED32, FIXED64):
                start = position
                stop = position = position + (4 if wire_type == FIXED32 else 8)
            else:
                raise WireError(position - 1)
            if position > mark:
                if position > end or not will_read:
                    raise WireError(end, position)
                will_read(position, position)
                mark = min(position + _MARK_BYTES, end)
            yield field, start, stop
    except IndexError:
        raise WireError(end, end + 1) from None


def varints(data: Data, position: int, end: int) -> list[int]:
    if (encoded := data[position:end]).isascii():  # Then each number is one byte.
        return list(encoded)
    numbers = []
    try:
        while position < end:
            number, position = _varint(data, position)
            numbers.append(number)
    except IndexError:
        raise WireError(end) from None
    if position > end:
        raise WireError(end)
    return numbers


def _varint(data: Data, position: int) -> tuple[int, int]:
    number = 0
    for shift in (0, 7, 14, 21, 28, 35, 42, 49, 56, 63):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number & 0xFFFF_FFFF_FFFF_FFFF, position
    raise WireError(position)


@lru_cache(maxsize=4096)
def varint(number: int) -> bytes:
    """The bytes of a number. A negative one takes ten."""
    number &= 0xFFFF_FFFF_FFFF_FFFF
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number


def text(data: Data, start: int, stop: int) -> str:
    return data[start:stop].decode("utf-8", "backslashreplace")


@cache
def _run_pattern(field: int) -> re.Pattern[bytes]:
    return re.compile(b"(?:" + re.escape(bytes([field])) + _VALUE_PATTERNS[field & 7] + b")++", re.DOTALL)


class Message:
    """A message's fields by number: convenient, for the parts of a model that are not numerous."""

    def __init__(self, data: Data, start: int, stop: int) -> None:
        self.data = data
        self.fields = list(fields(data, start, stop))

    def has(self, number: int) -> bool:
        return any(field >> 3 == number for field, _, _ in self.fields)

    def spans(self, number: int) -> list[Span]:
        wanted = key(number)
        return [(start, stop) for field, start, stop in self.fields if field == wanted]

    def messages(self, number: int) -> list[Message]:
        return [Message(self.data, *span) for span in self.spans(number)]

    def message(self, number: int) -> Message:
        return Message(self.data, *(self.spans(number) or [(0, 0)])[-1])

    def texts(self, number: int) -> list[str]:
        return [text(self.data, *span) for span in self.spans(number)]

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def integers(self, number: int) -> list[int]:
        numbers = []
        for field, start, stop in self.fields:
            if field == key(number, VARINT):
                numbers.append(start)
            elif field == key(number):
                numbers += varints(self.data, start, stop)
        return [signed(value) for value in numbers]

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def floats(self, number: int) -> tuple[float, ...]:
        wanted = key(number), key(number, FIXED32)
        packed = b"".join(self.data[start:stop] for field, start, stop in self.fields if field in wanted)
        if len(packed) % 4:
            raise WireError(self.fields[-1][1])
        return struct.unpack(f"<{len(packed) // 4}f", packed)

    def properties(self, number: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.messages(number)}

"""Changes some fields of a protobuf file, and keeps every other byte."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from converter.reader.typed_fields import RUN_KEYS
from converter.reader.wire import BYTES, VARINT, Data, Span, fields, key, varint
from converter.tensor import DTYPES, MappedFile, Stored, Tensor

# Bytes to write, in order. No type here is narrower than a byte.
Parts: TypeAlias = list[Tensor]


class Patch(NamedTuple):
    """The bytes that take the place of those from `start` to `stop`."""

    start: int
    stop: int
    parts: Parts


class Edit(NamedTuple):
    """For the field whose payload is `span`: a new payload, or else whole fields to put after it."""

    span: Span
    parts: Parts
    goes_after: bool = False


def literal(data: bytes) -> Tensor:
    return Stored((len(data),), DTYPES["uint8"], MappedFile(data), 0)


def size_of(parts: Iterable[Tensor]) -> int:
    return sum(part.nbytes for part in parts)


def field(number: int, payload: Parts | str) -> Parts:
    parts = [literal(payload.encode())] if isinstance(payload, str) else payload
    return [literal(varint(key(number)) + varint(size_of(parts))), *parts]


def rebuilt(data: Data, span: Span, replacements: Mapping[int, Parts]) -> Parts:
    """A message in which all the fields of each number give way to these, where the first of them stood."""
    parts, waiting, position = [], dict(replacements), span[0]
    for found, _, stop in fields(data, *span, RUN_KEYS):
        if found & 7 == VARINT and found not in RUN_KEYS:
            stop = _after_varint(data, _after_varint(data, position))
        parts += waiting.pop(found >> 3, []) if found >> 3 in replacements else [literal(data[position:stop])]
        position = stop
    return [*parts, *(part for rest in waiting.values() for part in rest)]


def patches_for(data: Data, edits: Iterable[Edit]) -> list[Patch]:
    """The edits, and the new lengths of the messages around them."""
    patches: list[Patch] = []
    _resize(data, (0, len(data)), sorted(edits, key=lambda edit: edit.span), patches)
    return patches


def spliced(file: MappedFile, size: int, patches: Iterable[Patch]) -> Iterator[Tensor]:
    position = 0
    for start, stop, parts in [*sorted(patches, key=lambda patch: patch[:2]), Patch(size, size, [])]:
        if start > position:
            yield Stored((start - position,), DTYPES["uint8"], file, position)
        yield from parts
        position = stop


def _resize(data: Data, message: Span, edits: Sequence[Edit], patches: list[Patch]) -> int:
    """Gives the number of bytes by which the message grows."""
    starts, total = [edit.span[0] for edit in edits], 0
    for found, start, stop in fields(data, *message, RUN_KEYS) if edits else ():
        inside = edits[bisect_left(starts, start) : bisect_left(starts, stop)] if found & 7 == BYTES else ()
        if not inside:
            continue
        growth = _resize(data, (start, stop), [e for e in inside if e.span != (start, stop)], patches)
        for edit in (edit for edit in inside if edit.span == (start, stop)):
            patches.append(Patch(stop if edit.goes_after else start, stop, edit.parts))
            if edit.goes_after:
                total += size_of(edit.parts)
            else:
                growth += size_of(edit.parts) - (stop - start)
        if growth:
            first, length = start - 1, varint(stop - start + growth)
            while data[first - 1] > 0x7F:  # The key before the length ends with a smaller byte.
                first -= 1
            patches.append(Patch(first, start, [literal(length)]))
            total += growth + len(length) - (start - first)
    return total


def _after_varint(data: Data, position: int) -> int:
    while data[position] > 0x7F:
        position += 1
    return position + 1

"""What a writer is given, and what it must do."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

from converter.tensor import DType, Tensor


class Contents(Protocol):
    """What goes into one file.

    Attributes:
        tensors: by name, already in types and names that the writer accepts.
        metadata: provenance, for formats that have a place for it.
        group_attributes: for formats with groups, what a framework's loader expects on each ("" is the root).
    """

    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]
    group_attributes: Mapping[str, Mapping[str, str | list[str]]]

    def stream(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, memoryview]]:
        """(name, bytes) for each block of the named tensors, or of all, in order.

        The bytes are little-endian and in C order, and every tensor has at least one block. Reading
        through here is what gives a writer read-ahead and progress. Strings have no bytes: use `numpy()`.
        """
        ...


class Writer(Protocol):
    """An output format. Register a subclass in the `weightport.writers` entry-point group.

    The pipeline sees to atomic replacement, shards and progress, so only `suffixes` and `write` are needed.
    """

    suffixes: tuple[str, ...]

    def write(self, path: str, contents: Contents) -> None:
        """Create the file at `path`."""
        ...

    def holds(self, dtype: DType) -> bool:
        """Whether the format stores this type. Others are widened without loss, or refused."""
        return not dtype.widened and not dtype.is_string

    def escape(self, names: Collection[str]) -> Mapping[str, str]:
        """A replacement for each name that the format cannot hold. The pipeline keeps them distinct."""
        return {}

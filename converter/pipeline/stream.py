"""Hands a writer its bytes in order, while other threads work out what comes next."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Self, TypeAlias

from converter.tensor import Piece, Stored, Tensor
from converter.tensor.base import piece_bytes

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

# Called with the bytes done and the bytes in all.
Progress: TypeAlias = Callable[[int, int], object]

_THREADS = min(os.cpu_count() or 1, 3)
# Handing over less than this costs more than doing it.
_SMALL_BYTES = 1 << 17
# Read-ahead is bounded by load: three large pieces, or many small ones.
_LARGE_LOAD, _MOST_LOAD = 32, 96
_NOTHING = memoryview(b"")


class FileContents:
    """The `Contents` that writers get. Leaving its `with` block stops the threads."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        metadata: Mapping[str, str],
        group_attributes: Mapping[str, Mapping[str, str | list[str]]],
        advance: Callable[[int], None] | None,
    ) -> None:
        self.tensors = tensors
        self.metadata = metadata
        self.group_attributes = group_attributes
        self._advance = advance
        self._pool: ThreadPoolExecutor | None = None

    def stream(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, memoryview]]:
        blocks = self._read_ahead(self.tensors if names is None else names)
        return blocks if self._advance is None else _counted(blocks, self._advance)

    def _read_ahead(self, names: Iterable[str]) -> Iterator[tuple[str, memoryview]]:
        tensors = self.tensors
        queue: deque[tuple[str, memoryview | Future[memoryview], int]] = deque()
        load = 0
        for name in names:
            tensor = tensors[name]
            if not queue and type(tensor) is Stored:
                for block in tensor.pieces():
                    yield name, block
                continue
            large = tensor.size * tensor.dtype.itemsize > _SMALL_BYTES
            for piece in tensor.pieces() if tensor.size else (_NOTHING,):
                work = self._submit(piece) if large and callable(piece) else piece_bytes(piece)
                queue.append((name, work, _LARGE_LOAD if large else 1))
                load += queue[-1][2]
                while queue and (load >= _MOST_LOAD or isinstance(queue[0][1], memoryview)):
                    load -= queue[0][2]
                    yield _finish(*queue.popleft())
        while queue:
            yield _finish(*queue.popleft())

    def _submit(self, piece: Piece) -> Future[memoryview]:
        if self._pool is None:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(_THREADS)
        return self._pool.submit(piece_bytes, piece)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


def _finish(name: str, work: memoryview | Future[memoryview], _load: int) -> tuple[str, memoryview]:
    return name, work if isinstance(work, memoryview) else work.result()


def _counted(
    blocks: Iterable[tuple[str, memoryview]], advance: Callable[[int], None]
) -> Iterator[tuple[str, memoryview]]:
    for name, block in blocks:
        yield name, block
        advance(len(block))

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

# The writing thread keeps a core to itself, and joins in whenever it would have to wait.
_THREADS = min(max((os.cpu_count() or 1) - 1, 1), 3)
# Handing over less than this costs more than doing it.
_SMALL_BYTES = 1 << 17
_MEDIUM_BYTES = 16 << 20
# Read-ahead is bounded by load: three pieces of large tensors, six of medium ones, or many small ones.
_MEDIUM_LOAD, _LARGE_LOAD, _MOST_LOAD = 16, 32, 96
_NOTHING = memoryview(b"")


class _Job:
    """A piece on its way to the writer. Until `future` is done, `piece` is still work."""

    __slots__ = ("name", "piece", "load", "future")

    def __init__(self, name: str, piece: Piece, load: int) -> None:
        self.name, self.piece, self.load = name, piece, load
        self.future: Future[memoryview] | None = None

    def take_back(self) -> bool:
        """Do the work in this thread, if no other has started on it."""
        if self.future is None or not self.future.cancel():
            return False
        self.piece, self.future = piece_bytes(self.piece), None
        return True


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
        queue: deque[_Job] = deque()
        load = 0
        for name in names:
            tensor = tensors[name]
            if not queue and type(tensor) is Stored:
                for block in tensor.pieces():
                    yield name, block
                continue
            own_load = _load_of(tensor)
            for piece in tensor.pieces() if tensor.size else (_NOTHING,):
                queue.append(job := _Job(name, piece, own_load))
                load += own_load
                if own_load > 1 and callable(piece):
                    job.future = self._submit(piece)
                while queue and (load >= _MOST_LOAD or queue[0].future is None):
                    load -= queue[0].load
                    yield _next_block(queue)
        while queue:
            yield _next_block(queue)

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


def _load_of(tensor: Tensor) -> int:
    nbytes = tensor.size * tensor.dtype.itemsize
    if nbytes <= _SMALL_BYTES:
        return 1
    return _MEDIUM_LOAD if nbytes <= _MEDIUM_BYTES else _LARGE_LOAD


def _next_block(queue: deque[_Job]) -> tuple[str, memoryview]:
    first = queue[0]
    while first.future and not first.future.done() and any(job.take_back() for job in queue):
        pass
    queue.popleft()
    return first.name, first.future.result() if first.future else piece_bytes(first.piece)


def _counted(
    blocks: Iterable[tuple[str, memoryview]], advance: Callable[[int], None]
) -> Iterator[tuple[str, memoryview]]:
    for name, block in blocks:
        yield name, block
        advance(len(block))

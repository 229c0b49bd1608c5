"""Hands a writer its bytes in order, while other threads work out what comes next."""

from __future__ import annotations

import os
from _thread import LockType, allocate_lock
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Self, TypeAlias

from converter.interrupts import Duty, start_thread
from converter.tensor import Piece, Stored, Tensor
from converter.tensor.base import piece_bytes

if TYPE_CHECKING:
    from threading import Thread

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
    """A piece on its way to the writer. If it is shared, whichever thread comes first does its work."""

    __slots__ = ("name", "piece", "load", "untaken", "working")

    def __init__(self, name: str, piece: Piece, load: int) -> None:
        self.name, self.load = name, load
        self.piece: Piece | Exception = piece
        self.untaken: list[Piece] = []
        self.working: LockType | None = None

    def share(self, piece: Piece) -> None:
        self.untaken, self.working = [piece], allocate_lock()
        self.working.acquire()

    def attempt(self) -> bool:
        """Do the work in this thread, if no other has started on it."""
        try:
            work = self.untaken.pop()
        except IndexError:
            return False
        try:
            self.piece = piece_bytes(work)
        except Exception as error:
            self.piece = error
        finally:
            assert self.working
            self.working.release()
        return True

    def block(self) -> memoryview:
        if self.working:
            self.working.acquire()
        if isinstance(self.piece, Exception):
            raise self.piece
        return piece_bytes(self.piece)


class _Helpers:
    """The threads that work ahead. `converter.interrupts` says why this is no ThreadPoolExecutor."""

    def __init__(self) -> None:
        from queue import SimpleQueue

        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads: list[Thread] = []
        self._is_stopped = False
        self.stopping = Duty(self._stop)

    def offer(self, job: _Job) -> None:
        self._jobs.put(job)
        if len(self._threads) < _THREADS:
            start_thread(self._work, self._threads)

    def _stop(self) -> None:
        self._is_stopped = True
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while (job := self._jobs.get()) and not self._is_stopped:
            job.attempt()
            del job  # An idle thread must not hold a block.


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
        self._helpers: _Helpers | None = None

    def stream(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, memoryview]]:
        blocks = self._read_ahead(self.tensors if names is None else names)
        return blocks if self._advance is None else _counted(blocks, self._advance)

    def _read_ahead(self, names: Iterable[str]) -> Iterator[tuple[str, memoryview]]:
        tensors = self.tensors
        queue: deque[_Job] = deque()
        load = near = far = 0
        file, memory = None, _NOTHING
        for name in names:
            tensor = tensors[name]
            if not queue and type(tensor) is Stored:
                start = tensor.offset
                stop = start + tensor.size * tensor.dtype.itemsize
                if tensor.file is file and near <= start and stop <= far:
                    yield name, memory[start:stop]
                    continue
                for block in tensor.pieces():
                    yield name, block
                # Small tensors that follow closely are counted as read with the first that does not.
                file, near, far = tensor.file, stop, stop + _SMALL_BYTES
                memory = file.memory
                continue
            own_load = _load_of(tensor)
            for piece in tensor.pieces() if tensor.size else (_NOTHING,):
                queue.append(job := _Job(name, piece, own_load))
                load += own_load
                if own_load > 1 and callable(piece):
                    job.share(piece)
                    self._helpers = self._helpers or _Helpers()
                    self._helpers.offer(job)
                while queue and (load >= _MOST_LOAD or queue[0].working is None):
                    load -= queue[0].load
                    yield _next_block(queue)
        while queue:
            yield _next_block(queue)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._helpers is not None:
            self._helpers.stopping.do()


def _load_of(tensor: Tensor) -> int:
    nbytes = tensor.size * tensor.dtype.itemsize
    if nbytes <= _SMALL_BYTES:
        return 1
    return _MEDIUM_LOAD if nbytes <= _MEDIUM_BYTES else _LARGE_LOAD


def _next_block(queue: deque[_Job]) -> tuple[str, memoryview]:
    first = queue[0]
    while first.working and first.working.locked() and any(map(_Job.attempt, queue)):
        pass
    queue.popleft()
    return first.name, first.block()


def _counted(
    blocks: Iterable[tuple[str, memoryview]], advance: Callable[[int], None]
) -> Iterator[tuple[str, memoryview]]:
    for name, block in blocks:
        yield name, block
        advance(len(block))

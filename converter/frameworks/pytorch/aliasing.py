"""A write to one PyTorch tensor changes all that share its memory. On the tape, each is a new value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from converter.lockstep.recording import Recorder
from converter.lockstep.tape import Kind, Node, Role, Tape, Var


class Window(NamedTuple):
    """Where a tensor's elements lie in its storage, which has `length` of them."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    length: int


class AliasingRecorder(Recorder):
    def __init__(self, tape: Tape, widened: Callable[[Any], Any]) -> None:
        super().__init__(tape, lambda tensor: tensor.is_floating_point(), widened)
        self._writes: dict[int, list[tuple[Any, Window, Var]]] = {}
        self._writes_seen: dict[int, int] = {}
        self._constants: dict[int, list[Var]] = {}

    @staticmethod
    def window(tensor: Any) -> Window:
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        return Window(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), length)

    @staticmethod
    def overlay(windows: Sequence[Window], wanted: Window, tensors: Sequence[Any]) -> Any:
        """Lays the tensors into one storage in turn, and reads the `wanted` part of it."""
        storage = tensors[0].new_zeros(wanted.length)
        for (shape, strides, offset, _), tensor in zip(windows, tensors):
            once = tuple(slice(None if stride else 1) for stride in strides)
            storage.as_strided(shape, strides, offset)[once] = tensor[once]
        return storage.as_strided(*wanted[:3])

    def bind(self, array: Any, var: Var) -> None:
        super().bind(array, var)
        if var.fixed is not None:
            self._constants.setdefault(_storage(array), []).append(var)
        self._writes_seen[id(array)] = len(self._writes.get(_storage(array), ()))

    def knows(self, array: Any) -> bool:
        return super().knows(array) or _storage(array) in self._writes

    def var_of(self, array: Any) -> Var:
        var, storage = super().var_of(array), _storage(array)
        if var.role is Role.CONSTANT:
            self._constants.setdefault(storage, []).append(var)
        missed = self._writes.get(storage, [])[self._writes_seen.get(id(array), 0) :]
        if not missed:
            return var
        own = self.window(array)
        windows = [own, *(window for _, window, _ in missed)]
        if windows[-1] == own:
            self.bind(array, missed[-1][2])
        else:
            inputs = [var, *(written for _, _, written in missed)]
            self.record(
                Node("write", Kind.MOVE, lambda *given: [self.overlay(windows, own, given)], inputs), [array]
            )
        return super().var_of(array)

    def will_write(self, tensor: Any) -> None:
        """The constants on the tape that share its memory keep their present values."""
        for var in self._constants.pop(_storage(tensor), ()):
            var.fixed = var.fixed.clone()

    def wrote(self, tensor: Any) -> None:
        if storage := _storage(tensor):
            # The tensor is kept, so that no later one gets its address.
            self._writes.setdefault(storage, []).append(
                (tensor, self.window(tensor), Recorder.var_of(self, tensor))
            )
            self._writes_seen[id(tensor)] = len(self._writes[storage])


def _storage(tensor: Any) -> int:
    address: int = tensor.untyped_storage().data_ptr() if not tensor.is_sparse else 0
    return address

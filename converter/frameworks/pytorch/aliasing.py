"""A write to one PyTorch tensor changes all that share its memory. On the tape, each is a new value."""

from __future__ import annotations

import weakref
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


def window(tensor: Any) -> Window:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return Window(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), length)


def overlay(windows: Sequence[Window], wanted: Window, tensors: Sequence[Any]) -> Any:
    """Lays the tensors into one storage in turn, and reads the `wanted` part of it."""
    storage = tensors[0].new_zeros(wanted.length)
    for (shape, strides, offset, _), tensor in zip(windows, tensors):
        once = tuple(slice(None if stride else 1) for stride in strides)
        storage.as_strided(shape, strides, offset)[once] = tensor[once]
    return storage.as_strided(*wanted[:3])


class _History:
    """Of one storage: the writes to it, how many of them each tensor has seen, and its constants."""

    def __init__(self) -> None:
        self.writes: list[tuple[Window, Var]] = []
        self.seen: dict[int, int] = {}
        self.constants: list[Var] = []


class AliasingRecorder(Recorder):
    """Holds no tensor that the model has let go of, so a trace needs no more memory than a call."""

    def __init__(self, tape: Tape, widened: Callable[[Any], Any]) -> None:
        super().__init__(tape, lambda tensor: tensor.is_floating_point(), widened)
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()

    def held(self, array: Any) -> Any:
        identity, bound = id(array), self._bound
        return weakref.ref(array, lambda _: bound.pop(identity, None))

    def bind(self, array: Any, var: Var) -> None:
        super().bind(array, var)
        if var.fixed is not None:
            self._history(array).constants.append(var)
        if history := self._known_history(array):
            history.seen[id(array)] = len(history.writes)

    def knows(self, array: Any) -> bool:
        return super().knows(array) or bool((history := self._known_history(array)) and history.writes)

    def var_of(self, array: Any) -> Var:
        var, history = super().var_of(array), self._known_history(array)
        if var.role is Role.CONSTANT and var.node is None:
            self._history(array).constants.append(var)
        seen = history.seen.get(id(array), 0) if history and super().knows(array) else 0
        if not history or not (missed := history.writes[seen:]):
            return var
        own = window(array)
        windows, values = zip((own, var), *missed)
        if windows[-1] == own:
            self.bind(array, values[-1])
        else:
            self.record(
                Node("write", Kind.MOVE, lambda *given: [overlay(windows, own, given)], values), [array]
            )
        return super().var_of(array)

    def mute(self, tensor: Any) -> None:
        """It holds zeros in the place of noise."""
        var = Var(tensor.shape, True, Role.CONSTANT, self._constant(tensor))
        var.is_muted = True
        self.bind(tensor, var)

    def will_write(self, tensor: Any) -> None:
        """The constants on the tape that share its memory keep their present values."""
        constants = self._history(tensor).constants
        while constants:
            var = constants.pop()
            var.fixed = var.fixed.clone()

    def wrote(self, tensor: Any) -> None:
        history = self._history(tensor)
        history.writes.append((window(tensor), Recorder.var_of(self, tensor)))
        history.seen[id(tensor)] = len(history.writes)

    def _known_history(self, tensor: Any) -> _History | None:
        return None if tensor.is_sparse else self._histories.get(tensor.untyped_storage())

    def _history(self, tensor: Any) -> _History:
        return (
            _History()
            if tensor.is_sparse
            else self._histories.setdefault(tensor.untyped_storage(), _History())
        )

"""Runs parts of a tape, as far as they are asked for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from converter.lockstep.tape import Node, Role, Tape, Var
from converter.tensor import Array

# Past this, values that nothing ahead will read are let go, and made again if the search comes back.
_KEPT_ELEMENTS = 8 << 20


class ReplayError(Exception):
    """An operation failed on the values that a guess gave it."""


def pending(var: Var, is_known: Callable[[Var], bool]) -> Iterator[Node]:
    """The nodes that lead to `var` from known values, in the tape's order."""
    nodes, waiting = set(), [var]
    while waiting:
        value = waiting.pop()
        if value.node and value.node not in nodes and not is_known(value):
            nodes.add(value.node)
            waiting += value.node.inputs
    return iter(sorted(nodes, key=lambda node: node.index))


def run_node(node: Node, inputs: Iterable[Any]) -> list[Any]:
    try:
        return list(node.run(*inputs))
    except ReplayError:
        raise
    except Exception as error:  # Each framework has its own error types.
        raise ReplayError(f"{node.name}: {error}") from error


class Replay:
    """`parameter` gives a parameter's present value. The search stands at the node `position`, and has been
    as far as `reached`.
    """

    def __init__(self, tape: Tape, parameter: Callable[[str], Array]) -> None:
        self.tape = tape
        self.position = self.reached = 0
        self._parameter = parameter
        self._values: dict[Var, Any] = {}
        self._weights: dict[Var, Any] = {}
        self._keys_read: set[str] = set()
        self._run_early: list[Node] = []
        self._pinned: dict[Var, Any] = {}
        self._ages: deque[Var] = deque()
        self._size = 0

    def array(self, var: Var) -> Array:
        return self.tape.numpy(self.value(var))

    def value(self, var: Var) -> Any:
        for node in pending(var, self._has):
            self.store(node, run_node(node, map(self._held, node.inputs)))
            if node.index > self.position:
                self._run_early.append(node)
        result = self._held(var)
        self._trim()
        return result

    def apply(self, node: Node, given: Mapping[Var, Array]) -> list[Any]:
        """The node's outputs, with other values for some of its inputs."""
        native = self.tape.native
        return run_node(
            node, [native(given[var]) if var in given else self.value(var) for var in node.inputs]
        )

    def evaluate(
        self,
        var: Var,
        given: Mapping[Var, Array],
        is_remade: Callable[[Var], bool] = lambda var: var.role is Role.WEIGHT,
    ) -> Array:
        """Its value, with other values for some of those that it is made from."""
        values = {source: self.tape.native(array) for source, array in given.items()}
        for node in pending(var, lambda v: v in values or not is_remade(v)):
            inputs = [
                values[source] if source in values else self._uncached(source) for source in node.inputs
            ]
            for output, result in zip(node.outputs, run_node(node, inputs)):
                values.setdefault(output, result)
        return self.tape.numpy(values[var] if var in values else self._uncached(var))

    def store(self, node: Node, results: Iterable[Any]) -> None:
        for var, result in zip(node.outputs, results):
            self._keep(var, result)

    def pin(self, var: Var, array: Array) -> None:
        """It has this value, whatever its node would give, until that node is forgotten."""
        self._drop(var)
        self._pinned[var] = self.tape.native(array)

    def move_to(self, node: Node) -> None:
        self.position, self.reached = node.index, max(self.reached, node.index)

    def forget_weights(self, changed: Iterable[str]) -> None:
        """If one of these parameters has been read, let go of all weights, and of the values ahead."""
        if not self._keys_read.isdisjoint(changed):
            self._size -= sum(var.size for var in self._weights)
            self._weights.clear()
            self._keys_read.clear()
            self.forget(node for node in self._run_early if node.index > self.position)
            self._run_early.clear()

    def forget(self, nodes: Iterable[Node]) -> None:
        """Let go of these nodes' outputs."""
        for node in nodes:
            for var in node.outputs:
                self._pinned.pop(var, None)
                self._drop(var)

    def _uncached(self, var: Var) -> Any:
        """A parameter that has not been found yet must not stay in memory with its old value."""
        return self.tape.native(self._parameter(var.key)) if var.key else self.value(var)

    def _table(self, var: Var) -> dict[Var, Any]:
        if var in self._pinned:
            return self._pinned
        return self._weights if var.role is Role.WEIGHT else self._values

    def _has(self, var: Var) -> bool:
        return var in self._table(var)

    def _held(self, var: Var) -> Any:
        if var.key and var not in self._weights:
            self._keys_read.add(var.key)
            self._keep(var, self.tape.native(self._parameter(var.key)))
        return self._table(var).get(var, var.fixed)

    def _keep(self, var: Var, value: Any) -> None:
        if var in self._pinned:
            return
        if not self._has(var):
            self._size += var.size
            self._ages.append(var)
        self._table(var)[var] = value

    def _drop(self, var: Var) -> None:
        if var not in self._pinned and self._table(var).pop(var, None) is not None:
            self._size -= var.size

    def _trim(self) -> None:
        for _ in range(len(self._ages)):
            if self._size <= _KEPT_ELEMENTS:
                return
            var = self._ages.popleft()
            if self._has(var) and any(reader.index >= self.position for reader in var.readers[::-1]):
                self._ages.append(var)
            else:
                self._drop(var)

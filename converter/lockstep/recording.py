"""Help for tracers: a recorder for frameworks that run eagerly, and the axes of the usual products."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from converter.lockstep.tape import Axes, Kind, Node, Role, Tape, Var
from converter.tensor import Array


class Recorder:
    """Knows the framework's arrays by identity. One that it has never seen is a constant."""

    def __init__(self, tape: Tape, is_float: Callable[[Any], bool], constant: Callable[[Any], Any]) -> None:
        """`constant` gives the form in which an array stays on the tape: float32, and safe from change."""
        self.tape = tape
        self._is_float = is_float
        self._constant = constant
        self._bound: dict[Hashable, tuple[Any, Var]] = {}

    def identity(self, array: Any) -> Hashable:
        return id(array)

    def held(self, array: Any) -> Any:
        """What keeps the array's identity from going to another."""
        return array

    def start(self, parameters: Mapping[str, Any], inputs: Iterable[Any]) -> None:
        for key, array in parameters.items():
            self.bind(array, self.tape.parameter(key, array.shape))
        for array in inputs:
            self.bind(array, Var(array.shape, self._is_float(array), Role.ACTIVATION, self._constant(array)))

    def finish(self, results: Mapping[str, Any]) -> Tape:
        self.tape.finish({place: self.var_of(array) for place, array in results.items()})
        self._bound.clear()
        return self.tape

    def bind(self, array: Any, var: Var) -> None:
        self._bound[self.identity(array)] = self.held(array), var

    def knows(self, array: Any) -> bool:
        return self.identity(array) in self._bound

    def var_of(self, array: Any) -> Var:
        if bound := self._bound.get(self.identity(array)):
            return bound[1]
        return Var(array.shape, self._is_float(array), Role.CONSTANT, self._constant(array))

    def record(self, node: Node, results: Sequence[Any]) -> None:
        if node.kind is Kind.RESHAPE and not all(map(self._is_float, results)):
            node.kind = Kind.OTHER
        outputs = self.tape.add(node, [(array.shape, self._is_float(array)) for array in results])
        for array, var in zip(results, outputs):
            self.bind(array, var)


def arrays_in(value: Any, is_array: Callable[[Any], bool]) -> list[Any]:
    if is_array(value):
        return [value]
    items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else ()
    return [array for item in items for array in arrays_in(item, is_array)]


def with_arrays(value: Any, is_array: Callable[[Any], bool], next_array: Callable[[], Any]) -> Any:
    """`value` with others in place of its arrays, in the order of `arrays_in`."""
    if is_array(value):
        return next_array()
    if type(value) is dict:
        return {key: with_arrays(item, is_array, next_array) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_arrays(item, is_array, next_array) for item in value)
    return value


_HOLE = object()


def replaying(
    function: Callable[..., Any], args: Any, kwargs: Any, is_array: Callable[[Any], bool]
) -> Callable[..., list[Any]]:
    """The call as a function from its arrays to its result's. It holds on to none of them."""
    hollow = with_arrays((args, kwargs), is_array, lambda: _HOLE)

    def run(*arrays: Any) -> list[Any]:
        args, kwargs = with_arrays(hollow, lambda item: item is _HOLE, iter(arrays).__next__)
        return arrays_in(function(*args, **kwargs), is_array)

    return run


def matmul_axes(left: int, right: int, swapped: Sequence[object] = (False, False)) -> tuple[Axes, Axes]:
    """From the two ranks. A `swapped` operand has its last two axes the other way round."""
    shared = max(min(left, right) - 2, 0)

    def axes(rank: int, from_end: int) -> Axes:
        return Axes((max(rank - from_end, 0),), tuple(range(rank - 2 - shared, rank - 2)))

    return axes(left, 2 if swapped[0] else 1), axes(right, 1 if swapped[1] else 2)


def einsum_axes(equation: str, ranks: Sequence[int]) -> tuple[Axes, ...]:
    """Empty unless it has two operands."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != 2:
        return ()
    terms = [term.replace("...", "." * (rank - len(term) + 3)) for term, rank in zip(terms, ranks)]
    shared = set(terms[0]) & set(terms[1]) - {"."}
    kept = shared & set(result) if arrow else set()

    def places(term: str, letters: set[str]) -> tuple[int, ...]:
        return tuple(axis for axis, letter in enumerate(term) if letter in letters)

    return tuple(Axes(places(term, shared - kept), places(term, kept)) for term in terms)


def guard(var: Var, seen: Array) -> Node:
    """For a value that the model's code has read, and may branch on."""
    expected = np.array(seen)

    def holds(array: Array) -> bool:
        is_float = expected.dtype.kind == "f"
        return array.shape == expected.shape and np.allclose(
            array, expected, 1e-4 * is_float, 0, equal_nan=True
        )

    return Node("read", Kind.GUARD, lambda _: [], [var], origin=holds)

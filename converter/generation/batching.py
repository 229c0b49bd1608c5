"""Frees a batch size that the file fixes at 1.

The file's own arithmetic on shapes sees a 1, as it did when it was exported. The program's shapes carry the
true size along, and an operation that would work across it raises MixedBatchError.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from converter.generation.program import MixedBatchError, PinnedBatchError, Shape
from converter.generation.sizes import Atom, Size, Sym, exact_quotient, product, substituted


def new_batch() -> Sym:
    atom = Atom("batch", least=1)
    atom.outer = 1
    return Sym({(atom,): 1})


def batch_in(size: Any) -> Atom | None:
    atoms = size.atoms() if isinstance(size, Sym) else ()
    return next((atom for atom in atoms if atom.outer is not None), None)


def batch_axis(shape: Shape) -> int | None:
    return next((axis for axis, size in enumerate(shape) if batch_in(size)), None)


def is_batch(size: Size) -> bool:
    return bool(batch_in(size)) and as_exported(size) == 1


def as_exported(size: Size) -> Any:
    if not batch_in(size):
        return size
    return substituted(size, lambda atom: 1 if atom.outer is not None else Sym({(atom,): 1}))


def exported_shape(shape: Shape) -> tuple[Any, ...]:
    return tuple(map(as_exported, shape))


def keep_apart(sizes: Iterable[Any]) -> None:
    """An operation works along these."""
    if any(map(batch_in, sizes)):
        raise MixedBatchError


def require_open(first: Size, second: Size) -> None:
    """An operation needs the two to be equal."""
    rest = [
        substituted(size, lambda atom: 1 if atom.is_open_batch else Sym({(atom,): 1}))
        for size in (first, second)
    ]
    has_batch = [size != own for size, own in zip(rest, (first, second))]
    if sum(has_batch) == 1 and rest[0] == rest[1]:
        raise PinnedBatchError


def with_batch(before: Shape, after: Shape) -> Shape:
    """`after` is what a reshape makes of one sample. Gives it with the batch where that comes to lie."""
    if (axis := batch_axis(before)) is None:
        return after
    atom = batch_in(before[axis])
    assert atom and atom.outer is not None
    outside, starts = (
        product(before[:axis]) * atom.outer,
        [product(after[:at]) for at in range(len(after) + 1)],
    )
    places = [at for at in range(len(after)) if starts[at] == outside and after[at] == 1] or [
        at
        for at in range(len(after))
        if exact_quotient(outside, starts[at]) is not None
        and exact_quotient(starts[at + 1], outside) is not None
    ]
    if not places:
        raise MixedBatchError
    if after[places[0]] == 1:
        # Of several axes of length 1, the one that has as many before it.
        place = places[min(len(places) - 1, sum(product(before[:at]) == outside for at in range(axis)))]
    else:
        # The last axis is the likeliest to be worked along.
        place = places[0] if places[-1] == len(after) - 1 else places[-1]
    moved = _lying_within(atom, exact_quotient(outside, starts[place]) or 1)
    return (*after[:place], after[place] * moved, *after[place + 1 :])


def _lying_within(atom: Atom, outer: Size) -> Sym:
    (root,) = atom.leaves
    if outer != 1 and outer not in root.derived:
        twin = root.derived[outer] = Atom(root.name, root.least)
        twin.outer, twin.leaves = outer, root.leaves
    return Sym({(root if outer == 1 else root.derived[outer],): 1})

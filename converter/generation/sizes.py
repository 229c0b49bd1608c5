"""Numbers that only a run settles, as polynomials, so that equal sizes are seen to be equal."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from itertools import count
from typing import Any, TypeAlias

_serials = count()


class Atom:
    """An unknown: a leaf such as an input's length, or a `formula` of `operands` that is no polynomial.

    Attributes:
        least: a lower bound, if one is known.
        is_open_batch: whether it is a batch size that the file declares open.
        declared: the name that the file gives to an input's size.
        outer: set for a batch size that the file fixes at 1. Where the batch is merged into a longer
            axis, this is the length of what lies outside it there.
    """

    outer: Size | None = None
    declared = ""
    is_open_batch = False

    def __init__(self, name: str = "size", least: float | None = 0, is_whole: bool = True) -> None:
        self.name, self.least, self.is_whole = name, least, is_whole
        self.formula = ""
        self.operands: tuple[Number, ...] = ()
        self.serial = next(_serials)
        self.leaves: frozenset[Atom] = frozenset([self])
        # Those made from this one, so that equal formulas give one object.
        self.derived: dict[object, Atom] = {}


Term: TypeAlias = tuple[Atom, ...]


class Sym:
    """A sum of products of atoms, with whole coefficients. `is_length` says that it was read from a shape."""

    is_length = False

    def __init__(self, terms: Mapping[Term, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda item: [a.serial for a in item[0]] or [math.inf]))
        self._key = frozenset(terms.items())

    @property
    def atom(self) -> Atom | None:
        """The atom, if it is nothing more."""
        (term, factor), *others = self.terms.items()
        return term[0] if not others and factor == 1 and len(term) == 1 else None

    def atoms(self) -> Iterator[Atom]:
        return (atom for term in self.terms for atom in term)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: Any) -> Any:
        return _arithmetic("x + y", self, other)

    def __mul__(self, other: Any) -> Any:
        return _arithmetic("x * y", self, other)

    def __sub__(self, other: Any) -> Any:
        return _arithmetic("x - y", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _arithmetic("x - y", other, self)

    def __neg__(self) -> Any:
        return self * -1

    def __floordiv__(self, other: Any) -> Any:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return floor_divide(other, self)

    __radd__, __rmul__ = __add__, __mul__


Size: TypeAlias = "int | Sym"
Number: TypeAlias = "int | float | Sym"


def unknown(name: str = "size", least: float | None = 0, is_whole: bool = True) -> Sym:
    return Sym({(Atom(name, least, is_whole),): 1})


def leaves(number: object) -> frozenset[Atom]:
    atoms = number.atoms() if isinstance(number, Sym) else ()
    return frozenset().union(*(atom.leaves for atom in atoms))


def opaque(formula: str, *operands: Number, least: float | None = None, is_whole: bool = True) -> Sym:
    """`formula` is Python, in which x, y and z stand for the operands."""
    atoms = [atom for each in operands if isinstance(each, Sym) for atom in each.atoms()]
    home = max(atoms, key=lambda atom: atom.serial)
    key = formula, operands, tuple(map(type, operands))
    if key not in home.derived:
        names = {atom.name for atom in atoms}
        atom = home.derived[key] = Atom(names.pop() if len(names) == 1 else "size", least, is_whole)
        atom.formula, atom.operands = formula, operands
        atom.leaves = frozenset().union(*(each.leaves for each in atoms))
    return Sym({(home.derived[key],): 1})


def negated(condition: Sym) -> Sym:
    if (atom := condition.atom) and atom.formula == "x == y":
        return opaque("x != y", *atom.operands, least=0)
    return opaque("not x", condition, least=0)


def as_length(size: Size) -> Size:
    if isinstance(size, Sym):
        size = Sym(size.terms)
        size.is_length = True
    return size


def is_whole(number: Number) -> bool:
    return all(atom.is_whole for atom in number.atoms()) if isinstance(number, Sym) else number % 1 == 0


def least(number: Number) -> float:
    if not isinstance(number, Sym):
        return number
    total = 0.0
    for term, factor in number.terms.items():
        bounds = [-math.inf if atom.least is None else atom.least for atom in term]
        is_bounded = not term or (factor > 0 and (len(term) == 1 or min(bounds) >= 0))
        total += factor * math.prod(bounds) if is_bounded else -math.inf
    return max(total, 0) if number.is_length else total


def is_at_most(left: Any, right: Any) -> bool:
    """Whether that is certain."""
    if not isinstance(left, Sym) and least(right) >= left:
        return True
    return least(right - left) >= 0 or right in _parts(left, "min") or left in _parts(right, "max")


def product(sizes: Iterable[Size]) -> Size:
    total: Size = reduce(operator.mul, sizes, 1)
    return total


def exact_quotient(whole: Size, part: Size) -> Size | None:
    """None unless `part` is seen to divide `whole`."""
    rest, quotient, divisor = _terms(whole), dict[Term, int](), _terms(part)
    if not divisor:
        return None
    lead = max(divisor, key=_degree)
    while rest:
        top = max(rest, key=_degree)
        atoms = list(top)
        for atom in lead:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        factor, remainder = divmod(rest[top], divisor[lead])
        if remainder:
            return None
        quotient[tuple(atoms)] = factor
        rest = _terms(_polynomial(rest) - _polynomial({tuple(atoms): factor}) * part)
    result: Size = _polynomial(quotient)
    return result


def floor_divide(left: Any, right: Any) -> Any:
    if not isinstance(left, Sym) and not isinstance(right, Sym):
        return left // right
    if not (is_whole(left) and is_whole(right)):
        return opaque("int(x // y)", left, right)
    if (exact := exact_quotient(left, right)) is not None:
        return exact
    if isinstance(right, Sym) or right < 0:
        return opaque("x // y", left, right, least=0 if least(left) >= 0 <= least(right) else None)
    # What divides goes outside, so that two spellings of one size meet.
    outside = _polynomial(
        {term: factor // right for term, factor in _terms(left).items() if factor % right == 0}
    )
    inside = left - outside * right
    if not isinstance(inside, Sym):
        return outside + inside // right
    bound = least(inside)
    return outside + opaque("x // y", inside, int(right), least=bound // right if bound > -math.inf else None)


def smaller(left: Any, right: Any) -> Any:
    return _extreme("min", left, right, is_at_most)


def larger(left: Any, right: Any) -> Any:
    return _extreme("max", left, right, lambda first, second: is_at_most(second, first))


def largest(numbers: Iterable[Any]) -> Any:
    """In one form, whatever the order in which they were compared before."""
    parts = {part for each in numbers for part in (each, *_parts(each, "max")) if not _parts(part, "max")}
    return reduce(larger, sorted(parts, key=lambda part: [(_degree(t), n) for t, n in _terms(part).items()]))


def substituted(number: Any, change: Callable[[Atom], Any]) -> Any:
    """With other values for the atoms of its polynomial."""
    if not isinstance(number, Sym):
        return number
    return sum(factor * product(map(change, term)) for term, factor in number.terms.items())


def _extreme(name: str, left: Any, right: Any, wins: Callable[[Any, Any], bool]) -> Any:
    if not isinstance(left, Sym) and not isinstance(right, Sym):
        return min(left, right) if name == "min" else max(left, right)
    if wins(left, right) or wins(right, left):
        return left if wins(left, right) else right
    left, right = sorted([left, right], key=lambda each: _degree(max(_terms(each) or [()], key=_degree)))[
        ::-1
    ]
    bound = (min if name == "min" else max)(least(left), least(right))
    whole = is_whole(left) and is_whole(right)
    return opaque(f"{name}(x, y)", left, right, least=bound if bound > -math.inf else None, is_whole=whole)


def _parts(number: Any, name: str) -> list[Number]:
    atom = number.atom if isinstance(number, Sym) else None
    if not atom or atom.formula != f"{name}(x, y)":
        return []
    return [part for each in atom.operands for part in (each, *_parts(each, name))]


def _arithmetic(formula: str, left: Any, right: Any) -> Any:
    if not all(isinstance(each, int | float | Sym) for each in (left, right)):
        return NotImplemented
    if not all(isinstance(each, Sym) or (is_whole(each) and abs(each) < 2**63) for each in (left, right)):
        bound = 0 if formula != "x - y" and least(left) >= 0 <= least(right) else None
        return opaque(formula, left, right, least=bound, is_whole=False)
    terms: dict[Term, int] = {}
    if formula == "x * y":
        for first, factor in _terms(left).items():
            for second, other in _terms(right).items():
                term = tuple(sorted(first + second, key=lambda atom: atom.serial))
                terms[term] = terms.get(term, 0) + factor * other
    else:
        terms = dict(_terms(left))
        for term, factor in _terms(right).items():
            terms[term] = terms.get(term, 0) + (factor if formula == "x + y" else -factor)
    return _polynomial(terms)


def _terms(number: Any) -> dict[Term, int]:
    if isinstance(number, Sym):
        return number.terms
    return {(): int(number)} if number and math.isfinite(number) else {}


def _polynomial(terms: Mapping[Term, int]) -> Any:
    kept = {term: factor for term, factor in terms.items() if factor}
    return Sym(kept) if any(kept) else kept.get((), 0)


def _degree(term: Term) -> tuple[int, list[int]]:
    return len(term), [atom.serial for atom in reversed(term)]

"""Says where each open size is read or how it is worked out, and gives each reshape its plainest form."""

from __future__ import annotations

from typing import Any

from converter.generation.batching import batch_in
from converter.generation.building import Rewriter, copy, current, emit
from converter.generation.program import Body, Node, Type, Var, syms
from converter.generation.sizes import Atom, Sym, product, substituted
from converter.generation.spelling import Spelling

_FARTHEST = 32


class Binding(Rewriter):
    """No Sym remains among the arguments: each is a Var of the kind "number"."""

    def __init__(self, program: Body, spelling: Spelling) -> None:
        super().__init__(program)
        self._spelling, self._counts = spelling, program.use_counts()
        self._node: Node | None = None
        self._first: dict[Sym, list[Var]] = {}

    def _new_item(self, item: Any) -> Any:
        return self._number(item) if isinstance(item, Sym) else super()._new_item(item)

    def rewrite(self, node: Node) -> Any:
        self._node = node
        if node.op == "reshape":
            op, args = self._reshape(node["x"].shape, node.output.shape)
            outputs = (
                emit(
                    op, node.output.type, x=self.new(node["x"]), **{k: self.new(v) for k, v in args.items()}
                ),
            )
        else:
            outputs = copy(node, self.arguments(node))  # type: ignore[assignment]
        self._node = None
        for var in outputs:
            for size in syms(var.shape) if var.kind == "array" and node.op != "squeeze_all" else ():
                self._first.setdefault(size, []).append(var)
        return outputs

    def _reshape(self, before: Any, after: Any) -> tuple[str, dict[str, Any]]:
        if ones := _added_ones(before, after):
            return "unsqueeze", {"new_axes": ones}
        if ones := _added_ones(after, before):
            return "squeeze", {"axes": ones}
        table, extra = self._spelling.table, abs(len(before) - len(after))
        for start in range(min(len(before), len(after))) if extra else ():
            long, short = (before, after) if len(before) > len(after) else (after, before)
            run = long[start : start + extra + 1]
            if _plainly((*long[:start], product(run), *long[start + extra + 1 :])) == _plainly(short):
                if long is before and "flatten" in table:
                    return "flatten", {"first": start, "last": start + extra}
                if long is after and "unflatten" in table and len(syms(run)) < 2:
                    return "unflatten", {"axis": start, "sizes": _with_one_left_out(run)}
        return "reshape" if after else "reshape_to", {"shape": _with_one_left_out(after)}

    def _number(self, size: Sym) -> Any:
        if (atom := size.atom) and (origin := current().origins.get(atom)) and origin.kind == "number":
            return origin
        if (holder := self._holder(size)) is not None:
            axis = _plainly(holder.shape).index(_plainly([size])[0])
            return _named(emit("size", Type("int64", (), "number"), x=holder, dimension=axis), size)
        if atom:
            operands = dict(zip("xyz", self.new(atom.operands)))
            return _named(_python(atom.formula, **operands), size)
        total = None
        for term, factor in sorted(size.terms.items(), key=lambda item: item[1] < 0):
            scale = factor if total is None else abs(factor)
            parts = [*([] if scale == 1 and term else [scale]), *(self._number(Sym({(a,): 1})) for a in term)]
            value = parts[0]
            for part in parts[1:]:
                value = _python("-y" if value == -1 else "x * y", x=value, y=part)
            total = value if total is None else _python("x + y" if factor > 0 else "x - y", x=total, y=value)
        return total

    def _holder(self, size: Sym) -> Var | None:
        """An array with an axis of that length: near the node, so that a block needs nothing from outside."""
        (wanted,), nearest = _plainly([size]), None
        var = next(iter(self._node.operands), None) if self._node else None
        for _ in range(_FARTHEST):
            if var is None or var.kind != "array" or var not in self.made:
                break
            if wanted in _plainly(var.shape):
                made: Var = self.made[var]
                if self._counts[var] > 1 or not var.node:
                    return made
                nearest = nearest or made
            var = next((each for each in var.node.operands if not each.constant), None) if var.node else None
        if nearest:
            return nearest
        if (atom := wanted.atom) and not atom.formula:
            return current().origins[atom]
        if any(each.formula for each in size.atoms()):
            visible = set(current().scope.around())
            return next(
                (var for var in self._first.get(size, ()) if var.node and var.node.scope in visible), None
            )
        return None


def _python(formula: str, **operands: Any) -> Var:
    return emit("python", Type("int64", (), "number"), formula=formula, **operands)


def _named(var: Var, size: Sym) -> Var:
    var.name = var.name or (size.atom.name if size.atom else "")
    return var


def _root(atom: Atom) -> Sym:
    return Sym({(next(iter(atom.leaves)) if atom.outer is not None else atom,): 1})


def _plainly(shape: Any) -> tuple[Any, ...]:
    """Without the record of where a batch lies within an axis."""
    return tuple(substituted(size, _root) if batch_in(size) else size for size in shape)


def _added_ones(short: Any, long: Any) -> tuple[int, ...]:
    """The axes of length 1 that are all that `long` has more."""
    rest, added = list(short), []
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return ()
    return () if rest else tuple(added)


def _with_one_left_out(shape: Any) -> tuple[Any, ...]:
    """-1 stands for the only open size, or for the one that is the hardest to say."""
    open_sizes = syms(shape)
    hard = [size for size in open_sizes if not size.atom or size.atom.formula]
    if 0 in shape or not (len(open_sizes) == 1 or hard):
        return tuple(shape)
    axis = list(shape).index((hard or open_sizes)[-1])
    return (*shape[:axis], -1, *shape[axis + 1 :])

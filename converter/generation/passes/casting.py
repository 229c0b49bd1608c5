"""Holds the program to the types that the framework has, and to the float type that was asked for."""

from __future__ import annotations

from typing import Any

from converter.errors import ConversionError
from converter.generation.building import Rewriter, copy, emit
from converter.generation.program import Body, Node, Var, variables
from converter.generation.spelling import Spelling


class Casting(Rewriter):
    """Types keep their names here. A cast to its own type is spelled with the type that holds it."""

    def __init__(self, program: Body, spelling: Spelling) -> None:
        super().__init__(program)
        self._spelling, self._is_narrow = spelling, spelling.dtype != "float32"
        if "float64" in spelling.held and any(var.dtype == "float64" for var in program.inputs):
            raise ConversionError(
                f"an input is float64, which {spelling.layout.title} would round to float32"
            )
        computing = (node for node in program.all_nodes() if node.op != "cast")
        types = {var.dtype for node in computing for var in (*node.operands, *node.outputs)}
        if lacking := types.intersection(spelling.storage_types):
            raise ConversionError(f"{spelling.layout.title} cannot compute in {min(lacking)}")

    def has_work(self) -> bool:
        return self._is_narrow or self._spelling.casts_inputs

    def new_input(self, var: Var) -> Var:
        made, spelling = super().new_input(var), self._spelling
        is_other = spelling.holding(var.dtype) != var.dtype and (var.is_float or spelling.casts_inputs)
        return _held(made) if is_other and var in self.program.inputs else made

    def rewrite(self, node: Node) -> Any:
        is_of_numbers = node.op == "where" and not variables([node["x"], node["y"]])
        if self._is_narrow and node.output.is_float and (is_of_numbers or node.op in ("normal", "uniform")):
            return _held(*copy(node, self.arguments(node)))
        return None


def _held(x: Var) -> Var:
    return emit("cast", x.type, x=x, dtype=x.dtype)

"""Writes a primitive that a framework cannot spell in terms of simpler ones, once for all frameworks."""

from __future__ import annotations

from typing import Any

from converter.errors import ConversionError
from converter.generation.building import Rewriter
from converter.generation.passes.expansions import arrays, cells, resampling, windows
from converter.generation.program import Body, Node
from converter.generation.spelling import Spelling

_EXPANSIONS = {**arrays.EXPANSIONS, **cells.EXPANSIONS, **resampling.EXPANSIONS, **windows.EXPANSIONS}
_ALWAYS_SPELLED = ("layer", "if", "loop", "check")


class Expanding(Rewriter):
    """One level of it."""

    def __init__(self, program: Body, spelling: Spelling) -> None:
        super().__init__(program)
        nodes = program.all_nodes()
        self._declined = {
            node for node in nodes if node.op not in _ALWAYS_SPELLED and not spelling.spell(node)
        }
        if lacking := sorted({node.op for node in self._declined} - _EXPANSIONS.keys()):
            raise ConversionError(*(f"{op!r} cannot be written in {spelling.layout.title}" for op in lacking))

    def has_work(self) -> bool:
        return bool(self._declined)

    def rewrite(self, node: Node) -> Any:
        return _EXPANSIONS[node.op](**self.arguments(node)) if node in self._declined else None

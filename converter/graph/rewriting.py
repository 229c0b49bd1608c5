"""The one pass that turns the file's operations into standard ones on floats."""

from __future__ import annotations

from contextlib import suppress

from converter.graph.activations import Activations
from converter.graph.constants import fold
from converter.graph.editing import Editor
from converter.graph.quantisation import refuse, refuse_remaining_codes
from converter.graph.rewrites import QUANTISED, REWRITES
from converter.graph.rewrites.late_scales import LATE_SCALES
from converter.graph.shapes import infer_shape
from converter.graph.values import MALFORMED, FloatGraph, Op
from converter.graph.writing import HALF_CODES, HALVES, OpWriter


def rewrite(graph: FloatGraph) -> None:
    rewriter = _Rewriter(graph)
    for op in graph.ops:
        rewriter.visit(op)
    rewriter.editor.settle()
    refuse_remaining_codes(graph)
    graph.is_exact &= not _computes_in_half(graph)


class _Rewriter:
    def __init__(self, graph: FloatGraph) -> None:
        self._graph = graph
        self.editor = Editor(graph)
        self._activations = Activations(self.editor)

    def visit(self, op: Op) -> None:
        if op in self.editor.gone:
            return
        if op.type == "DequantizeLinear":
            with suppress(*MALFORMED):
                self._activations.dequantise(op)
        elif (parts := self._parts(op)) is not None:
            self.editor.replace(op, parts)
            for part in parts:
                if fold(part, self._graph):
                    self.editor.remove(part)
                self.visit(part)
        if op not in self.editor.gone:
            infer_shape(op)

    def _parts(self, op: Op) -> list[Op] | None:
        """None if the operation stays as it is, which one that is not understood does too."""
        key = op.domain, op.type
        if key not in REWRITES and key not in LATE_SCALES:
            return None
        writer = OpWriter(op)
        try:
            results = REWRITES[key](writer, op) if key in REWRITES else None
            if results is None and key in LATE_SCALES:
                results = LATE_SCALES[key](writer, op, self.editor)
            parts = None if results is None else writer.finish(results)
        except MALFORMED as error:
            if key in QUANTISED and (codes := [value for value in op.inputs if value.holds_codes]):
                refuse(self._graph, op, max(codes, key=lambda value: value.weight.tensor.size), error)
            return None
        writer.report_to(self._graph)
        return parts


def _computes_in_half(graph: FloatGraph) -> bool:
    if any(value.declared and value.declared.dtype in HALVES for value in graph.inputs):
        return True
    for op in graph.ops:
        if op.type == "Cast" and op.attributes.get("to") in HALF_CODES:
            return True
        # A lookup rounds nothing, so its table may be widened afterwards at no loss.
        for value in op.inputs if op.type != "Gather" else ():
            if value.constant and value.constant.tensor.dtype.name in HALVES:
                return True
    return False

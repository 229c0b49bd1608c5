"""Changes the graph while it is being built, and keeps its links true."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from converter.graph.values import Body, FloatGraph, Op, Value


class Editor:
    """The bodies' lists change only in `settle`, so that each edit takes constant time."""

    def __init__(self, graph: FloatGraph) -> None:
        self.graph = graph
        self.gone: set[Op] = set()
        self._after: dict[Op, list[Op]] = {}

    def insert(self, ops: Sequence[Op], after: Op) -> None:
        self._after.setdefault(after, []).extend(ops)
        for op in ops:
            op.link()

    def replace(self, op: Op, parts: Sequence[Op]) -> None:
        """`parts` make the outputs that are still needed."""
        self.insert(parts, after=op)
        self.remove(op)

    def bypass(self, op: Op, source: Value) -> None:
        """Those who read the operation's output get `source`."""
        output = op.output
        if output.is_output:
            self.replace(op, [op.like("Identity", [source], outputs=[output])])
            return
        source.shape = output.shape if source.shape is None else source.shape
        for reader in list(output.consumers):
            self.redirect(reader, output, source)
        self.remove(op)

    def redirect(self, reader: Op, old: Value, new: Value) -> None:
        reader.inputs = [new if value is old else value for value in reader.inputs]
        del old.consumers[reader]
        if new.constant is None:
            new.consumers[reader] = None

    def remove(self, op: Op) -> None:
        """With it go the operations that worked only for it."""
        waiting = [op]
        while waiting:
            self.gone.add(op := waiting.pop())
            for value in op.inputs:
                value.consumers.pop(op, None)
                maker = value.producer
                is_idle = maker and not any(out.consumers or out.is_output for out in maker.outputs)
                if maker and is_idle and maker not in self.gone and not maker.bodies:
                    waiting.append(maker)

    def settle(self) -> None:
        if self.gone or self._after:
            self._settle(self.graph.main)
            self.graph.ops = list(self.graph.main.all_ops())

    def _settle(self, body: Body) -> None:
        body.ops = list(self._expanded(body.ops))
        for op in body.ops:
            for inner in op.bodies.values():
                self._settle(inner)

    def _expanded(self, ops: Sequence[Op]) -> Iterator[Op]:
        waiting = list(reversed(ops))
        while waiting:
            op = waiting.pop()
            if op not in self.gone:
                yield op
            waiting += reversed(self._after.get(op, ()))

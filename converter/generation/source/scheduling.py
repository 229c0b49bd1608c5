"""Puts a body's nodes in an order in which each repeat of a block is a run of its own."""

from __future__ import annotations

from itertools import accumulate

from converter.generation.program import Body, Node, Var, in_order

# A value that is read across this many layers belongs to none of them.
_LONG_SPAN = 2


def scheduled(body: Body) -> list[Node | Var]:
    """The body's constants are among them, each before its first use."""
    depths: dict[Node | None, int] = {}
    for node in body.nodes:
        depths[node] = (
            1 + max((depths.get(var.node, 0) for var in node.reads), default=0) + 4 * _is_layer(node)
        )
    nodes = in_order(body, lambda node: sorted(node.reads, key=lambda var: -depths.get(var.node, 0)))
    steps: dict[Node | Var, None] = {}
    for node in nodes:
        steps |= dict.fromkeys(var for var in node.operands if var.constant)
        steps[node] = None
    steps |= dict.fromkeys(var for var in body.results if isinstance(var, Var) and var.constant)
    return _with_shared_values_first(list(steps))


def _is_layer(step: Node | Var) -> bool:
    return isinstance(step, Node) and (
        bool(step.bodies) or (step.op == "layer" and step["kind"] != "embedding")
    )


def _with_shared_values_first(steps: list[Node | Var]) -> list[Node | Var]:
    """A mask or a size that many layers read moves up, out of the first of them."""
    places = {step: at for at, step in enumerate(steps)}
    layers = list(accumulate(map(_is_layer, steps), initial=0))
    makers: list[list[int]] = []
    readers: dict[int, list[int]] = {}
    # The latest layer that each step depends on.
    anchors: list[int] = []
    for at, step in enumerate(steps):
        sources = (var.node or var for var in step.reads) if isinstance(step, Node) else ()
        makers.append([places[source] for source in sources if source in places])
        anchors.append(at if _is_layer(step) else max((anchors[maker] for maker in makers[at]), default=-1))
        for maker in makers[at]:
            readers.setdefault(maker, []).append(at)
    moves = {at for at, own in readers.items() if layers[own[-1]] - layers[own[0]] >= _LONG_SPAN}
    for at in reversed(range(len(steps))):
        if at in moves and layers[at] > layers[anchors[at] + 1]:
            moves.update(makers[at])
        else:
            moves.discard(at)
    keys: list[tuple[int, int]] = []
    for at in range(len(steps)):
        earliest = max((keys[maker][0] for maker in makers[at]), default=-1)
        keys.append((earliest, at + 1) if at in moves else (at, 0))
    return [step for _, step in sorted(zip(keys, steps), key=lambda pair: pair[0])]

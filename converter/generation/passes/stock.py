"""Puts the framework's stock layers in the place of operations on parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from converter.generation.building import Rewriter, current, emit_several
from converter.generation.primitives import shaping
from converter.generation.primitives.maps import Window, window_of
from converter.generation.program import Body, Node, Var, items, syms
from converter.generation.spelling import Spelling, Stock
from converter.layers import Layer
from converter.tensor import Entry, steps


class _Use(NamedTuple):
    """A layer as the program has it. `axis` is the one that it works along, for a layer of vectors."""

    kind: str
    x: Var
    weights: Mapping[str, Var | None]
    attributes: Mapping[str, Any]
    name: str
    axis: int | None = None
    state: Any = None
    pads: Sequence[tuple[Any, Any]] = ()


def with_stock_layers(program: Body, spelling: Spelling) -> Body:
    """A parameter that is used in two ways belongs to no layer, and so stays one parameter."""
    banned: set[Var] = set()
    while True:
        fusing = _Fusing(program, spelling, banned)
        result = fusing.run()
        owners: dict[Var, set[Stock | None]] = {var: {None} for var in result.use_counts() if var.constant}
        for node in result.all_nodes():
            for var in fusing.weights.get(node.args.get("stock"), ()):
                owners.setdefault(var, set()).add(node["stock"])
        shared = {var for var, each in owners.items() if len(each) > 1 and var.is_trainable}
        if not shared:
            return result
        banned |= shared


class _Fusing(Rewriter):
    def __init__(self, program: Body, spelling: Spelling, banned: set[Var]) -> None:
        super().__init__(program)
        self._spelling, self._banned, self._counts = spelling, banned, program.use_counts()
        self._stocks: dict[object, Stock | None] = {}
        self.weights: dict[Stock | None, list[Var]] = {}

    def rewrite(self, node: Node) -> Any:
        for use in self._uses(node):
            weights = {role: var for role, var in use.weights.items() if var is not None}
            if not all(
                var.is_trainable and var.dtype == "float32" and var not in self._banned
                for var in weights.values()
            ):
                continue
            key = use.kind, tuple(weights.items()), tuple(use.attributes.items())
            if key not in self._stocks:
                tensors = {role: _canonical(use.kind, role, var) for role, var in weights.items()}
                self._stocks[key] = self._spelling.stock(Layer(use.kind, "", tensors, dict(use.attributes)))
            if stock := self._stocks[key]:
                self.weights[stock], current().name = list(weights.values()), use.name
                x = self.new(use.x)
                args = {"x": shaping.pad(x, use.pads) if use.pads else x, "state": self.new(use.state)}
                args |= {"stock": stock, "kind": use.kind, "along": use.axis}
                return emit_several("layer", [var.type for var in node.outputs], args)
        return None

    def _uses(self, node: Node) -> Iterator[_Use]:
        """The ways to see the node as the end of a layer, the best first."""
        if node.op == "add" and (found := self._with_constant(node)):
            inner, bias = found
            for use in self._uses(inner) if inner.op != "add" else ():
                axis = 1 if use.axis is None else use.axis
                is_free = use.kind in _BIASED and use.weights.get("bias") is None
                if is_free and _lies_along(bias, node.output, axis):
                    yield use._replace(weights={**use.weights, "bias": bias})
        elif node.op == "mul" and (found := self._with_constant(node)):
            yield from _norms(*found)
        elif node.op in _PLAIN:
            yield from _PLAIN[node.op](node)

    def _with_constant(self, node: Node) -> tuple[Node, Var] | None:
        for one, other in ((node["x"], node["y"]), (node["y"], node["x"])):
            is_pair = isinstance(one, Var) and isinstance(other, Var) and other.constant
            if is_pair and one.node and self._counts[one] == 1 and one.shape == node.output.shape:
                return one.node, other
        return None


def _lies_along(vector: Var, x: Var, axis: int) -> bool:
    shape = (1,) * (x.rank - vector.rank) + vector.shape
    return x.rank > axis and shape == shaping.changed((1,) * x.rank, axis, x.shape[axis])


def _canonical(kind: str, role: str, var: Var) -> Entry:
    assert var.constant
    if role in ("input", "hidden") or kind in ("lstm", "gru", "rnn"):
        return var.constant
    if role == "weight" and kind in ("conv", "conv_transpose", "embedding", "linear"):
        return steps.transpose(var.constant) if kind == "linear" else var.constant
    return steps.reshape(var.constant, [-1])


def _norms(node: Node, weight: Var) -> Iterator[_Use]:
    result, weights = node.output, {"weight": weight}
    plain = node["x"] if node.op == "reshape" else result
    if plain.op != "standardise":
        return
    assert plain.node
    x, axes, stated, name = (
        plain["x"],
        plain["axes"],
        {"epsilon": plain["epsilon"], "rank": result.rank},
        plain.node.name,
    )
    if plain is result and len(axes) == 1 and _lies_along(weight, x, axes[0]):
        yield _Use("layer_norm" if plain["centres"] else "rms_norm", x, weights, stated, name, axes[0])
    source = x["x"] if plain is not result and x.op == "reshape" else x
    is_grouped = (
        axes == tuple(range(2, x.rank)) and source.shape == result.shape and x.shape[0] == source.shape[0]
    )
    is_grouped = is_grouped and _lies_along(weight, source, 1) and not syms(x.shape[1])
    if plain["centres"] and is_grouped and source.shape[1] % x.shape[1] == 0:
        yield _Use("group_norm", source, weights, stated | {"groups": x.shape[1]}, name)


def _linear(node: Node) -> Iterator[_Use]:
    if node["y"].rank == 2 and node["x"].rank > 1:
        yield _Use("linear", node["x"], {"weight": node["y"]}, {}, node.name, node["x"].rank - 1)


def _conv(node: Node) -> Iterator[_Use]:
    window, x = window_of(node), node["x"]

    def use(own: Window, **more: Any) -> _Use:
        stated = {"window": own, "group": node["groups"]}
        return _Use(node.op, x, {"weight": node["weight"], "bias": node["bias"]}, stated, node.name, **more)

    if not syms(window.pads):
        yield use(window)
    if node.op == "conv" and window.is_padded:
        yield use(window.unpadded(), pads=((0, 0), (0, 0), *window.pads))


def _batch_norm(node: Node) -> Iterator[_Use]:
    weights = {role: node[role] for role in ("weight", "bias", "mean", "variance")}
    stated = {"epsilon": node["epsilon"], "momentum": node["momentum"], "rank": node["x"].rank}
    if all(var.shape == node["x"].shape[1:2] for var in weights.values()):
        yield _Use("batch_norm", node["x"], weights, stated, node.name)


def _prelu(node: Node) -> Iterator[_Use]:
    x, slope = node["x"], node["slope"]
    if x.shape == node.output.shape and x.rank > 1 and (set(slope.shape) <= {1} or _lies_along(slope, x, 1)):
        yield _Use("prelu", x, {"weight": slope}, {"input_rank": x.rank}, node.name)


def _embedding(node: Node) -> Iterator[_Use]:
    indices = node["indices"]
    # No stock layer counts from the end.
    source = indices["x"] if indices.op == "reshape" else indices
    stated = source.constant.tensor.numpy().ravel().tolist() if source.constant else []
    stated = items(
        [
            source["values"] if source.op == "array" else stated,
            source["start"] if source.op == "arange" else 0,
        ]
    )
    counts_back = any(isinstance(index, int) and index < 0 for index in stated)
    if node["x"].rank == 2 and node["axis"] == 0 and not counts_back:
        yield _Use("embedding", indices, {"weight": node["x"]}, {}, node.name)


def _recurrent(node: Node) -> Iterator[_Use]:
    stated = {name: node[name] for name in ("direction", "activations", "clip", "linear_before_reset")}
    stated |= {"is_whole": node.op == "recurrent", "has_state": node["state"] is not None}
    if node["lengths"] is None and node["peephole"] is None:
        weights = {role: node[role] for role in ("input", "hidden", "bias")}
        yield _Use(node["kind"], node["x"], weights, stated, node.name, state=node["state"])


_BIASED = ("conv", "conv_transpose", "linear", "layer_norm", "group_norm")
_PLAIN = {
    "matmul": _linear,
    "conv": _conv,
    "conv_transpose": _conv,
    "batch_norm": _batch_norm,
    "prelu": _prelu,
    "take": _embedding,
    "recurrent": _recurrent,
    "sweep": _recurrent,
}

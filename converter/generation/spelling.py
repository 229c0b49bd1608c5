"""What a framework says about its source: a table of spellings for the primitives, and its stock layers.

A template is Python source. Its names are holes, filled from the node's arguments, except those that the
framework imports. `self.member` stands for a layer or a parameter of the class.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from converter.generation.primitives.shaping import ALL
from converter.generation.program import Node, Var
from converter.layers import Layer
from converter.mapping.layout import Layout, Parameters
from converter.tensor import Entry


class Code(NamedTuple):
    """`holes` join the node's arguments. `targets` spells the outputs, as in "y0, (y1, y2)"."""

    template: str
    holes: Mapping[str, Any] = {}
    targets: str = ""


def code(template: str, /, **holes: Any) -> Code:
    return Code(template, holes)


class Stock:
    """A layer or an array that a class owns: the statements that make it, its use, and its weights.

    `class_name` is that of the framework's layer, and empty for an array.
    """

    def __init__(self, class_name: str, making: Code, use: Code, weights: Parameters) -> None:
        self.class_name, self.making, self.use, self.weights = class_name, making, use, weights


class Owned(NamedTuple):
    """An attribute of a class, as far as the names in a weights file depend on it.

    Attributes:
        weights: a stock layer's, by the layout's names; an array's own has the name "".
        members: a block's attributes, or the items of a list, whose `class_name` is "list".
    """

    attribute: str
    class_name: str
    weights: Parameters
    members: Sequence[Owned] = ()
    is_trainable: bool = True


# A function may decline a node by giving None. The node is then expanded into simpler ones.
Spell: TypeAlias = str | Callable[[Node], Code | None]


class Spelling:
    """Attributes:
    imports: by the name that each binds, in the order that they are written.
    defaults: by keyword, the value at which it is left out.
    helpers: functions that are written into the source if it uses them.
    context: names that a method binds first if it uses them. `x` is one of its arrays.
    types: the spelling of each element type, where `type_template` does not give it.
    held: the type in which an array of a type that the framework lacks is held.
    reserved: the attributes that the base class has.
    """

    layout: ClassVar[Layout]
    package: ClassVar[str]
    requirement: ClassVar[str]
    weights_file: ClassVar[str] = "model.safetensors"
    imports: ClassVar[Mapping[str, str]]
    table: ClassVar[Mapping[str, Spell]]
    defaults: ClassVar[Mapping[str, Any]]
    helpers: ClassVar[Mapping[str, str]] = {}
    context: ClassVar[Mapping[str, str]] = {}
    type_template: ClassVar[str]
    types: ClassVar[Mapping[str, str]] = {}
    held: ClassVar[Mapping[str, str]] = {}
    # Types that it can hold and cast, but not compute in.
    storage_types: ClassVar[tuple[str, ...]] = ()
    reserved: ClassVar[str]
    # The axis order that its attention wants of [batch, heads, length, width], and its convs of a kernel.
    attention_order: ClassVar[tuple[int, ...]] = (0, 1, 2, 3)
    kernel_is_last: ClassVar[bool] = False
    # Whether an input of a type that is `held` as another must be cast first.
    casts_inputs: ClassVar[bool] = False

    base_class: ClassVar[str] = "nn.Module"
    model_class: ClassVar[str] = "nn.Module"
    method: ClassVar[str] = "__call__"
    list_template: ClassVar[str] = "items"
    # What `__init__` takes after a block's own arguments, what a block is given for it, and its fixed lines.
    more_parameters: ClassVar[tuple[str, ...]] = ()
    more_arguments: ClassVar[tuple[str, ...]] = ()
    first_lines: ClassVar[tuple[str, ...]] = ("super().__init__()",)
    last_lines: ClassVar[tuple[str, ...]] = ()
    # Whether the model takes several inputs as one list, and what it takes after them.
    takes_a_list: ClassVar[bool] = False
    more_inputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, dtype: str = "float32") -> None:
        """`dtype` takes the place of float32."""
        self.dtype = dtype

    def spell(self, node: Node) -> Code | None:
        spell = self.table.get(node.op)
        return Code(spell) if isinstance(spell, str) else spell and spell(node)

    def holding(self, dtype: str) -> str:
        held = self.held.get(dtype, dtype)
        return self.dtype if held == "float32" else held

    def type_name(self, dtype: str) -> str:
        held = self.holding(dtype)
        return self.types.get(held) or self.type_template.format(held)

    def stock(self, layer: Layer) -> Stock | None:
        """None if the framework has no such layer."""
        spell = getattr(self, f"_{layer.kind}", None)
        try:
            stock: Stock | None = spell and spell(layer)
        except ValueError:  # The layout cannot hold its weights.
            return None
        return stock

    def layer(
        self,
        layer: Layer,
        template: str,
        use: str | Code = "self.member(x)",
        variant: str | None = None,
        **holes: Any,
    ) -> Stock:
        """`template` calls the layer's class."""
        class_name = template.removeprefix("built(").partition("(")[0].rpartition(".")[2]
        making = Code(f"self.member = {template}", holes)
        return Stock(
            class_name,
            making,
            use if isinstance(use, Code) else Code(use),
            self.layout.parameters(layer, variant),
        )

    def array(self, var: Var, start: str | None) -> tuple[str, str]:
        """The templates that make and read a constant. A parameter starts as "zeros", "ones" or "normal"."""
        raise NotImplementedError

    def ending(self) -> str:
        """The source of `build` and `load`."""
        raise NotImplementedError

    def keys(self, members: Sequence[Owned], prefix: str = "") -> dict[str, Entry]:
        """The content of the weights file."""
        entries: dict[str, Entry] = {}
        for member in members:
            path = prefix + member.attribute
            entries |= {f"{path}.{name}".rstrip("."): entry for name, entry in member.weights.items()}
            entries |= self.keys(member.members, f"{path}.")
        return entries


def compact(sizes: Sequence[Any]) -> Any:
    """One number for all axes, if they are alike."""
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def indexed(rank: int, parts: Mapping[int, str]) -> str:
    """The template that indexes `x` on those axes."""
    texts = [parts.get(axis, ":") for axis in range(max(parts) + 1)]
    if min(parts) > 1 and max(parts) == rank - 1:
        texts[: min(parts)] = ["..."]
    return f"x[{', '.join(texts)}]"


def _slice(node: Node) -> Code:
    parts, holes = {}, dict[str, Any]()
    for axis, bounds in enumerate(node["index"]):
        if bounds != ALL:
            own = {f"{name}{axis}": bound for name, bound in zip(("start", "stop", "step"), bounds)}
            texts = ["" if bound is None else name for name, bound in own.items()]
            parts[axis] = ":".join(texts[: 2 if bounds[2] == 1 else 3])
            holes |= own
    return Code(indexed(node["x"].rank, parts), holes)


def _unsqueeze(node: Node) -> Code:
    return Code(indexed(node.output.rank, dict.fromkeys(node["new_axes"], "None")))


def _gather(node: Node) -> Code:
    return code("x[indices]", indices=node["indices"][0] if len(node["indices"]) == 1 else node["indices"])


def prefixed(prefix: str, names: str, arguments: str = "x") -> dict[str, Spell]:
    """Primitives that are functions of one module. A name may be "primitive=function"."""
    pairs = (name.partition("=") for name in names.split())
    return {op: f"{prefix}.{function or op}({arguments})" for op, _, function in pairs}


def clip_or_bound(prefix: str) -> Spell:
    def spell(node: Node) -> Code:
        if node["low"] is None or node["high"] is None:
            return Code(f"{prefix}.minimum(x, high)" if node["low"] is None else f"{prefix}.maximum(x, low)")
        return Code(f"{prefix}.clip(x, low, high)")

    return spell


def filling(prefix: str, more: str = "") -> Spell:
    def spell(node: Node) -> Code:
        name = {0: "zeros", 1: "ones"}.get(node["value"])
        return Code(f"{prefix}.{name or 'full'}(shape, {'' if name else 'value, '}dtype=dtype{more})")

    return spell


def counting(prefix: str, more: str = "") -> Spell:
    def spell(node: Node) -> Code:
        bounds = "start, stop, step" if node["step"] != 1 else "start, stop" if node["start"] != 0 else "stop"
        return Code(f"{prefix}.arange({bounds}, dtype=dtype{more})")

    return spell


def turning(swap: str, permute: str) -> Spell:
    """`swap` exchanges the axes `first` and `second`."""

    def spell(node: Node) -> Code:
        moved = [axis for axis, source in enumerate(node["order"]) if axis != source]
        return code(swap, first=moved[0], second=moved[1]) if len(moved) == 2 else Code(permute)

    return spell


def fourier(library: str, joined: str) -> str:
    """The source of the helper `fft`."""
    return f'''
def fft(real, imaginary):
    """The Fourier transform along the last axis, as its two parts."""
    spectrum = {library}.fft.fft({joined})
    return spectrum.real, spectrum.imag
'''


def box_choice(to_numpy: str, from_numpy: str) -> str:
    """The source of the helper `best_boxes`."""
    return f'''
def best_boxes(low, high, scores, most, overlap, floor):
    """Non-maximum suppression. Each row of the result is a sample, a class and a box."""
    low, high, scores = ({to_numpy} for x in (low, high, scores))
    areas, kept = (high - low).prod(-1), []
    for sample, label in np.ndindex(scores.shape[:2]):
        own, area = scores[sample, label], areas[sample]
        waiting = np.argsort(-own, kind="stable")[: (own > floor).sum()]
        for _ in range(min(most, len(waiting))):
            if not len(waiting):
                break
            best, waiting = waiting[0], waiting[1:]
            kept.append((sample, label, best))
            start = np.maximum(low[sample, best], low[sample, waiting])
            end = np.minimum(high[sample, best], high[sample, waiting])
            shared = (end - start).clip(0).prod(-1)
            waiting = waiting[shared <= overlap * (area[best] + area[waiting] - shared)]
    return {from_numpy}(np.array(kept, np.int64).reshape(-1, 3))
'''


_OPERATORS = {
    **{
        "add": "+",
        "sub": "-",
        "mul": "*",
        "div": "/",
        "floordiv": "//",
        "mod": "%",
        "pow": "**",
        "matmul": "@",
    },
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"},
}
# What most array libraries spell as numpy does.
COMMON: dict[str, Spell] = {
    **{op: f"x {sign} y" for op, sign in _OPERATORS.items()},
    "neg": "-x",
    "not": "~x",
    "fixed": "x",
    "slice": _slice,
    "select": lambda node: Code(indexed(node["x"].rank, {node["axis"]: "position"})),
    "take": lambda node: Code(indexed(node["x"].rank, {node["axis"]: "indices"})),
    "gather": _gather,
    "unsqueeze": _unsqueeze,
    "reshape": "x.reshape(*shape)",
    "reshape_to": "x.reshape(shape)",
    "squeeze": "x.squeeze(axes)",
    "squeeze_all": "x.squeeze()",
    "size": "x.shape[dimension]",
    "item": "x.item()",
    "python": lambda node: Code(node["formula"]),
    "fft": "fft(real, imaginary)",
    "best_boxes": "best_boxes(low, high, scores, most, overlap, floor)",
    "list": "[*xs]",
    "append": "[*items, x]",
}

"""Pieces of which the frameworks' tables are made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from converter.generation.primitives.shaping import ALL
from converter.generation.program import Node
from converter.generation.spelling import Code, Spell, code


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


def joining(prefix: str) -> dict[str, Spell]:
    """`concat` and `stack`, for a library that wants a list. A sequence that the model builds is one."""

    def spell(template: str) -> Spell:
        return lambda node: Code(template.format("[*xs]" if isinstance(node["xs"], tuple) else "xs"))

    return {
        "concat": spell(f"{prefix}.concatenate({{}}, axis)"),
        "stack": spell(f"{prefix}.stack({{}}, new_axis)"),
    }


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

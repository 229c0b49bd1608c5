"""Names for classes, attributes and variables. Text from a model gets here only through `identifier`."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from itertools import takewhile

from converter.generation.source.blocks import Block, Instance, Series
from converter.generation.source.statements import Member, Routine
from converter.layers.names import MERGED

MODEL_CLASS = "Model"
_LONGEST, _COMFORTABLE = 32, 20
_MOST_COMPARED = 8
_USUAL = "xyzuvw"
# Exporters' own names for constants say nothing.
_MADE_UP = re.compile(
    r"(?i)(onnx::|_?v(al)?_\d|const|ortshared|parameter\d|initializer|stateful_?partitioned|identity|[\d_]*$|\w*_output_\d)"
)
_SHORT = {
    "conv_transpose": "deconv",
    "batch_norm": "bn",
    "layer_norm": "norm",
    "rms_norm": "norm",
    "group_norm": "norm",
}
# Python's own names that the source uses, and those that ruff finds ambiguous.
BUILTINS = "self super range len int float bool min max abs list tuple zip str l input type id filter map"


def identifier(text: str) -> str:
    """Lower-case ASCII, or "" if nothing of it is left."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text[-200:]).lower())
    while len("_".join(words)) > _LONGEST and words[1:]:
        del words[0]
    return "_".join(words)[:_LONGEST]


class Namespace:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.reserved = {*reserved, *keyword.kwlist, *keyword.softkwlist}
        self.taken: set[str] = set()
        self._numbers: dict[str, int] = {}
        # The plain names that have been given out, each with its rank; and a heap of those given back.
        self._ranks: dict[str, int] = {}
        self._spare: list[tuple[int, str]] = []

    def plain(self) -> str:
        """The first that is free of x, y, z, u, v, w, x1, x2 and so on."""
        while True:
            if self._spare:
                _, name = heappop(self._spare)
            else:
                rank = len(self._ranks)
                name = _USUAL[rank] if rank < len(_USUAL) else f"x{rank - len(_USUAL) + 1}"
                self._ranks[name] = rank
            if self.is_free(name):
                self.taken.add(name)
                return name

    def release(self, name: str) -> None:
        self.taken.discard(name)
        if name in self._ranks:
            heappush(self._spare, (self._ranks[name], name))

    def is_free(self, name: str) -> bool:
        return name not in self.taken and name not in self.reserved

    def fresh(self, wanted: str, kind: str = "value") -> str:
        stem = wanted or kind
        stem = f"{kind}_{stem}" if stem[0].isdigit() else f"{stem}_{kind}" if stem in self.reserved else stem
        name = stem
        while not self.is_free(name):
            self._numbers[stem] = self._numbers.get(stem, 1) + 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{self._numbers[stem]}"
        self.taken.add(name)
        return name


def telling(name: str) -> str:
    """As an identifier, or "" if an exporter made it up."""
    return "" if _MADE_UP.match(name) else identifier(name).lstrip("0123456789_")


def shared_words(names: Sequence[str]) -> str:
    """What the names of one input have in common, in all instances."""
    first, *others = (telling(name).split("_") for name in names)
    return "_".join(word for word in first if all(word in other for other in others)).lstrip("0123456789_")


def members_of(routine: Routine) -> list[Member]:
    return list(dict.fromkeys(statement.member for statement in routine.all_statements() if statement.member))


def _path(member: Member) -> list[str]:
    """Where it was in the original model."""
    if isinstance(member, Instance):
        return _parent([path for path in map(_path, members_of(member.routine)) if path])
    if isinstance(member, Series):
        paths = list(map(_path, member.instances))
        return _parent(paths) if all(paths) else []
    name = MERGED.sub("", member.name[-1000:])
    return [] if _MADE_UP.match(name) else list(filter(None, map(identifier, re.split(r"[./]", name))))


def _parent(paths: Sequence[list[str]], keeps_lists: bool = False) -> list[str]:
    """The module that holds most of them."""
    prefix: list[str] = []
    while paths:
        inside = [path[len(prefix) :] for path in paths if path[: len(prefix)] == prefix]
        word, count = (Counter(rest[0] for rest in inside if rest).most_common(1) or [("", 0)])[0]
        if count < 0.75 * len(paths) or not any(rest[1:] for rest in inside):
            break
        prefix.append(word)
    # "layers_0" says more than "0".
    is_list = any(path[len(prefix) :][:1] == ["1"] for path in paths) and not (
        prefix and prefix[-1].isdigit()
    )
    return prefix[:-1] if is_list and keeps_lists else prefix


def _shared_start(words: Sequence[Sequence[str]]) -> int:
    return sum(1 for _ in takewhile(lambda each: len(set(each)) == 1, zip(*words)))


def _ending(twins: Sequence[Member], parents: Sequence[list[str]]) -> list[str]:
    """The words with which one member's name ends in every instance."""
    paths = [path[_shared_start([path[:-1], parent]) :] for path, parent in zip(map(_path, twins), parents)]
    words = ["_".join(path).split("_")[::-1] for path in paths if path]
    return words[0][: _shared_start(words)][::-1] if len(words) == len(paths) else []


def attributes(routines: Sequence[Routine], names: Namespace, classes: dict[Block, str]) -> dict[Member, str]:
    """The shortest telling end of each recovered name, and else its kind with a number."""
    owned = [members_of(routine) for routine in (routines[0], *routines[1:][-_MOST_COMPARED:])]
    parents = [_parent([path for path in map(_path, each) if path], len(routines) == 1) for each in owned]
    members, rests = owned[0], {twins[0]: _ending(twins, parents) for twins in zip(*owned)}
    endings = Counter(tuple(rest[at:]) for rest in rests.values() for at in range(len(rest)))
    wanted = {}
    for member, rest in rests.items():
        starts = [
            at
            for at, word in enumerate(rest)
            if not word.isdigit() and (not at or endings[tuple(rest[at:])] == 1)
        ]
        texts = ["_".join(rest[at:]) for at in starts] or ["_".join(rest) * (len(routines) == 1)]
        name = next((text for text in texts if len(text) <= _COMFORTABLE), texts[-1])
        wanted[member] = name if len(name) <= _LONGEST else ""
    kinds = {member: _kind(member, classes) for member in members}
    totals, seen = Counter(kinds[member] for member in members if not wanted[member]), Counter[str]()
    result = {}
    for member, kind in kinds.items():
        if not wanted[member]:
            seen[kind] += 1
            wanted[member] = f"{kind}{'_' * kind[-1].isdigit()}{seen[kind]}" if totals[kind] > 1 else kind
        result[member] = names.fresh(wanted[member], kind)
    return result


def _kind(member: Member, classes: dict[Block, str]) -> str:
    if isinstance(member, Instance | Series):
        kind = identifier(classes[member.block].rstrip("0123456789"))
        kind = "block" if kind.endswith("block") else kind
        return f"{kind}s" if isinstance(member, Series) else kind
    return _SHORT.get(member.kind, member.kind)


def class_names(blocks: Sequence[Block]) -> dict[Block, str]:
    names = Namespace([MODEL_CLASS])
    return {block: names.fresh(_class_name(block)) for block in blocks}


def _class_name(block: Block) -> str:
    statements = block.routine.statements
    ops = Counter(statement.op for statement in statements)
    depth = sum(ops[op] for op in ("linear", "call", "series"))
    if ops["series"]:
        return "Stage"
    if ops["attention"] or (ops["softmax"] and ops["matmul"]):
        return "TransformerBlock" if depth > 4 or ops["layer_norm"] + ops["rms_norm"] > 1 else "Attention"
    if ops["lstm"] or ops["gru"] or ops["rnn"]:
        return "RecurrentBlock"
    if ops["mean"] and statements[-1].op == "mul" and ops["conv"] + ops["linear"] == 2:
        return "SqueezeExcite"
    readers = (
        [
            statement.op
            for statement in statements
            for var in statement.operands
            if var is block.routine.inputs[0]
        ]
        if block.routine.inputs
        else []
    )
    if len(readers) > 1 and ops["add"] and len(members_of(block.routine)) > 1:
        return "ResidualBlock"
    return (
        "ConvBlock"
        if ops["conv"] or ops["conv_transpose"]
        else "FeedForward"
        if ops["linear"] > 1
        else "Block"
    )

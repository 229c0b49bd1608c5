"""Repeated runs of statements become one class, and a chain of its instances becomes a list."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from converter.generation.program import Var
from converter.generation.source.repeats import Repeat, best_repeat, boundary
from converter.generation.source.statements import Member, Routine, Statement

_MOST_BLOCKS = 40
# Each block takes a search of all that is left. A real model shrinks fast, and stays within these bounds
# on the statements searched: a fixed number, and a number for each that it began with.
_SEARCHED_ANYWAY, _SEARCHES_OF_EACH = 40_000, 4


class Block:
    """A class. Its instances' routines have statements of the same kinds, wired alike."""

    def __init__(self) -> None:
        self.instances: list[Instance] = []
        # Those of its method, once that is written.
        self.input_names: list[str] = []

    @property
    def routine(self) -> Routine:
        return self.instances[0].routine


class Instance(Member):
    kind = "block"

    def __init__(self, block: Block, routine: Routine) -> None:
        self.block, self.routine = block, routine
        block.instances.append(self)


class Series(Member):
    """Instances of one block, each of which takes what the one before it gives."""

    kind = "blocks"

    def __init__(self, instances: list[Instance]) -> None:
        self.instances, self.block = instances, instances[0].block


class Chain(Statement):
    """Calls a series in a loop, or one instance several `times`.

    `carried` gives, for each output, the operand that it replaces.
    """

    def __init__(self, calls: Sequence[Statement], carried: tuple[int, ...]) -> None:
        super().__init__("series", calls[0].operands, calls[-1].outputs)
        instances = list(dict.fromkeys(call.member for call in calls if isinstance(call.member, Instance)))
        self.member = Series(instances) if instances[1:] else instances[0]
        self.carried, self.times, self.hints = carried, 0 if instances[1:] else len(calls), calls[0].hints
        self.kind = "series", instances[0].block, carried, self.times
        self.may_raise = calls[0].may_raise


def find_blocks(main: Routine) -> list[Block]:
    """Rewrites the routine with calls. Gives the blocks, each after those that it uses."""
    blocks: list[Block] = []
    budget = _SEARCHED_ANYWAY + _SEARCHES_OF_EACH * len(main.all_statements())
    while len(blocks) < _MOST_BLOCKS and budget > 0:
        # The routines of one site are changed alike.
        sites = [
            *([routine] for routine in main.nested()),
            *([each.routine for each in b.instances] for b in blocks),
        ]
        owners = Counter(
            s.member for site in sites for routine in site for s in routine.statements if s.member
        )
        if not (repeat := best_repeat([site[0] for site in sites], owners)):
            break
        budget -= sum(len(site[0].statements) for site in sites)
        blocks.append(_extract(repeat, sites))
    ordered: dict[Block, None] = {}

    def visit(routine: Routine) -> None:
        for statement in routine.all_statements():
            if isinstance(statement.member, Instance | Series) and statement.member.block not in ordered:
                visit(statement.member.block.routine)
                ordered[statement.member.block] = None

    visit(main)
    return list(ordered)


def _extract(repeat: Repeat, sites: Sequence[Sequence[Routine]]) -> Block:
    block = Block()
    for number, places in groupby(repeat.places, itemgetter(0)):
        starts = [start for _, start in places]
        for routine in sites[number]:
            statements, end = [], 0
            for start in starts:
                run = routine.statements[start : start + repeat.length]
                statements += [*routine.statements[end:start], _call(block, run, repeat)]
                end = start + repeat.length
            routine.statements = [*statements, *routine.statements[end:]]
        _chain(sites[number], block)
    return block


def _call(block: Block, run: list[Statement], repeat: Repeat) -> Statement:
    inputs = boundary(run)
    results = [run[at].outputs[slot] for at, slot in repeat.results]
    call = Statement("call", list(inputs), results)
    is_again = repeat.is_shared and block.instances
    call.member = block.instances[0] if is_again else Instance(block, Routine(list(inputs), run, results))
    call.kind, call.hints = ("call", block), list(inputs.values())
    call.may_raise = any(statement.may_raise for statement in run)
    return call


def _chain(site: Sequence[Routine], block: Block) -> None:
    calls, counts = site[0].statements, site[0].use_counts()
    spans: list[tuple[int, int, tuple[int, ...]]] = []
    start = 0
    while start < len(calls):
        end, carried = start + 1, None
        while end < len(calls) and calls[start].kind == calls[end].kind == ("call", block):
            link = _link(calls[end - 1], calls[end], counts)
            if link is None or carried not in (None, link):
                break
            end, carried = end + 1, link
        spans.append((start, end, carried or ()))
        start = end
    for routine in site:
        own = routine.statements
        routine.statements = [Chain(own[a:b], carried) if b - a > 1 else own[a] for a, b, carried in spans]


def _link(before: Statement, after: Statement, counts: Counter[Var]) -> tuple[int, ...] | None:
    if any(counts[var] != 1 or var not in after.operands for var in before.outputs):
        return None
    carried = tuple(map(after.operands.index, before.outputs))
    pairs = enumerate(zip(before.operands, after.operands))
    return carried if all(at in carried or one is other for at, (one, other) in pairs) else None

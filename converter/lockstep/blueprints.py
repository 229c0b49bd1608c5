"""The ways to build one product's kernel from the ONNX model's: whole, cut, joined, reordered or scaled."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from math import prod
from typing import NamedTuple

import numpy as np

from converter.lockstep import cuts
from converter.lockstep.cuts import Group
from converter.lockstep.filling import widened
from converter.lockstep.permutations import swapped
from converter.lockstep.picking import picked
from converter.lockstep.probe import Probe
from converter.lockstep.sites import Site, core
from converter.lockstep.tape import Var
from converter.lockstep.turn import Claim, Turn
from converter.tensor import Array, Entry, steps

_MOST_JOINS = 24
_MOST_SWAPS = 12
_SHUFFLED_PIXELS = (4, 9, 16)


class Kernel(NamedTuple):
    """An ONNX product's weight, with its output features first. A transposed conv has several forms."""

    site: Site
    entry: Entry
    rows: int
    factor: float = 1.0

    @property
    def columns(self) -> int:
        return self.entry.tensor.size // self.rows

    @property
    def feature_axis(self) -> int | None:
        """Where the output has its features, if that is one axis."""
        node, rank = self.site.node, len(self.site.node.output.shape)
        if node.name.startswith("Conv"):
            return 1 if node.output.shape[1] == self.rows else None
        if len(self.site.weight.shape) != 2:
            return None
        axis = rank - 1 if self.site.position or rank < 2 else rank - 2
        return axis if rank and node.output.shape[axis] == self.rows else None


def kernels(probe: Probe, site: Site) -> list[Kernel]:
    entry = probe.entry(site.weight)
    plain = Kernel(site, steps.transpose(entry, site.kernel_order), site.rows)
    if site.node.name != "ConvTranspose":
        return [plain]
    inputs, outputs, *window = entry.tensor.shape
    forms = [plain]
    if (groups := site.node.origin.attributes.get("group", 1)) > 1:
        regrouped = steps.transpose(
            steps.reshape(entry, [groups, inputs // groups, outputs, -1]), [0, 2, 1, 3]
        )
        forms.append(
            Kernel(site, steps.reshape(regrouped, [groups * outputs, -1, *window]), groups * outputs)
        )
    return forms + [form._replace(entry=steps.flip(form.entry, range(2, 2 + len(window)))) for form in forms]


def repeated_like(kernel: Kernel, site: Site) -> Kernel:
    """A batched product may be given one matrix, or a copy of it for each item of the batch."""
    larger, rows = max(site, kernel.site, key=lambda each: each.rows), min(site.rows, kernel.rows)
    if kernel.rows == site.rows or not larger.node.axes[larger.position].batch or larger.rows % rows:
        return kernel
    if core(larger.weight).size != rows * kernel.columns:
        return kernel
    first = steps.slice_axis(steps.reshape(kernel.entry, [-1, rows, kernel.columns]), 0, slice(1))
    return kernel._replace(
        entry=steps.broadcast(first, [site.rows // rows, rows, kernel.columns]), rows=site.rows
    )


class Blueprint(NamedTuple):
    """The rows are the `picks` among those of the `kernels`, joined; or else all of the one kernel's."""

    kernels: tuple[Kernel, ...]
    picks: Array | None = None

    @property
    def starts(self) -> list[int]:
        return [sum(kernel.rows for kernel in self.kernels[:at]) for at in range(len(self.kernels))]

    def order(self) -> Array:
        """The `picks`, spelled out even where they are all of the one kernel's rows."""
        return np.arange(self.kernels[0].rows) if self.picks is None else self.picks

    def rows_of_each(self) -> Iterator[tuple[Kernel, Array | None]]:
        for kernel, start in zip(self.kernels, self.starts):
            own = (
                None
                if self.picks is None
                else self.picks[(self.picks >= start) & (self.picks < start + kernel.rows)]
            )
            yield kernel, None if own is None or len(own) == kernel.rows else own - start

    def claims(self) -> tuple[Claim, ...]:
        each = self.rows_of_each()
        return tuple(
            Claim(kernel.site, None if rows is None else frozenset(rows.tolist())) for kernel, rows in each
        )

    def entry(self) -> Entry:
        entries = [
            k.entry if k.factor == 1 else steps.scale(widened(k.entry), k.factor) for k in self.kernels
        ]
        if self.picks is None:
            return entries[0]
        matrices = [steps.reshape(entry, [kernel.rows, -1]) for entry, kernel in zip(entries, self.kernels)]
        return picked(steps.concat(matrices, 0), 0, self.picks)


class Designer:
    """Makes the blueprints for one site of the user's model."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._site = turn.site
        self._probe, self._replay = turn.stage.probe, turn.stage.replay

    @cached_property
    def own_groups(self) -> list[Group]:
        """The parts that the user's model cuts the output into. One part if it does not."""
        site, output = self._site, self._site.node.output
        if cuts.is_split(output):
            every = cuts.groups(self._replay, output, cuts.traced_labels(self._replay, site))
            first = [group for group in every if group.level == 1]
            if first and np.array_equal(
                np.sort(np.concatenate([g.rows for g in first])), np.arange(site.rows)
            ):
                return first
        return [Group(np.arange(site.rows), output, 0)]

    def their_groups(self, kernel: Kernel) -> list[Group]:
        output, axis = kernel.site.node.output, kernel.feature_axis
        whole = Group(np.arange(kernel.rows), output, 0)
        if axis is None or not cuts.is_split(output):
            return [whole]
        labels = np.arange(1, kernel.rows + 1, dtype=np.float32).reshape(
            -1, *[1] * (len(output.shape) - 1 - axis)
        )
        return [whole, *cuts.groups(self._probe, output, np.broadcast_to(labels, output.shape))]

    def joins(self, found: Sequence[Kernel]) -> Iterator[Blueprint]:
        """Each of our groups takes one of theirs; or, uncut, we take whole layers or an even share of one."""
        usable = [kernel for kernel in found if kernel.feature_axis is not None]
        rows = self._site.rows
        pool = [(kernel, group.rows) for kernel in usable for group in self.their_groups(kernel)]
        is_alone = not any(kernel.rows == rows for kernel in found)
        shares = [
            (kernel, np.arange(start, start + rows))
            for kernel in usable
            if is_alone
            and kernel.rows > rows
            and kernel.rows % rows == 0
            and not any(len(r) == rows for k, r in pool if k is kernel)
            for start in range(0, kernel.rows, rows)
        ]
        free = [(k, r) for k, r in pool + shares if self._turn.is_available(Blueprint((k,), r).claims()[0])]
        if not free or (len(free) == 1 and free[0][0].rows == len(free[0][1]) == rows):
            return
        own = [group.rows for group in self.own_groups]
        seen: set[Hashable] = {
            (kernel.site, np.arange(rows).tobytes()) for kernel in usable if kernel.rows == rows
        }
        for sizes, places in (([len(r) for r in own], np.concatenate(own)), (None, np.arange(rows))):
            candidates = free if sizes else [(k, r) for k, r in free if is_alone and len(r) == k.rows]
            for chosen in islice(_selections(candidates, sizes, rows), _MOST_JOINS):
                blueprint = _joined(chosen, places)
                assert blueprint.picks is not None
                if (mark := (*(k.site for k in blueprint.kernels), blueprint.picks.tobytes())) not in seen:
                    seen.add(mark)
                    yield blueprint

    def rotations(self, blueprint: Blueprint) -> dict[Hashable, Blueprint]:
        """Rotary embeddings pair the features of a head as neighbours, or as halves."""
        rows = self._site.rows
        picks = blueprint.order()
        theirs = {
            np.sort(group.rows + start).tobytes(): group.var
            for kernel, start in zip(blueprint.kernels, blueprint.starts)
            for group in self.their_groups(kernel)
        }
        orders: dict[Hashable, Array] = {}
        for group in self.own_groups:
            ends = [group.var, *filter(None, [theirs.get(np.sort(picks[group.rows]).tobytes())])]
            for head, span in dict.fromkeys(pair for var in ends for pair in cuts.rotated_spans(var)):
                for halves in (
                    dict.fromkeys([(2, span // 2), (span // 2, 2)]) if len(group.rows) % head == 0 else ()
                ):
                    within = np.concatenate([swapped(span, *halves), np.arange(span, head)])
                    order = orders.setdefault((head, span, halves), np.arange(rows))
                    order[group.rows] = group.rows.reshape(-1, head)[:, within].ravel()
        return {key: blueprint._replace(picks=picks[order]) for key, order in orders.items()}

    def unflattenings(self, blueprint: Blueprint) -> Iterator[Blueprint]:
        """Features that are reshaped into a map may have its channels first or last."""
        rows = self._site.rows
        picks = blueprint.order()
        starts = [self._site.node.output, *(kernel.site.node.output for kernel in blueprint.kernels)]
        shapes = (shape for start in starts for shape in cuts.later_shapes(start))
        lengths = (n for shape in shapes for length in shape for n in (length, length * length))
        factors = (
            length for length in (*lengths, *_SHUFFLED_PIXELS) if 1 < length < rows and rows % length == 0
        )
        for outer in islice(
            dict.fromkeys(n for length in factors for n in (length, rows // length)), _MOST_SWAPS
        ):
            yield blueprint._replace(picks=picks[swapped(rows, outer, rows // outer)])

    def scalings(self, blueprint: Blueprint) -> Iterator[Blueprint]:
        """One model may have folded into the weight a number that the other applies afterwards."""
        picks = blueprint.order()
        for at, (kernel, start) in enumerate(zip(blueprint.kernels, blueprint.starts)):
            own: list[Var] = [
                g.var for g in self.own_groups if start <= picks[g.rows[0]] < start + kernel.rows
            ]
            ours = cuts.scalars_after(self._replay, own[0]) if len(own) == 1 else []
            theirs = cuts.scalars_after(self._probe, kernel.site.node.output)
            ratio = prod(theirs) / prod(ours)
            for factor in dict.fromkeys([ratio, *(1 / number for number in ours), *theirs]):
                if abs(ratio - 1) > 1e-5 and abs(factor - 1) > 1e-5:
                    scaled = (
                        *blueprint.kernels[:at],
                        kernel._replace(factor=factor),
                        *blueprint.kernels[at + 1 :],
                    )
                    yield blueprint._replace(kernels=scaled)


_Selection = Sequence[tuple[Kernel, Array]]


def _selections(pool: _Selection, sizes: Sequence[int] | None, rows: int) -> Iterator[_Selection]:
    """Pieces that do not overlap: of the given sizes in turn, or of any that add up to `rows`."""
    if not rows:
        yield ()
        return
    if sum(len(own) for _, own in pool) < rows:
        return
    smallest = np.gcd.reduce([len(own) for _, own in pool])
    for kernel, own in pool if rows % smallest == 0 else ():
        if len(own) == sizes[0] if sizes else len(own) <= rows:
            rest = [(k, r) for k, r in pool if k.site != kernel.site or not np.isin(r, own).any()]
            for others in _selections(rest, sizes and sizes[1:], rows - len(own)):
                yield ((kernel, own), *others)


def _joined(chosen: _Selection, places: Array) -> Blueprint:
    used = tuple({id(kernel): kernel for kernel, _ in chosen}.values())
    starts = dict(zip(map(id, used), Blueprint(used).starts))
    picks = np.empty(len(places), np.int64)
    picks[places] = np.concatenate([own + starts[id(kernel)] for kernel, own in chosen])
    return Blueprint(used, picks)

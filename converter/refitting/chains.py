"""A run of scales and shifts in the user's model, which an exporter may have joined into fewer."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from converter.lockstep.replay import Replay
from converter.lockstep.sites import FAMILIES, Family, Site, core, sites_of
from converter.lockstep.tape import REARRANGING, Kind, Node, Role, Var
from converter.tensor import Array

_MOVING = (*REARRANGING, Kind.MOVE)


class Link(NamedTuple):
    """`labels` tells, for each element at the chain's end, which element of `weight` it met, counting from 1.

    It broadcasts. A link without a weight has `fixed` numbers in its place.
    """

    is_scale: bool
    labels: Array
    weight: Var | None = None
    is_inverse: bool = False
    fixed: Array | None = None

    def effect(self, values: Array) -> Array:
        """The factor or the summand, for each element at the end."""
        flat = np.asarray(values, np.float64).ravel()
        flat = (1 / flat if self.is_scale else -flat) if self.is_inverse else flat
        result: Array = np.append(float(self.is_scale), flat)[self.labels]
        return result

    def gathered(self, at_end: Array, size: int) -> Array | None:
        """One number for each label, if the elements that share a label agree."""
        labels, wanted = np.broadcast_arrays(self.labels, at_end)
        values = np.full(size + 1, float(self.is_scale))
        values[labels] = wanted
        values[0] = values[0] if self.is_scale else 0  # Padding is zero, whatever multiplies it.
        kept = labels > 0 if self.is_scale else slice(None)
        is_even = np.allclose(values[labels][kept], wanted[kept], 1e-5, 1e-6 * np.abs(wanted).max())
        return values[1:] if is_even and np.isfinite(values).all() else None


class Chain:
    """The longest run through `var` whose values nothing else reads. `head` is the product before it.

    `live` are the nodes that feed an output.
    """

    def __init__(self, var: Var, live: Collection[Node], replay: Replay) -> None:
        self._live, self._replay = live, replay
        self.nodes: list[Node] = []
        self.start = self.end = var
        while self.start.node and _is_link(node := self.start.node):
            self.nodes.insert(0, node)
            self.start = _data(node)
            if len(self._readers(self.start)) > 1:
                break
        while len(readers := self._readers(self.end)) == 1 and _is_link(readers[0]):
            self.nodes.append(readers[0])
            self.end = readers[0].output
        is_private = self.start.node and (not self.nodes or len(self._readers(self.start)) == 1)
        self.head = _product(self.start.node) if self.start.node and is_private else None

    def links(self) -> Iterator[Link]:
        for at, node in enumerate(self.nodes):
            if node.kind in _MOVING:
                continue
            is_scale = FAMILIES[node.kind] is Family.SCALE
            if site := next(sites_of(node), None):
                weight = core(site.weight)
                labels = self._replay.evaluate(site.weight, {weight: _numbered(weight.shape)})
                yield Link(is_scale, self._labels(labels, at + 1), weight, site.is_inverse)
            else:
                fixed = thin(self.run(node, _data(node), np.array(float(is_scale))))
                yield Link(is_scale, self._labels(_numbered(fixed.shape), at + 1), fixed=fixed)

    def at_end(self, values: Array) -> Array:
        """Values that stand beside the chain's first ones, as they stand beside its last."""
        return Link(False, self._labels(_numbered(values.shape), 0)).effect(values)

    def rows(self) -> Iterator[tuple[Link, Array]]:
        """The head's output features as a link, with each kernel element's label. Groups are tried last."""
        assert self.head
        site, shape = self.head, self.head.kernel_shape
        summed = len(site.node.axes[site.position].summed)
        inputs = shape[-summed] if summed else 1
        counts = thin(
            self.run(site.node, site.data[0], np.array(1.0), {site.weight: np.ones(site.weight.shape)})
        )
        for groups in (g for g in range(1, inputs + 1) if inputs % g == 0):
            if groups > 1 and groups * site.rows not in site.node.output.shape:
                continue
            labels = _numbered((site.rows, groups)).repeat(inputs // groups, 1)
            labels = labels.reshape(*shape[: len(shape) - summed], *[inputs][:summed], *[1] * (summed - 1))
            kernel = np.broadcast_to(labels, shape).transpose(np.argsort(site.kernel_order))
            sums = self.run(site.node, site.data[0], np.array(1.0), {site.weight: kernel})
            found = np.where(counts > 0, sums / counts, 0).round()
            yield Link(True, self._labels(found, 0), site.weight), kernel

    def followers(self) -> list[tuple[Site, list[Node]]]:
        """The products that read the end, each with the way there. Empty if anything else reads it."""
        found, waiting = [], [(self.end, list[Node]())]
        for var, way in waiting:
            for node in self._readers(var):
                if node.kind in REARRANGING and self._readers(node.output):
                    waiting.append((node.output, [*way, node]))
                elif site := _product(node):
                    found.append((site, way))
                else:
                    return []
        return found

    def run(self, node: Node, data: Var, values: Array, others: dict[Var, Array] | None = None) -> Array:
        given = {
            var: np.array(np.broadcast_to(a, var.shape), np.float32)
            for var, a in {data: values, **(others or {})}.items()
        }
        return self._replay.tape.numpy(self._replay.apply(node, given)[0])

    def _labels(self, labels: Array, position: int) -> Array:
        labels = thin(labels)
        for node in self.nodes[position:]:
            if node.kind in _MOVING:
                labels = thin(self.run(node, _data(node), labels))
        return labels.astype(np.int64)

    def _readers(self, var: Var) -> list[Node]:
        return [node for node in var.readers if node in self._live]


def thin(array: Array) -> Array:
    """Without the repeats that broadcasting would bring back."""
    array = np.asarray(array)
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        array = first if (array == first).all() else array
    return array


def _numbered(shape: tuple[int, ...]) -> Array:
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def _data(node: Node) -> Var:
    return next(var for var in node.inputs if var.role is Role.ACTIVATION)


def _product(node: Node) -> Site | None:
    sites = list(sites_of(node))
    return sites[0] if [site.family for site in sites] == [Family.PRODUCT] else None


def _is_link(node: Node) -> bool:
    data = [at for at, var in enumerate(node.inputs) if var.role is Role.ACTIVATION]
    if len(data) != 1 or len(node.outputs) != 1 or not node.output.is_float:
        return False
    if node.kind in _MOVING:
        return not any(
            var.is_float and var.size > 1 for var in node.inputs if var.role is not Role.ACTIVATION
        )
    return node.kind in (Kind.ADD, Kind.MULTIPLY) or (
        node.kind in (Kind.SUBTRACT, Kind.DIVIDE) and data == [0]
    )

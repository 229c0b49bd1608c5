"""Finds a model's tensors wherever they live, names them distinctly, and tells weights from the rest."""

from __future__ import annotations

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from converter.reader.graph import Function, Graph, Node, Operation
from converter.tensor import DTYPES, Array, MappedFile, Stored, Tensor, computed
from converter.text import Namer

# No shape, and hardly a list of axes or pads, is longer. A longer integer constant is a table, and is kept.
_LONGEST_SHAPE_CONSTANT = 64
_INDEX_TYPES = ("int32", "int64", "bool")
_WEIGHT_OPS = re.compile("Conv|Gemm|MatMul|Linear|Quant")
_CLASSIC_ML = "ai.onnx.ml"


def is_shape_like(tensor: Tensor) -> bool:
    return tensor.size <= _LONGEST_SHAPE_CONSTANT and tensor.dtype.name in _INDEX_TYPES


def constant_tensor(node: Node) -> Tensor | None:
    return next(map(as_tensor, node.attributes.values()), None)


def as_tensor(value: Any) -> Tensor | None:
    """An attribute's value as a tensor, if it is one, or is numbers or strings."""
    if isinstance(value, Tensor):
        return value
    items = value if type(value) is tuple else (value,)
    shape = (len(items),) if items is value else ()
    if all(isinstance(item, int) for item in items):
        return Stored(shape, DTYPES["int64"], MappedFile(array("q", items).tobytes()), 0)
    if isinstance(items[0], float):
        return Stored(shape, DTYPES["float32"], MappedFile(array("f", items).tobytes()), 0)
    if not all(isinstance(item, str) for item in items):
        return None

    def strings() -> Array:
        import numpy as np

        return np.array(items, dtype=object)

    return computed(shape, DTYPES["string"], strings)


class Catalog:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.shape_constants: set[str] = set()
        self._shadowed: dict[Graph, list[Tensor]] = {}
        self._indices: set[Tensor] = set()

    def add_shadowed(self, graph: Graph, initializers: Sequence[Tensor]) -> None:
        if len(initializers) > len(graph.initializers):
            self._shadowed[graph] = [t for t in initializers if graph.initializers[t.name] is not t]

    def collect(self, main: Graph, functions: Sequence[Function], training: Sequence[Graph]) -> None:
        """Top-level names are kept. An inner name that is not unique gets its owner's as a prefix."""
        self.tensors.update(main.initializers)
        self.tensors.pop("", None)
        found = [("", "", main.initializers[""])] if "" in main.initializers else []
        found += self._inside(main, "")
        for function in functions:
            found += self._inside(function.body, f"{function.name}/")
            found += self._in_attributes(function.defaults, function.name, "")
        for graph in training:
            found += self._inside(graph, "training/")
        uses = Counter(name for _, name, _ in found)
        namer = Namer(self.tensors)
        for prefix, name, tensor in sorted(found, key=lambda item: bool(item[0])):
            repeated = uses[name] > 1 or name in self.tensors
            tensor.name = namer.distinct((prefix + name if repeated else name) or "unnamed")
            self.tensors[tensor.name] = tensor
        self.shape_constants = {tensor.name for tensor in self._indices}

    def _inside(self, graph: Graph, prefix: str) -> Iterator[tuple[str, str, Tensor]]:
        if prefix:
            yield from ((prefix, name, tensor) for name, tensor in graph.initializers.items())
        yield from ((prefix, name, tensor) for name, tensor in graph.constants.items())
        yield from ((prefix, tensor.name, tensor) for tensor in self._shadowed.get(graph, ()))
        if small := [name for name, tensor in graph.constants.items() if is_shape_like(tensor)]:
            self._indices.update(graph.constants[name] for name in set(small) - _used_as_data(graph))
        for node in graph.nodes_where(_may_hold_weights):
            yield from self._in_attributes(node.attributes, node.name, prefix, node.domain == _CLASSIC_ML)

    def _in_attributes(
        self, attributes: Mapping[str, Any], owner: str, prefix: str, lists_are_weights: bool = False
    ) -> Iterator[tuple[str, str, Tensor]]:
        for name, value in attributes.items():
            items = value if type(value) is tuple else (value,)
            if items and isinstance(items[0], Tensor | Graph):
                for index, item in enumerate(items):
                    label = f"{name}.{index}" if items is value else name
                    if isinstance(item, Graph):
                        yield from self._inside(item, f"{owner}/{label}/")
                    else:
                        yield prefix, f"{owner}.{label}", item
            elif lists_are_weights and items is value and (tensor := as_tensor(value)) and tensor.nbytes:
                yield prefix, f"{owner}.{name}", tensor


def _may_hold_weights(operation: Operation) -> bool:
    may_hold = not operation.is_plain or operation.domain == _CLASSIC_ML
    return may_hold and operation.op_type not in ("Constant", "ConstantOfShape")


def _used_as_data(graph: Graph) -> set[str]:
    used = {name for node in graph.nodes_where(_takes_weights) for name in node.reads()}
    lookups = [node.inputs for node in graph.nodes_where(lambda operation: operation.op_type == "Gather")]
    # A table that the model's data looks into, and not a shape from which one length is picked.
    return used | {inputs[0] for inputs in lookups if inputs and inputs[-1] not in graph.constants}


def _takes_weights(operation: Operation) -> object:
    return _WEIGHT_OPS.search(operation.op_type)

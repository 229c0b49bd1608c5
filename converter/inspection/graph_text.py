"""A graph as text, one node to a line."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from converter.errors import ModelError
from converter.reader.external import ExternalFile
from converter.reader.graph import AttributeReference, Graph
from converter.reader.model import Model
from converter.reader.value_info import ValueInfo
from converter.tensor import Tensor, ops
from converter.text import elide

_MOST_ITEMS = 12
_LONGEST_STRING = 80
_INDENT = "  "
_OFF = {"auto_pad": "NOTSET", "group": 1, "ceil_mode": 0, "storage_order": 0}


def model_lines(model: Model) -> Iterator[str]:
    yield from _graph_lines(model.graph, "graph", "", ChainMap())
    for function in model.functions:
        name = f"{function.domain}.{function.name}{f':{function.overload}' if function.overload else ''}"
        arguments = ", ".join([*function.inputs, *settings(function.defaults.items())])
        yield ""
        yield f"function {name}({arguments}) -> {', '.join(function.outputs)}"
        yield from _body_lines(function.body, _INDENT, ChainMap())


def settings(attributes: Iterable[tuple[str, Any]]) -> list[str]:
    return [f"{name}={_setting(value)}" for name, value in attributes]


def _setting(value: Any) -> str:
    """A small tensor, such as the number that ConstantOfShape fills with, is shown with its elements."""
    if isinstance(value, Tensor) and _is_small(value):
        with suppress(ModelError):
            return f"{value.dtype}({_literal(value)})"
    return value_text(value)


def without_defaults(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the settings of a convolution or a pool that switch nothing on."""

    def is_default(name: str, value: Any) -> bool:
        if name == "dilations" and isinstance(value, tuple | list):
            return all(step == 1 for step in value)
        return name in _OFF and value == _OFF[name]

    return {name: value for name, value in attributes.items() if not is_default(name, value)}


def value_text(value: Any) -> str:
    """An attribute's value, with long data elided."""
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Graph):
        return "<graph>"
    if isinstance(value, ValueInfo):
        return value.type
    if isinstance(value, AttributeReference):
        return f"@{value.name}"
    if isinstance(value, tuple | list):
        rest = f",... {len(value):,} in all" if len(value) > _MOST_ITEMS else ""
        return f"[{','.join(map(value_text, value[:_MOST_ITEMS]))}{rest}]"
    return f"{value:.7g}" if isinstance(value, float) else elide(repr(value), _LONGEST_STRING)


def _graph_lines(graph: Graph, title: str, indent: str, outer: ChainMap[str, str]) -> Iterator[str]:
    yield f"{indent}{title} {graph.name}".rstrip()
    indent += _INDENT
    yield from (f"{indent}input {value.name}: {value.type}" for value in graph.inputs)
    yield from _body_lines(graph, indent, outer)
    yield from (f"{indent}output {value.name}: {value.type}" for value in graph.outputs)


def _body_lines(graph: Graph, indent: str, outer: ChainMap[str, str]) -> Iterator[str]:
    """Small constants, such as shapes, pads and factors, stand where they are used."""
    stored = graph.initializers | graph.constants
    outputs = {value.name for value in graph.outputs}
    small = {name: tensor for name, tensor in stored.items() if _is_small(tensor) and name not in outputs}
    shown = outer.new_child({name: _literal(t) for name, t in small.items() if graph.consumers(name)})
    yield from (f"{indent}weight {name}: {value_text(t)}" for name, t in stored.items() if name not in shown)
    for node in graph.topological_order():
        if node.op_type == "Constant" and stored.keys() & node.outputs:
            continue
        operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        inputs = (shown.get(name, name) or "_" for name in node.inputs)
        arguments = ", ".join([*inputs, *settings(node.attributes.items())])
        results = ", ".join(name or "_" for name in node.outputs)
        yield f"{indent}{results} = {operator}({arguments})  # {node.name}"
        for name, value in node.attributes.items():
            for item in value if type(value) is tuple else (value,):
                if isinstance(item, Graph):
                    yield from _graph_lines(item, f"{name}: graph", indent + _INDENT, shown)


def _is_small(tensor: Tensor) -> bool:
    """Floats other than single numbers are weights, and are better known by their names."""
    in_model_file = not isinstance(getattr(tensor, "file", None), ExternalFile)
    most = _MOST_ITEMS if tensor.dtype.is_integer else 1
    return in_model_file and tensor.size <= most and not tensor.dtype.is_string


def _literal(tensor: Tensor) -> str:
    return value_text(ops.values(tensor).tolist())

"""A graph as text, one node to a line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from converter.reader.graph import AttributeReference, Graph, ValueInfo
from converter.reader.model import Model
from converter.tensor import Tensor
from converter.text import elide

_MOST_ITEMS = 12
_LONGEST_STRING = 80
_INDENT = "  "


def model_lines(model: Model) -> Iterator[str]:
    yield from _graph_lines(model.graph, "graph", "")
    for function in model.functions:
        name = f"{function.domain}.{function.name}{f':{function.overload}' if function.overload else ''}"
        arguments = ", ".join([*function.inputs, *settings(function.defaults.items())])
        yield ""
        yield f"function {name}({arguments}) -> {', '.join(function.outputs)}"
        yield from _node_lines(function.body, _INDENT)


def settings(attributes: Iterable[tuple[str, Any]]) -> list[str]:
    return [f"{name}={value_text(value)}" for name, value in attributes]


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


def _graph_lines(graph: Graph, title: str, indent: str) -> Iterator[str]:
    yield f"{indent}{title} {graph.name}".rstrip()
    indent += _INDENT
    yield from (f"{indent}input {value.name}: {value.type}" for value in graph.inputs)
    yield from (f"{indent}weight {name}: {value_text(tensor)}" for name, tensor in graph.initializers.items())
    yield from _node_lines(graph, indent)
    yield from (f"{indent}output {value.name}: {value.type}" for value in graph.outputs)


def _node_lines(graph: Graph, indent: str) -> Iterator[str]:
    for node in graph.topological_order():
        operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        arguments = ", ".join([*(name or "_" for name in node.inputs), *settings(node.attributes.items())])
        outputs = ", ".join(name or "_" for name in node.outputs)
        yield f"{indent}{outputs} = {operator}({arguments})  # {node.name}"
        for name, value in node.attributes.items() if node.subgraphs else ():
            for item in value if type(value) is tuple else (value,):
                if isinstance(item, Graph):
                    yield from _graph_lines(item, f"{name}: graph", indent + _INDENT)

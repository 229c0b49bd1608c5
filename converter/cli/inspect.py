"""`weightport inspect`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from converter.api.inspect import Inspection, inspect
from converter.cli.table import fitted, folded, print_lines, table, wrapped
from converter.errors import ConfigError, ModelError
from converter.reader import Model, ValueInfo
from converter.text import byte_size, counted, elide

EXAMPLE = """examples:
  weightport inspect model.onnx
  weightport inspect model.onnx --layers
  weightport inspect model.safetensors --filter 'layer1.{rest:**}' --stats"""

_LABEL_WIDTH = 10
# The summary keeps to about one screen; --json has the rest.
_MOST_ROWS = 8
_LONGEST_VALUE = 200
_CONV_HEADINGS = ("node", "op_type", "weight", "weight_shape")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX model, a weights file or a shard index")
    add("--tensors", action="store_true", help="list the tensors")
    add("--filter", metavar="PATTERN", help="list the tensors whose names match, such as 'layer1.{rest:**}'")
    add("--stats", action="store_true", help="list the tensors with min, max, mean, NaN and infinity counts")
    add("--convs", action="store_true", help="list the convolutions with their attributes")
    add("--layers", action="store_true", help="list the layers, with their weights and settings")
    add("--graph", action="store_true", help="print every node of the graph, as it is stored")
    add(
        "--outline",
        action="store_true",
        help="print a short form of the graph, with each repeated block once",
    )
    add("--json", action="store_true", help="print everything as JSON; statistics only with --stats")


def run(arguments: argparse.Namespace) -> int:
    found = inspect(arguments.model, arguments.filter)
    if arguments.json:
        import json

        print(json.dumps(found.to_dict(arguments.stats), indent=2, allow_nan=False))
        return 0
    sections = []
    if arguments.tensors or arguments.stats or arguments.filter is not None:
        sections.append([*_tensor_lines(found, arguments.stats)])
    if arguments.convs:
        sections.append([*_conv_lines(found)] or ["No convolutions."])
    if (arguments.layers or arguments.graph or arguments.outline) and not isinstance(found.source, Model):
        raise ConfigError(f"{found.source.label}: a weights file has no layers and no graph; try --tensors")
    if arguments.layers:
        sections.append([*_layer_lines(found)] or ["No layers."])
    if arguments.graph and isinstance(found.source, Model):
        from converter.inspection.graph_text import model_lines

        sections.append([part for line in model_lines(found.source) for part in folded(line)])
    if arguments.outline:
        sections.append([part for line in found.outline.split("\n") for part in folded(line)])
    print_lines([line for section in sections for line in ("", *section)][1:] or _summary_lines(found))
    return 0


def _summary_lines(found: Inspection) -> Iterator[str]:
    source = found.source
    yield from _rows("File", [source.label])
    if isinstance(source, Model):
        yield from _model_lines(source)
    else:
        shards = [counted(len(source.files) - 1, "shard")] if len(source.files) > 1 else []
        yield from _list("Format", [found.format, *shards, byte_size(found.file_size)])
        yield from _metadata_lines(source.metadata)
    sizes = found.bytes_by_dtype
    totals = [counted(len(found.weights), "tensor"), counted(found.parameter_count, "parameter")]
    yield from _list("Weights", [*totals, byte_size(sum(sizes.values()))])
    yield from _list("Types", [f"{dtype} {byte_size(nbytes)}" for dtype, nbytes in sizes.items()])
    yield ""
    more = "--layers, --outline, --graph" if isinstance(source, Model) else "--convs"
    yield f"For more, add --tensors, --stats, {more} or --json."


def _model_lines(model: Model) -> Iterator[str]:
    yield from _list("Format", ["ONNX", f"IR {model.ir_version}", byte_size(model.file_size)])
    yield from _rows("External", model.external_locations)
    try:
        model.check_files()
    except ModelError as error:  # The graph is worth seeing even without its weights.
        yield from wrapped("Problem".ljust(_LABEL_WIDTH), str(error).split(), separator="")
    yield from _list("Opsets", [f"{name or 'ai.onnx'} {version}" for name, version in model.opsets.items()])
    yield from _rows("Producer", [f"{model.producer_name} {model.producer_version}".strip()])
    yield from _rows("Domain", [model.domain])
    yield from _rows("Version", [str(model.model_version or "")])
    yield from _rows("Doc", [elide(" ".join(model.doc_string.split()), _LONGEST_VALUE)])
    yield from _metadata_lines(model.metadata)
    yield ""
    yield from _value_lines("Inputs", model.inputs)
    yield from _value_lines("Outputs", model.outputs)
    yield ""
    ops = model.op_counts
    functions = [counted(len(model.functions), "function")] if model.functions else []
    yield from _list("Graph", [counted(ops.total(), "node"), *functions])
    yield from _list("Ops", [f"{op} {count:,}" for op, count in ops.most_common()])


def _metadata_lines(metadata: Mapping[str, str]) -> Iterator[str]:
    return _rows("Metadata", [f"{key}: {elide(value, _LONGEST_VALUE)}" for key, value in metadata.items()])


def _value_lines(label: str, values: Sequence[ValueInfo]) -> Iterator[str]:
    rows = [(value.name, value.type) for value in values[:_MOST_ROWS]]
    for line in table(rows, indent=_LABEL_WIDTH):
        yield label.ljust(_LABEL_WIDTH) + line
        label = ""
    yield from _remainder(len(values))


def _rows(label: str, rows: Sequence[str]) -> Iterator[str]:
    for row in islice(filter(None, rows), _MOST_ROWS):
        yield label.ljust(_LABEL_WIDTH) + fitted(row, _LABEL_WIDTH)
        label = ""
    yield from _remainder(len(rows))


def _remainder(count: int) -> Iterator[str]:
    if count > _MOST_ROWS:
        yield f"{'':{_LABEL_WIDTH}}... and {count - _MOST_ROWS:,} more"


def _list(label: str, items: Sequence[str]) -> Iterator[str]:
    return wrapped(label.ljust(_LABEL_WIDTH), items)


def _tensor_lines(found: Inspection, with_statistics: bool) -> Iterator[str]:
    rows = [
        ["name", "dtype", "shape", *(("min", "max", "mean", "NaN", "inf") if with_statistics else ["size"])]
    ]
    for name, tensor in found.tensors.items():
        figures = map(_figure, found.statistics[name]) if with_statistics else [byte_size(tensor.nbytes)]
        rows.append([name, tensor.dtype.name, str(list(tensor.shape)), *figures])
    return table(rows, numeric=range(3, len(rows[0])))


def _figure(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"


def _conv_lines(found: Inspection) -> Iterator[str]:
    from converter.inspection.graph_text import value_text

    for conv in found.convs:
        node, op_type, weight, shape = (conv.get(key) for key in _CONV_HEADINGS)
        yield _heading(str(node), str(op_type))
        yield _role("weight", value_text(shape), str(weight)) if shape else "    weight  computed, not stored"
        yield from _attribute_lines({key: value for key, value in conv.items() if key not in _CONV_HEADINGS})


def _layer_lines(found: Inspection) -> Iterator[str]:
    from converter.inspection.graph_text import without_defaults

    for layer in found.layers:
        yield _heading(layer.name, layer.kind)
        for role, entry in layer.tensors.items():
            yield _role(role, f"{entry.tensor.dtype}{list(entry.tensor.shape)}", " + ".join(entry.sources))
        yield from _attribute_lines(without_defaults(layer.attributes))


def _heading(name: str, kind: str) -> str:
    return f"{fitted(name, len(kind) + 4)}  ({kind})"


def _role(role: str, shape: str, origin: str) -> str:
    lead = f"    {role:<6}  {shape}  "
    return (lead + fitted(origin, len(lead))).rstrip()


def _attribute_lines(attributes: Mapping[str, Any]) -> Iterator[str]:
    from converter.inspection.graph_text import settings

    return wrapped("    ", settings(item for item in attributes.items() if item[1] is not None), separator="")

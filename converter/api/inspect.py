"""`converter.inspect`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from converter.api.calls import public
from converter.api.load import load
from converter.checkpoints import Checkpoint, is_checkpoint_path, open_checkpoint
from converter.errors import ConfigError
from converter.reader import Model, ModelSource
from converter.tensor import Tensor
from converter.tensor.origins import Watch
from converter.text import suggestion

if TYPE_CHECKING:
    from converter.inspection.statistics import Statistics
    from converter.layers import Layer

_MODEL_FIELDS = (
    *("ir_version", "opsets", "producer_name", "producer_version", "domain", "model_version", "doc_string"),
    *("external_locations", "inputs", "outputs"),
)


class Inspection:
    """What is in a model or a weights file. Only `statistics`, `layers` and `outline` read any data.

    Attributes:
        source: the Model or the Checkpoint.
        weights: a model's `weights`, or all that a weights file holds. The totals count these.
        tensors: those of `weights` that match the pattern.
    """

    def __init__(self, source: Model | Checkpoint, pattern: str | None = None) -> None:
        self.source = source
        self.format = "onnx" if isinstance(source, Model) else source.format
        self.weights = source.weights if isinstance(source, Model) else source.tensors
        self.tensors = self.weights if pattern is None else _matching(self.weights, pattern)

    @property
    def file_size(self) -> int:
        """For a model, without its external data. For shards, all files together."""
        source = self.source
        return source.file_size if isinstance(source, Model) else sum(map(os.path.getsize, source.files))

    @property
    def parameter_count(self) -> int:
        return sum(tensor.size for tensor in self.weights.values())

    @property
    def bytes_by_dtype(self) -> dict[str, int]:
        """Largest first."""
        totals: Counter[str] = Counter()
        for tensor in self.weights.values():
            totals[tensor.dtype.name] += tensor.nbytes
        return dict(totals.most_common())

    @cached_property
    def statistics(self) -> dict[str, Statistics]:
        """The minimum, maximum, mean, and NaN and infinity counts of each of `tensors`."""
        from converter.inspection.statistics import statistics_of

        with Watch():
            return {name: statistics_of(tensor) for name, tensor in self.tensors.items()}

    @cached_property
    def convs(self) -> list[dict[str, Any]]:
        """Each convolution's attributes. For a weights file, those that `convert` recorded in it."""
        if isinstance(self.source, Model):
            return [conv.to_dict() for conv in self.source.convs]
        return self.source.recorded_convs()

    @cached_property
    def layers(self) -> list[Layer]:
        """The weights grouped into layers, as a layout sees them. A weights file has none."""
        from converter.layers import find_layers

        with Watch():
            return find_layers(self.source).layers if isinstance(self.source, Model) else []

    @cached_property
    def outline(self) -> str:
        """The float graph as text, with small constants by value and repeated blocks once."""
        from converter.graph import build_graph
        from converter.inspection.outline import outline_lines

        if not isinstance(self.source, Model):
            return ""
        names = [output.name for output in self.source.outputs]
        with Watch():
            return "\n".join(outline_lines(build_graph(self.source), names))

    def to_dict(self, statistics: bool = False) -> dict[str, Any]:
        """Everything, as data that strict JSON can hold."""
        from converter.inspection.description import plain

        source = self.source
        tensors = [plain(tensor) | {"name": name} for name, tensor in self.tensors.items()]
        if statistics:
            for entry in tensors:
                entry.update(self.statistics[entry["name"]]._asdict())
        result = {
            "file": source.label,
            "format": self.format,
            "file_size": self.file_size,
            "metadata": source.metadata,
            "weight_count": len(self.weights),
            "parameter_count": self.parameter_count,
            "bytes_by_dtype": self.bytes_by_dtype,
            "tensors": tensors,
            "convs": self.convs,
        }
        if isinstance(source, Model):
            result |= {field: getattr(source, field) for field in _MODEL_FIELDS}
            result |= {
                "node_count": source.op_counts.total(),
                "op_counts": dict(source.op_counts.most_common()),
                "layers": [layer.to_dict() for layer in self.layers],
                "graph": source.graph,
                "functions": source.functions,
            }
        else:
            result["files"] = source.files
        return dict(plain(result))

    def __repr__(self) -> str:
        return f"Inspection({self.source!r})"


@public
def inspect(source: ModelSource | Checkpoint, pattern: str | None = None) -> Inspection:
    """Describe an ONNX model, or a safetensors, npz, HDF5 or .keras file, or a shard index.

    Args:
        source: a path, a model's bytes, or a loaded model.
        pattern: list only the tensors whose whole name matches, as in a config: `layer1.{rest:**}`.
    """
    return Inspection(open_source(source), pattern)


def open_source(source: ModelSource | Checkpoint) -> Model | Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str | os.PathLike) and is_checkpoint_path(source):
        return open_checkpoint(source)
    return load(source)


def _matching(tensors: Mapping[str, Tensor], text: str) -> dict[str, Tensor]:
    from converter.mapping.patterns import Pattern

    try:
        pattern = Pattern(text)
    except ValueError as error:
        raise ConfigError(f"the pattern is malformed: {error}") from error
    found = {name: tensor for name, tensor in tensors.items() if pattern.match(name) is not None}
    if not found:
        hint = "; a pattern matches whole names, and {x:**} stands for any text"
        near = None if "*" in text else suggestion(text, tensors)
        raise ConfigError(f"no tensor matches {text!r}{near or hint}")
    return found

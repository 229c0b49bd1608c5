"""What `converter.convert` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.api.sources import stored_tensors
from converter.mapping.plan import Plan, calibration_advice
from converter.reader import Model

if TYPE_CHECKING:
    from converter.mapping.match import Match

_PROVED = "Proved: with these weights, your model gives the outputs that onnxruntime gives"
_PROVED_IN_STRETCHES = (
    "Proved in stretches: your model agrees with onnxruntime on each stretch of the graph, but not end to end"
)
_UNPROVED = "Unproved: no model was run. To prove the port, use --like module:factory or `weightport verify`"


class Conversion(NamedTuple):
    """What `convert` did, or in a dry run would do.

    `files` are the paths written; with shards, the last is the index. `inputs` are the paths read.
    `match` is the port that `like` led to. Of several ONNX files, `model` is the first, and the name of
    each stored tensor starts with its file's.
    """

    model: Model
    plan: Plan
    files: list[str]
    inputs: list[str]
    dry_run: bool
    seconds: float
    match: Match | None = None
    other_models: Sequence[Model] = ()

    @property
    def models(self) -> list[Model]:
        return [self.model, *self.other_models]

    @property
    def proved(self) -> bool:
        """Whether the user's model was run with these weights, and agreed with onnxruntime."""
        return self.match is not None and self.match.proved

    def summary(self) -> list[str]:
        """The plan's notes; and for a port, whether it was proved."""
        if not self.plan.layout:
            return self.plan.notes
        proved = _PROVED_IN_STRETCHES if self.match and self.match.in_stretches else _PROVED
        return [*self.plan.notes, *calibration_advice(self.plan.notes), proved if self.proved else _UNPROVED]

    def to_dict(self) -> dict[str, Any]:
        """The content of `--report`."""
        sources = stored_tensors(self.models)
        tensors = [
            {
                "name": name,
                "dtype": entry.tensor.dtype.name,
                "shape": entry.tensor.shape,
                "sources": [
                    {"name": source, "dtype": sources[source].dtype.name, "shape": sources[source].shape}
                    for source in entry.sources
                ],
                "steps": entry.steps,
            }
            for name, entry in self.plan.entries.items()
        ]
        from converter.layers import find_layers

        layers = self.plan.layers if self.plan.layout else find_layers(self.model).layers
        missing = [key for key in self.match.kept if key not in self.match.entries] if self.match else []
        return {
            "model": self.model.label,
            **({"models": [model.label for model in self.models]} if self.other_models else {}),
            "files": self.files,
            "dry_run": self.dry_run,
            "layout": self.plan.layout,
            "bytes": self.plan.nbytes,
            "tensors": tensors,
            "left_out": self.plan.unwritten(),
            "original_names": self.plan.original_names,
            "original_dtypes": self.plan.original_dtypes,
            "convs": [conv.to_dict() for model in self.models for conv in model.convs],
            "layers": [layer.to_dict() for layer in layers],
            "notes": self.plan.notes,
            "proved": self.proved,
            "kept": dict(self.match.kept) if self.match else {},
            **({"missing": missing} if missing else {}),
        }

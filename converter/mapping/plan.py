"""What a conversion will write. Making a plan reads no weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from converter.tensor import Entry, Tensor

if TYPE_CHECKING:
    from converter.layers import Layer


class Uncalibrated(str):
    """A note about restored batch norms, which calibration takes back."""

    names_the_remedy = False


class CalibrationAdvised(Uncalibrated):
    names_the_remedy = True


def calibration_advice(notes: Iterable[str]) -> list[str]:
    advice = "Not calibrated: to train these batch norms, port with --calibrate and a file of real inputs"
    return [advice] if any(isinstance(n, Uncalibrated) and not n.names_the_remedy for n in notes) else []


class Plan:
    """The entries by output name, and an account of everything else.

    Attributes:
        left_out: the reason, for each source tensor that was deliberately not written.
        layers: under a layout, the layers with their output names.
        notes: what the user's own model code must know.
        original_names, original_dtypes: by output name, where the format could not hold the original.
    """

    def __init__(self, entries: dict[str, Entry], layout: str | None = None) -> None:
        self.entries = entries
        self.layout = layout
        self.left_out: dict[str, str] = {}
        self.layers: list[Layer] = []
        self.notes: list[str] = []
        # transformers rejects metadata that has no `format`.
        self.metadata_format = "pt"
        self.group_attributes: dict[str, dict[str, str | list[str]]] = {}
        self.original_names: dict[str, str] = {}
        self.original_dtypes: dict[str, str] = {}

    def copy(self) -> Plan:
        """For a stage to change, so that the plan which it was given stays as it was."""
        other = Plan({})
        for name, value in vars(self).items():
            setattr(other, name, value.copy() if isinstance(value, dict | list) else value)
        return other

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: entry.tensor for name, entry in self.entries.items()}

    @property
    def nbytes(self) -> int:
        return sum(entry.tensor.nbytes for entry in self.entries.values())

    def unwritten(self) -> dict[str, str]:
        """The source tensors that reach no output, each with the reason."""
        if not self.left_out:
            return {}
        written = {source for entry in self.entries.values() for source in entry.sources}
        return {name: reason for name, reason in self.left_out.items() if name not in written}

    def __repr__(self) -> str:
        return f"Plan({len(self.entries)} tensors, layout={self.layout!r})"

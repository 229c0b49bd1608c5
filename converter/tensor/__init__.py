"""Lazy tensors: shape and dtype now, bytes only when a writer asks."""

from converter.tensor.base import BLOCK_BYTES, Array, Piece, Shape, Streamed, Tensor, computed, squeezed
from converter.tensor.dtypes import DTYPES, DType
from converter.tensor.entry import Entry, Step
from converter.tensor.stored import MappedFile, Stored

__all__ = [
    "BLOCK_BYTES",
    "DTYPES",
    "Array",
    "DType",
    "Entry",
    "MappedFile",
    "Piece",
    "Shape",
    "Step",
    "Stored",
    "Streamed",
    "Tensor",
    "computed",
    "squeezed",
]

"""`converter.diff`."""

from __future__ import annotations

from math import isfinite
from typing import Any, NamedTuple

from converter.api.calls import public
from converter.api.inspect import open_source
from converter.checkpoints import Checkpoint
from converter.errors import ConfigError
from converter.inspection.comparison import deviation
from converter.inspection.description import plain
from converter.reader import Model, ModelSource
from converter.tensor import Shape, Tensor


class TensorDiff(NamedTuple):
    """One name that both sides have. `shapes` and `dtypes` hold A's, then B's.

    `mismatches` counts the values outside the tolerance; it is None if the shapes differ.
    The errors are the largest of any value, relative to A's; they are None for strings too.
    """

    name: str
    equal: bool
    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    mismatches: int | None
    max_absolute_error: float | None
    max_relative_error: float | None


class Diff(NamedTuple):
    """How two sets of tensors compare. `missing` names those only in A, and `extra` those only in B."""

    a: str
    b: str
    missing: list[str]
    extra: list[str]
    tensors: dict[str, TensorDiff]

    @property
    def different(self) -> list[TensorDiff]:
        return [tensor for tensor in self.tensors.values() if not tensor.equal]

    @property
    def equal(self) -> bool:
        return not (self.missing or self.extra or self.different)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as data that strict JSON can hold."""
        tensors = [tensor._asdict() for tensor in self.tensors.values()]
        return dict(plain({"equal": self.equal, **self._asdict(), "tensors": tensors}))

    def __repr__(self) -> str:
        counts = f"{len(self.missing)} missing, {len(self.extra)} extra, {len(self.different)} different"
        return f"Diff({self.a!r}, {self.b!r}, {'equal' if self.equal else counts})"


@public
def diff(
    a: ModelSource | Checkpoint,
    b: ModelSource | Checkpoint,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
) -> Diff:
    """Compare the weights of two models or weights files, in any mix of formats, in constant memory.

    Two values agree if `|a - b| <= atol + rtol * |a|`. NaN agrees with NaN, and an infinity with itself.
    Names that `convert` escaped and types that it widened count as what they were before.

    Args:
        ignore_dtype: let tensors of different types be equal if their values agree.
    """
    for option, tolerance in ("atol", atol), ("rtol", rtol):
        if not (isfinite(tolerance) and tolerance >= 0):
            raise ConfigError(f"{option} must be a finite number, zero or more, not {tolerance}")
    first, second = open_source(a), open_source(b)
    left, right = _original_tensors(first), _original_tensors(second)
    tensors = {}
    for name, (ours, our_dtype) in left.items():
        if name not in right:
            continue
        theirs, their_dtype = right[name]
        found = deviation(ours, theirs, atol, rtol) if ours.shape == theirs.shape else (None, None, None)
        equal = found[0] == 0 and (ignore_dtype or our_dtype == their_dtype)
        tensors[name] = TensorDiff(name, equal, (ours.shape, theirs.shape), (our_dtype, their_dtype), *found)
    missing = [name for name in left if name not in right]
    return Diff(first.label, second.label, missing, [name for name in right if name not in left], tensors)


def _original_tensors(source: Model | Checkpoint) -> dict[str, tuple[Tensor, str]]:
    """Each tensor with the name and the type that it had before a format changed them."""
    if isinstance(source, Model):
        source.check_files()
        return {name: (tensor, tensor.dtype.name) for name, tensor in source.weights.items()}
    dtypes = source.original_dtypes()
    return {
        original: (source.tensors[name], dtypes[name]) for name, original in source.original_names().items()
    }

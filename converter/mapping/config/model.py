"""A config, checked and typed. Every `where` is the file and line to name in a message."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from converter.mapping.config.scope import Scope
from converter.mapping.patterns import Pattern
from converter.tensor import DType, Entry

CHANNELS_FIRST = "channels_first"
MAX_STEPS = 64


class ConfigOp(NamedTuple):
    """`depth` is the longest row of ops that leads to one of its operands.

    A report shows `label`, unless the op `words_itself`.
    """

    label: str
    apply: Callable[[Entry, Scope], Entry]
    depth: int = 0
    words_itself: bool = False

    def applied(self, entry: Entry, scope: Scope) -> Entry:
        try:
            result = self.apply(entry, scope)
            scope.spend(result.tensor.size - entry.tensor.size)
        except ValueError as error:
            raise ValueError(f"{self.label}: {error}") from error
        return result


class Description(NamedTuple):
    """One tensor, by where it starts and its ops. `build` raises ValueError."""

    where: str
    build: Callable[[Scope], Entry]
    depth: int = 0


class Rule(NamedTuple):
    where: str
    sources: tuple[Pattern, ...]
    targets: tuple[Pattern, ...] = ()
    drop: bool = False
    concat_axis: int | None = None
    split_axis: int | None = None
    split_sizes: tuple[int, ...] = ()
    steps: tuple[ConfigOp, ...] = ()
    optional: bool = False


class LayerSetting(NamedTuple):
    """What the target's version of one layer is like. None means: as in the ONNX model."""

    where: str
    selector: str
    name: str | None = None
    batchnorm: str | None = None
    batchnorm_before: str | None = None
    batchnorm_epsilon: float | None = None
    bias: bool | None = None
    affine: bool | None = None
    flatten: tuple[int, ...] | str | None = None
    unflatten: bool | None = None
    fold: bool | None = None
    stack_index: int | None = None
    variant: str | None = None
    drop: bool = False
    expect: Mapping[str, Any] = MappingProxyType({})


class Config(NamedTuple):
    where: str = "the options"
    path: str | None = None
    layout: str | None = None
    expect: Mapping[str, int] = MappingProxyType({})
    layers: tuple[LayerSetting, ...] = ()
    rules: tuple[Rule, ...] = ()
    unmatched: str = "keep"
    dtype: DType | None = None
    dequantize: bool = False
    fold_batchnorm: bool = False
    batchnorm_epsilon: float | None = None
    format: str | None = None
    max_shard_size: int | None = None
    tensors: Mapping[str, Description] = MappingProxyType({})


def depth_of(steps: Sequence[ConfigOp]) -> int:
    """The longest row of ops, through the operands too. Reading a tensor recurses that deep."""
    return max((step.depth + len(steps) - at for at, step in enumerate(steps)), default=0)

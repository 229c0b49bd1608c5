"""Holds a checkpoint's names and shapes against those that the port gives."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from converter.checkpoints import Checkpoint
from converter.errors import MatchError
from converter.mapping.layout import Layout
from converter.mapping.patterns import is_allowed
from converter.refitting.comparing import are_same
from converter.tensor import DType, Shape, Tensor
from converter.text import collapsed, listed, suggestion

_MOST_SUGGESTIONS = 3


class Misfit(MatchError):
    """The checkpoint has other keys or shapes than the port."""


class Expected(NamedTuple):
    """Several names may stand for one `key`. One that is `optional` need not be there."""

    key: str
    shape: Shape
    dtype: DType
    optional: bool = False


class Given(NamedTuple):
    """`tensors` is by key. `missing` keys keep their old values, and `surplus` names have no place."""

    tensors: dict[str, Tensor]
    missing: Sequence[str] = ()
    surplus: Sequence[str] = ()


def named_tensors(checkpoint: Checkpoint, layout: Layout | None) -> dict[str, Tensor]:
    """As the framework's loader sees them, and without the state of training."""
    tensors = {original: checkpoint.tensors[name] for name, original in checkpoint.original_names().items()}
    return layout.weights_in(tensors) if layout else tensors


def given_for(
    label: str,
    tensors: Mapping[str, Tensor],
    expected: Mapping[str, Expected],
    allowed: Sequence[str],
    counters: Collection[str] = (),
) -> Given:
    """`allowed` are patterns for the keys that either side may lack. Raises Misfit."""

    given: dict[str, Tensor] = {}
    problems, surplus = [], []
    for name, tensor in tensors.items():
        wanted = expected.get(name) or expected.get(name.replace("/", "."))
        if name.rpartition(".")[2] in counters:
            continue
        if wanted is None:
            surplus.append(name)
        elif tensor.shape != wanted.shape:
            problems.append(
                f"{name!r} has the shape {list(tensor.shape)}, and the port gives {list(wanted.shape)}"
            )
        elif (
            tensor.dtype.is_float != wanted.dtype.is_float or tensor.dtype.is_string != wanted.dtype.is_string
        ):
            hint = "; if the port dequantised it, add --dequantize" if wanted.dtype.bits <= 8 else ""
            problems.append(f"{name!r} is {tensor.dtype}, and the port gives {wanted.dtype}{hint}")
        elif (twin := given.get(wanted.key)) and not (twin.dtype is tensor.dtype and are_same(twin, tensor)):
            problems.append(
                f"{name!r} and {wanted.key!r} are one parameter in your model, but their values differ"
            )
        if wanted:
            given[wanted.key] = tensor
    absent = {
        each.key: name
        for name, each in reversed(list(expected.items()))
        if each.key not in given and not each.optional and name.rpartition(".")[2] not in counters
    }
    missing = list(absent.values())[::-1]
    lacking = [name for name in missing if not is_allowed(name, allowed)]
    idle = idle_patterns(allowed, expected) if surplus else ()
    unplaced = [name for name in surplus if not is_allowed(name, idle)]
    if lacking and unplaced and not given:
        raise Misfit(f"{label}: {_nothing_in_common(lacking, unplaced)}")
    problems += _name_problems(lacking, unplaced)
    if problems:
        raise Misfit(*(f"{label}: {problem}" for problem in problems))
    return Given(given, missing, surplus)


def idle_patterns(patterns: Sequence[str], in_use: Collection[str]) -> list[str]:
    """Those that name only what the graph has no use for. A wide one must not let a tuned value vanish."""
    return [pattern for pattern in patterns if not any(is_allowed(key, [pattern]) for key in in_use)]


def _nothing_in_common(missing: Sequence[str], surplus: Sequence[str]) -> str:
    """Listing every key would bury the cause, and --allow-missing is no remedy."""
    found = (
        f"none of its keys is the port's: it has {listed(surplus, 2)}, and the port has {listed(missing, 2)}"
    )
    for prefix in (name.removesuffix(missing[0]) for name in surplus if name.endswith(f".{missing[0]}")):
        if {prefix + name for name in missing} <= set(surplus):
            return f"{found}\nIts keys have the prefix {prefix!r}; save the model without its wrapper"
    return (
        f"{found}\nIf the weights are from your own model or a generated one, name it: --like FILE.py:build. "
        "Otherwise give the options that made the port, such as --layout or --config"
    )


def _name_problems(missing: Sequence[str], surplus: Sequence[str]) -> Iterator[str]:
    def listing(heading: str, rows: Sequence[str]) -> str:
        return "\n".join([f"{heading}:", *(f"  {row}" for row in rows)])

    if missing:
        yield listing(
            "it lacks these tensors; to keep their old values, use --allow-missing", collapsed(missing)
        )
    if surplus:
        hinted = [name + suggestion(name, missing) for name in surplus[: _MOST_SUGGESTIONS + 1]]
        rows = hinted if len(surplus) <= _MOST_SUGGESTIONS else collapsed(surplus)
        yield listing(
            "the graph has no place for these tensors; "
            "if inference never reads them, name them with --allow-missing",
            rows,
        )
    if missing and surplus:
        yield "give the options that made the port, such as --layout, --config or --like"

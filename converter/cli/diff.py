"""`weightport diff`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from math import isfinite, prod

from converter.api.diff import Diff, TensorDiff, diff
from converter.cli.table import fitted, print_lines, table
from converter.text import counted

EXAMPLE = """examples:
  weightport diff model.onnx model.safetensors
  weightport diff model.onnx half.npz --ignore-dtype --rtol 1e-3 --atol 1e-7"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="an ONNX model, a weights file or a shard index")
    add("b", metavar="B", help="another, in any of these formats")
    add("--atol", type=tolerance, default=0.0, metavar="X", help="allow this absolute error")
    add("--rtol", type=tolerance, default=0.0, metavar="X", help="also allow this fraction of A's value")
    add("--ignore-dtype", action="store_true", help="compare values only, whatever their types")
    add("--json", action="store_true", help="print the result for every tensor as JSON")
    add("-q", "--quiet", action="store_true", help="print only errors; exit with 1 if the files differ")


def tolerance(text: str) -> float:
    if not (isfinite(value := float(text)) and value >= 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number, zero or more")
    return value


def run(arguments: argparse.Namespace) -> int:
    result = diff(
        arguments.a,
        arguments.b,
        atol=arguments.atol,
        rtol=arguments.rtol,
        ignore_dtype=arguments.ignore_dtype,
    )
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    elif not arguments.quiet:
        print_lines([*_difference_lines(result), *_summary_lines(result)])
    return 0 if result.equal else 1


def _difference_lines(result: Diff) -> Iterator[str]:
    for label, names in (result.a, result.missing), (result.b, result.extra):
        if names:
            yield from (f"Only in {fitted(label, 9)}:", *(f"  {name}" for name in names), "")
    different = result.different
    shapes = [(t.name, *(str(list(shape)) for shape in t.shapes)) for t in different if t.mismatches is None]
    dtypes = [(t.name, *t.dtypes) for t in different if t.dtypes[0] != t.dtypes[1]]
    values = [_value_row(tensor) for tensor in different if tensor.mismatches or tensor.max_absolute_error]
    if shapes:
        yield from (*table([("Shapes differ:", "A", "B"), *shapes]), "")
    if dtypes:
        yield from (*table([("Types differ:", "A", "B"), *dtypes]), "")
    if values:
        yield from (*table([("Values differ:", "count", "max abs", "max rel"), *values], (1, 2, 3)), "")


def _value_row(tensor: TensorDiff) -> tuple[str, ...]:
    errors = (
        "-" if e is None else f"{e:.3g}" for e in (tensor.max_absolute_error, tensor.max_relative_error)
    )
    return tensor.name, f"{tensor.mismatches:,} of {prod(tensor.shapes[0]):,}", *errors


def _summary_lines(result: Diff) -> Iterator[str]:
    tensors = result.tensors.values()
    absolute = max((tensor.max_absolute_error or 0 for tensor in tensors), default=0)
    relative = max((tensor.max_relative_error or 0 for tensor in tensors), default=0)
    if result.equal:
        yield f"Equal{' within the tolerance' if absolute else ''}: {counted(len(tensors), 'tensor')}"
    else:
        counts = {
            "different": len(result.different),
            "only in A": len(result.missing),
            "only in B": len(result.extra),
            "equal": len(tensors) - len(result.different),
        }
        yield "Not equal. Tensors: " + ", ".join(f"{n:,} {label}" for label, n in counts.items() if n)
    if absolute:
        yield f"Largest error: {absolute:.3g} absolute, {relative:.3g} relative"

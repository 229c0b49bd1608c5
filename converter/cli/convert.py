"""`weightport convert`."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Iterator

from converter.api.convert import Conversion, convert
from converter.api.sources import stored_tensors
from converter.cli.options import add_conversion_flags, conversion_options, printing_to_stderr
from converter.cli.progress import progress_bar
from converter.tensor import DTYPES, Tensor
from converter.text import byte_size, counted, printable

EXAMPLE = """examples:
  weightport convert model.onnx -o model.safetensors
  weightport convert w600k_r50.onnx -c arcface-r50 --layout mlx -o r50.npz
  weightport convert model.onnx --like my_model.py:build -o out.safetensors
  weightport convert encoder.onnx decoder.onnx --like config.json -o out/"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="+",
        help="an ONNX file, or hf://owner/repo/path.onnx; with --like, several files may fill one model",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        help="the file to write: .safetensors, .npz or .h5; or a folder, for --like config.json",
    )
    add_conversion_flags(parser)
    parser.add_argument(
        "--calibrate",
        metavar="FILE.npz",
        help="measure new statistics for folded batch norms on these real inputs, so that you can train them",
    )
    parser.add_argument(
        "--report", metavar="FILE.json", help="also write the plan, or every problem, as JSON"
    )


def run(arguments: argparse.Namespace) -> int:
    if not arguments.output and not arguments.dry_run:
        arguments.usage_error("name the file to write with -o, or use --dry-run")
    with (
        progress_bar(arguments.quiet) as writing,
        progress_bar(arguments.quiet, counts_bytes=False) as searching,
        printing_to_stderr(),
    ):
        options = conversion_options(arguments)
        result = convert(
            arguments.model,
            arguments.output,
            calibrate=arguments.calibrate,
            report=arguments.report,
            progress=writing,
            search_progress=searching,
            **options,
        )
    if not arguments.quiet:
        lines = [*(_plan_lines(result) if result.dry_run else ()), *_summary_lines(result)]
        print("\n".join(map(printable, lines)))
    return 0


def _described(name: str, tensor: Tensor) -> str:
    return f"{name} {tensor.dtype}{list(tensor.shape)}"


def _plan_lines(result: Conversion) -> Iterator[str]:
    sources, weights = stored_tensors(result.models), stored_tensors(result.models, only_weights=True)
    for name, entry in result.plan.entries.items():
        origin = " + ".join(_described(source, sources[source]) for source in entry.sources) or "(new)"
        steps = f"  ({'; '.join(entry.steps)})" if entry.steps else ""
        yield f"{origin} → {_described(name, entry.tensor)}{steps}"
    for name, reason in result.plan.unwritten().items():
        if name in weights:
            yield f"{_described(name, sources[name])} → left out: {reason}"


def _summary_lines(result: Conversion) -> Iterator[str]:
    plan, files = result.plan, result.files
    amount = f"{counted(len(plan.entries), 'tensor')} ({byte_size(plan.nbytes)})"
    configs = [path for path in files[:-1] if os.path.basename(path) == "config.json"]
    count = len(files) - len(configs) - 1
    shards = f"{count} shards and " if count else ""
    place = f" to {shards}{files[-1]}" if files else ""
    place += "".join(f", with {path}" for path in configs)
    yield (
        f"Would write {amount}{place}"
        if result.dry_run
        else f"Wrote {amount}{place} in {result.seconds:.2f} s"
    )
    if reasons := Counter(plan.unwritten().values()):
        yield "Left out: " + ", ".join(f"{count:,} ({reason})" for reason, count in reasons.items())
    for name, count in Counter(plan.original_dtypes.values()).items():
        yield f"Widened {counted(count, 'tensor')} without loss, from {name} to {DTYPES[name].widened}"
    if plan.original_names:
        yield f"Escaped {counted(len(plan.original_names), 'name')}; the originals are in the file's metadata"
    yield from result.summary()

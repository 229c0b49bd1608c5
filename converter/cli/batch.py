"""`weightport batch`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress

from converter.batches.api import Batch, JobResult, batch
from converter.cli.options import add_conversion_flags, conversion_options, typed
from converter.cli.progress import progress_bar
from converter.mapping.config import spelling
from converter.paths import shortened
from converter.text import byte_size, counted, printable

EXAMPLE = """examples:
  weightport batch zoo -o weights --layout pytorch
  weightport batch "zoo/**/*_fp32.onnx" -o weights --format npz --jobs 4
  weightport batch jobs.yaml -o /shared/weights --scheduler tcp://head:8786"""

_MOST_LINES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="INPUT", help="a folder, glob, model, hf:// address or YAML job list")
    add("-o", "--output", required=True, metavar="FOLDER", help="the folder to write into")
    engine = parser.add_mutually_exclusive_group().add_argument
    engine(
        "-j",
        "--jobs",
        type=typed(_count),
        metavar="N",
        help="how many processes to run; the default depends on the number of cores",
    )
    engine("--scheduler", metavar="ADDRESS", help="run on this Dask cluster, over a shared file system")
    add("--json", action="store_true", help="print the results as JSON")
    add_conversion_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = conversion_options(arguments)
    options["trial_inputs"] = options.pop("inputs")
    with progress_bar(arguments.quiet) as progress:
        result = batch(
            arguments.sources,
            arguments.output,
            jobs=arguments.jobs,
            scheduler=arguments.scheduler,
            progress=progress,
            **options,
        )
    # A reader that has gone, such as `head`, must not turn a failure into success.
    with suppress(*([BrokenPipeError] if result.failed else [])):
        if arguments.json:
            print(json.dumps(result.to_dict(), indent=2), flush=True)
        elif not arguments.quiet:
            print("\n".join(_table(result)), flush=True)
    for job in result.failed:
        print("\n".join(map(printable, _error_lines(job, arguments.all_problems))), file=sys.stderr)
    return 1 if result.failed else 0


def _count(text: str) -> int:
    if (number := spelling.integer(text)) < 1:
        raise ValueError("at least 1 is needed")
    return number


def _table(result: Batch) -> Iterator[str]:
    rows = [("status", "tensors", "size", "model", "output")]
    for job in result.jobs:
        model = printable(shortened(job.model))
        if job.status == "failed":
            rows.append((job.status, "", "", model, ""))
        else:
            output = printable(shortened(job.files[-1]))
            rows.append((job.status, f"{job.tensors:,}", byte_size(job.nbytes), model, output))
    width = max(len(row[3]) for row in rows)
    for status, tensors, size, model, output in rows:
        yield f"{status:9}  {tensors:>7}  {size:>8}  {model:{width}}  {output}".rstrip()
    for job in result.jobs:
        yield from (printable(f"{shortened(job.model)}: {note}") for note in job.notes)
    counts = ", ".join(f"{number:,} {status}" for status, number in sorted(result.counts.items()))
    yield f"{counted(len(result.jobs), 'job')} in {result.seconds:.2f} s: {counts}"


def _error_lines(job: JobResult, in_full: bool) -> Iterator[str]:
    first, *rest = (job.error or "").split("\n")
    yield f"error: {first}" if job.model in first else f"error: {job.model}: {first}"
    yield from (f"  {line}" for line in (rest if in_full else rest[:_MOST_LINES]))
    if len(rest) > _MOST_LINES and not in_full:
        yield f"  ... and {counted(len(rest) - _MOST_LINES, 'more line')}, which --json shows"

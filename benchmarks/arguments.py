"""The command line."""

import argparse
import os
import tempfile
from pathlib import Path


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description="Time weightport beside cp and the usual onnx + numpy scripts, and check every output.",
        epilog="example: scripts/benchmark --only arcface '1 GB*npz' --runs 5",
    )
    add = parser.add_argument
    work = Path(tempfile.gettempdir(), "weightport-benchmark")
    add("--only", nargs="+", metavar="PATTERN", help="run the rows whose name contains one; * is a wildcard")
    add("--runs", type=int, default=3, metavar="N", help="runs of each command (default: 3)")
    add("--scale", type=float, default=1.0, metavar="X", help="resize the inputs; the goals are for 1")
    add("--models", type=_absolute, metavar="FOLDER", help="add rows for the real models in this folder")
    add("--work", type=_absolute, default=work, metavar="FOLDER", help="for environments, inputs and results")
    add("--python", type=_absolute, metavar="PATH", help="an interpreter that already has weightport")
    add("--publish", action="store_true", help="update docs/benchmarks.md and docs/benchmarks.svg")
    args = parser.parse_args(arguments)
    if args.runs < 1 or not args.scale > 0:
        parser.error("--runs and --scale must be positive")
    if args.models and not any(args.models.rglob("*.onnx")):
        parser.error(f"{args.models} holds no .onnx file")
    return args


def _absolute(path):
    # Resolving would follow a virtual environment's interpreter out of that environment.
    return Path(os.path.abspath(path))

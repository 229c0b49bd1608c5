"""`weightport refit`."""

from __future__ import annotations

import argparse

from converter.api.refit import refit
from converter.cli.options import add_mapping_flags, add_output_flags, mapping_options, printing_to_stderr
from converter.cli.progress import progress_bar

EXAMPLE = """Give the options that you gave `convert`: here they say how WEIGHTS was made,
and refit reverses them. A generated model needs --like FOLDER/model.py:build.

examples:
  weightport refit model.onnx tuned.safetensors -o new.onnx
  weightport refit w600k_r50.onnx tuned.pt -c arcface-r50 -o new.onnx
  weightport refit model.onnx tuned.pt --like my_model.py:build -o new.onnx"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file, or hf://owner/repo/path.onnx")
    add("weights", metavar="WEIGHTS", help="the tuned weights: .safetensors, .npz, .h5, .keras or .pt")
    add("-o", "--output", metavar="NEW.onnx", required=True, help="the file to write")
    add_mapping_flags(
        parser,
        allow_missing="keys, such as 'head.*', that only one side needs to have. If WEIGHTS lacks them, "
        "the ONNX file keeps its values; if the ONNX file lacks them, they are left out",
    )
    add("--dry-run", action="store_true", help="make every check, but write no output")
    add_output_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    with (
        progress_bar(arguments.quiet) as writing,
        progress_bar(arguments.quiet, counts_bytes=False) as searching,
        printing_to_stderr(),
    ):
        result = refit(
            arguments.model,
            arguments.weights,
            arguments.output,
            progress=writing,
            search_progress=searching,
            **mapping_options(arguments),
        )
    if not arguments.quiet:
        print(result)
    return 0

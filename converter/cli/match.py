"""`weightport match`."""

from __future__ import annotations

import argparse

from converter.api.match import match
from converter.cli.options import (
    add_like_flag,
    add_output_flags,
    add_port_flags,
    add_target_flags,
    printing_to_stderr,
    target_options,
)
from converter.cli.progress import progress_bar
from converter.text import counted, printable

EXAMPLE = """example:
  weightport match model.onnx --like my_model.py:build -o port.yaml
  weightport convert model.onnx -c port.yaml -o ported.safetensors"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", nargs="+", help="an ONNX file, or hf://owner/repo/path.onnx"
    )
    add_like_flag(parser, required=True)
    parser.add_argument(
        "-o", "--output", metavar="CONFIG", help="the YAML file to write; by default, print it"
    )
    add_target_flags(parser)
    add_port_flags(parser)
    add_output_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress_bar(arguments.quiet, counts_bytes=False) as progress, printing_to_stderr():
        options = target_options(arguments)
        found = match(
            arguments.model,
            arguments.like,
            arguments.output,
            force=arguments.force,
            progress=progress,
            **options,
        )
    if not arguments.output:
        print(found.to_yaml(), end="")
    elif not arguments.quiet:
        tensors = counted(len(found.entries), "tensor")
        print(printable(f"Matched {tensors} for the {found.layout} layout, and wrote {arguments.output}"))
        print(found)
    return 0

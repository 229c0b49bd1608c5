"""`weightport match`."""

from __future__ import annotations

import argparse

from converter.api.match import match
from converter.cli.options import add_output_flags, add_target_flags, target_options
from converter.text import counted, printable

EXAMPLE = """example:
  weightport match model.onnx --like untrained.safetensors -o port.yaml
  weightport convert model.onnx -c port.yaml -o ported.safetensors"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, or hf://owner/repo/path.onnx")
    parser.add_argument(
        "--like", metavar="TEMPLATE", required=True, help="a checkpoint of your untrained model"
    )
    parser.add_argument(
        "-o", "--output", metavar="CONFIG", help="the YAML file to write; by default, print it"
    )
    add_target_flags(parser)
    add_output_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = target_options(arguments)
    found = match(arguments.model, arguments.like, arguments.output, force=arguments.force, **options)
    if not arguments.output:
        print(found.to_yaml(), end="")
    elif not arguments.quiet:
        layers = counted(len(found.pairs), "layer")
        print(
            printable(f"Matched {layers} for the {found.data['layout']} layout, and wrote {arguments.output}")
        )
    return 0

"""The flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, TypeVar

from converter.mapping.config import spelling

T = TypeVar("T")

_TARGET = ("config", "layout", "batchnorm_epsilon")
_CONVERSION = (
    *_TARGET,
    "fold_batchnorm",
    "like",
    "dtype",
    "dequantize",
    "format",
    "max_shard_size",
    "dry_run",
    "force",
)


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argparse type that shows the parser's own message."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return checked


def add_target_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-c", "--config", help="a YAML file, or a shipped config: arcface-r50, arcface-r100")
    add(
        "--layout",
        type=typed(spelling.layout),
        help=f"use a framework's names and axis order: {', '.join(spelling.LAYOUTS)}",
    )
    add(
        "--batchnorm-epsilon",
        type=typed(spelling.epsilon),
        metavar="E",
        help="your model's batch-norm epsilon, to compensate for",
    )


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="replace existing output")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors")


def add_conversion_flags(parser: argparse.ArgumentParser) -> None:
    add_target_flags(parser)
    add = parser.add_argument
    add("--like", metavar="TEMPLATE", help="a checkpoint of your untrained model, whose keys the output gets")
    add(
        "--dtype",
        type=typed(spelling.float_dtype),
        help="cast floating-point weights: float16, bfloat16, float32",
    )
    add("--dequantize", action="store_true", default=None, help="turn quantised weights into floats")
    add(
        "--fold-batchnorm",
        action="store_true",
        default=None,
        help="fold batch norms into the layers before them",
    )
    add("--format", help="safetensors, npz, hdf5, or a plugin's format")
    add(
        "--max-shard-size",
        type=typed(spelling.size),
        metavar="SIZE",
        help="write shards of at most this size, such as 2GB",
    )
    add("--dry-run", action="store_true", help="show the plan; read no weights and write no output")
    add_output_flags(parser)


def target_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _TARGET}


def conversion_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _CONVERSION}

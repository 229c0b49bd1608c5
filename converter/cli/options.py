"""The flags that several commands share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any, TypeVar

from converter.frameworks import FRAMEWORKS, layout_name
from converter.mapping.config import spelling

T = TypeVar("T")

_TARGET = ("config", "layout", "batchnorm_epsilon")
_MAPPING = ("fold_batchnorm", "like", "dtype", "dequantize", "dry_run", "force")
_ALLOW_MISSING = (
    "let the parameters that match, such as 'pooler.*', keep their values if the ONNX file lacks them"
)
_STORAGE = ("format", "max_shard_size")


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
    add("-c", "--config", help="a YAML file, or an included config: arcface-r50, arcface-r100")
    add(
        "--layout",
        type=typed(layout_name),
        help=f"use a framework's names and axis order: {', '.join(FRAMEWORKS)}",
    )
    add(
        "--batchnorm-epsilon",
        type=typed(spelling.epsilon),
        metavar="E",
        help="the epsilon of your model's batch norms; their variances are adjusted to it",
    )


def add_like_flag(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--like",
        metavar="TARGET",
        required=required,
        help="your model, as the function or class that builds it (file.py:build or package.module:build), "
        "or as a Hugging Face config (config.json, its folder or hf://owner/repo). A checkpoint of the "
        "untrained model also works, but gives no proof",
    )


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--inputs",
        metavar="FILE.npz",
        help="run the models on these arrays, one for each ONNX input name, and not on made-up ones",
    )
    add(
        "--shape",
        action="append",
        type=typed(_shape),
        metavar="[NAME=]1,3,64,64",
        help="the shape of a made-up input, in ONNX's axis order",
    )


def add_trial_flags(parser: argparse.ArgumentParser) -> None:
    add_input_flags(parser)
    parser.add_argument(
        "--outputs", action="append", metavar="NAME", help="compare only this ONNX output; may be repeated"
    )


def add_port_flags(parser: argparse.ArgumentParser, allow_missing: str = _ALLOW_MISSING) -> None:
    add_trial_flags(parser)
    add = parser.add_argument
    add(
        "--allow-missing",
        action="append",
        metavar="PATTERN",
        help=f"{allow_missing}; may be repeated",
    )
    add(
        "--no-proof",
        action="store_true",
        help="run neither model, and pair the weights by name and shape alone",
    )


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="replace existing output")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors")


def add_mapping_flags(parser: argparse.ArgumentParser, allow_missing: str = _ALLOW_MISSING) -> None:
    """Those that decide what a port is, and not how it is stored."""
    add_target_flags(parser)
    add = parser.add_argument
    add_like_flag(parser, required=False)
    add_port_flags(parser, allow_missing)
    add(
        "--dtype",
        type=typed(spelling.float_dtype),
        help="cast floating-point weights to float16, bfloat16, float32 or float64",
    )
    add("--dequantize", action="store_true", default=None, help="turn quantised weights into floats")
    add(
        "--fold-batchnorm",
        action="store_true",
        default=None,
        help="fold batch norms into the layers before them",
    )


def add_conversion_flags(parser: argparse.ArgumentParser) -> None:
    add_mapping_flags(parser)
    add = parser.add_argument
    add("--format", help="write safetensors, npz, hdf5 or a plugin's format, whatever the suffix")
    add(
        "--max-shard-size",
        type=typed(spelling.size),
        metavar="SIZE",
        help="write shards of at most this size, such as 2GB",
    )
    add(
        "--dry-run",
        action="store_true",
        help="make every check and show what would be written, but write no output",
    )
    add_output_flags(parser)


def input_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"inputs": arguments.inputs, "shapes": dict(arguments.shape) if arguments.shape else None}


def trial_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return input_options(arguments) | {"outputs": arguments.outputs}


def target_options(arguments: argparse.Namespace) -> dict[str, Any]:
    port = {"allow_missing": arguments.allow_missing, "proof": not arguments.no_proof}
    return {name: getattr(arguments, name) for name in _TARGET} | trial_options(arguments) | port


def mapping_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return target_options(arguments) | {name: getattr(arguments, name) for name in _MAPPING}


def conversion_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return mapping_options(arguments) | {name: getattr(arguments, name) for name in _STORAGE}


def printing_to_stderr() -> AbstractContextManager[Any]:
    """What the user's code prints is not a result."""
    return redirect_stdout(sys.stderr)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, dims = text.rpartition("=")
    sizes = [size.strip() for size in dims.replace("x", ",").split(",")]
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"{text!r} is not a shape such as 1,3,224,224 or tokens=1,16")
    return name, tuple(map(int, sizes))

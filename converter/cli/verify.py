"""`weightport verify`."""

from __future__ import annotations

import argparse
import importlib
import os
import runpy
import sys
from contextlib import redirect_stdout

from converter.api.load import load
from converter.cli.options import typed
from converter.errors import ConfigError
from converter.text import suggestion

EXAMPLE = """examples:
  weightport verify model.onnx model.safetensors --model my_package.nets:resnet
  weightport verify model.onnx model.h5 --model nets.py:build --shape 1,3,224,224"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("onnx", metavar="MODEL", help="an ONNX file, or hf://owner/repo/path.onnx")
    add("weights", metavar="WEIGHTS", help="the converted weights, to load into your model")
    add(
        "--model",
        required=True,
        type=typed(_factory),
        metavar="CODE:FACTORY",
        help="what builds your model: package.module:function or file.py:function",
    )
    add("--inputs", metavar="FILE.npz", help="arrays by ONNX input name, in place of seeded ones")
    add(
        "--shape",
        action="append",
        default=[],
        type=typed(_shape),
        metavar="[NAME=]1,3,64,64",
        help="the shape of a seeded input, in ONNX's axis order",
    )
    add("--seed", type=int, default=0, help="for the seeded inputs (default: 0)")
    add("--atol", type=float, help="absolute tolerance (default: 1e-6)")
    add("--rtol", type=float, help="tolerance as a share of the largest output (default for float32: 4e-5)")
    add("-q", "--quiet", action="store_true", help="print only errors and mismatches")


def run(arguments: argparse.Namespace) -> int:
    from converter.api.verify import verify
    from converter.checkpoints import open_checkpoint

    source = load(arguments.onnx)
    names = [value.name for value in source.inputs]
    if len(names) != 1 and any(not name for name, _ in arguments.shape):
        arguments.usage_error("the model has several inputs; write --shape NAME=1,8")
    inputs = None
    if arguments.inputs:
        inputs = {name: tensor.numpy() for name, tensor in open_checkpoint(arguments.inputs).tensors.items()}
        if len(inputs) == len(names) == 1:
            inputs = dict(zip(names, inputs.values()))
    # What the user's code prints is not a result.
    with redirect_stdout(sys.stderr):
        result = verify(
            source,
            _build(*arguments.model),
            arguments.weights,
            inputs=inputs,
            shapes={name or names[0]: shape for name, shape in arguments.shape},
            seed=arguments.seed,
            atol=arguments.atol,
            rtol=arguments.rtol,
        )
    if not (result and arguments.quiet):
        print(result)
    return 0 if result else 1


def _factory(text: str) -> tuple[str, str]:
    code, _, name = text.rpartition(":")
    if not code or not name.isidentifier():
        raise ValueError(f"{text!r} is neither package.module:function nor file.py:function")
    return code, name


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, dims = text.rpartition("=")
    sizes = [size.strip() for size in dims.replace("x", ",").split(",")]
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"{text!r} is not a shape such as 1,3,224,224 or tokens=1,16")
    return name, tuple(map(int, sizes))


def _build(code: str, name: str) -> object:
    is_file = code.endswith(".py")
    sys.path[:0] = [os.path.dirname(os.path.abspath(code)), os.getcwd()] if is_file else [os.getcwd()]
    try:
        members = runpy.run_path(code) if is_file else vars(importlib.import_module(code))
    except Exception as error:  # The user's code may raise anything.
        raise ConfigError(f"{code}: cannot be imported: {type(error).__name__}: {error}") from error
    if name not in members:
        raise ConfigError(f"{code}: there is no {name!r}{suggestion(name, members)}")
    try:
        return members[name]()
    except Exception as error:
        raise ConfigError(f"{code}: calling {name}() failed: {type(error).__name__}: {error}") from error

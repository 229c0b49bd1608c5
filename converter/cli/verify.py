"""`weightport verify`."""

from __future__ import annotations

import argparse

from converter.api.factories import Factory
from converter.api.load import load
from converter.cli.options import add_trial_flags, printing_to_stderr, trial_options, typed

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
        type=typed(Factory.parse),
        metavar="CODE:FACTORY",
        help="the function or class that builds your model: file.py:build or package.module:build",
    )
    add_trial_flags(parser)
    add("--seed", type=int, default=0, help="the seed of the made-up inputs (default: 0)")
    add("--atol", type=float, help="allow this absolute error in every element (default: at most 1e-6)")
    add(
        "--rtol",
        type=float,
        help="allow this fraction of each output's largest value, in place of what rounding can do",
    )
    add("-q", "--quiet", action="store_true", help="print only errors and mismatches")


def run(arguments: argparse.Namespace) -> int:
    from converter.api.verify import verify

    source = load(arguments.onnx)
    if len(source.inputs) != 1 and any(not name for name, _ in arguments.shape or ()):
        arguments.usage_error("the model has several inputs; write --shape NAME=1,8")
    with printing_to_stderr(), arguments.model.built() as model:
        result = verify(
            source,
            model,
            arguments.weights,
            seed=arguments.seed,
            atol=arguments.atol,
            rtol=arguments.rtol,
            **trial_options(arguments),
        )
    if not (result and arguments.quiet):
        print(result)
    return 0 if result else 1

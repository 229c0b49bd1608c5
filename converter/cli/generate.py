"""`weightport generate`."""

from __future__ import annotations

import argparse

from converter.api.generate import Generation, generate
from converter.cli.options import add_input_flags, add_output_flags, input_options, printing_to_stderr, typed
from converter.cli.progress import progress_bar
from converter.frameworks import generated_layouts, layout_name
from converter.mapping.config import spelling
from converter.text import byte_size, counted, printable

_MOST_INPUTS = 3

EXAMPLE = """example:
  weightport generate model.onnx --layout pytorch -o generated
  python -c 'from generated import model; print(model.load())'
  weightport refit model.onnx tuned.pt --like generated/model.py:build -o new.onnx"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file, or hf://owner/repo/path.onnx")
    add(
        "--layout",
        required=True,
        type=typed(layout_name),
        help=f"the framework: {', '.join(generated_layouts())}",
    )
    add("-o", "--output", required=True, metavar="FOLDER", help="where to write model.py and its weights")
    add("--dtype", type=typed(spelling.float_dtype), help="float16 or bfloat16; the default is float32")
    add_input_flags(parser)
    add(
        "--no-proof",
        action="store_true",
        help="do not run the model; the framework then need not be installed",
    )
    add_output_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress_bar(arguments.quiet) as progress, printing_to_stderr():
        result = generate(
            arguments.model,
            arguments.output,
            layout=arguments.layout,
            dtype=arguments.dtype,
            proof=not arguments.no_proof,
            force=arguments.force,
            progress=progress,
            **input_options(arguments),
        )
    if not arguments.quiet:
        print("\n".join(map(printable, _summary(result))))
    return 0


def _summary(result: Generation) -> list[str]:
    lines = counted(result.source.count("\n"), "line")
    weights = f"{counted(len(result.plan.entries), 'tensor')}, {byte_size(result.plan.nbytes)}"
    summary = [
        f"Wrote {result.files[0]} ({lines}) and {result.files[1]} ({weights}) in {result.seconds:.1f} s"
    ]
    if result.batch_is_fixed:
        summary.append("The batch size stays 1, because the graph mixes that axis with others.")
    if not result.proved:
        return [*summary, "Unproved: the model was not run."]
    runs = (
        ", ".join(f"{name} {list(shape)}" for name, shape in [*each.items()][:_MOST_INPUTS])
        + f" and {len(each) - _MOST_INPUTS} more" * (len(each) > _MOST_INPUTS)
        for each in result.proved_shapes
    )
    return [
        *summary,
        "Proved: it gives the outputs that onnxruntime gives, on",
        *(f"  {run}" for run in runs),
    ]

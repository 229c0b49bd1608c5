"""The `weightport` command. Each subcommand is one module: it parses, calls the API and prints."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial

from converter.errors import WeightportError
from converter.text import printable
from converter.version import __version__

_COMMANDS = {
    "convert": "write a model's weights as safetensors, npz or HDF5",
    "inspect": "show what is in a model or a weights file",
    "diff": "compare the tensors of two files",
    "match": "pair a model's layers with your own, and write the config",
    "verify": "run the ONNX model and your port, and compare them",
    "batch": "convert many models",
}
_EXAMPLE = "example:\n  weightport convert model.onnx --layout pytorch -o model.safetensors"
_MOST_PROBLEMS = 40
_FORMATTER = partial(argparse.RawDescriptionHelpFormatter, width=80, max_help_position=28)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handlers = {n: signal.signal(n, _stop) for n in stops if signal.getsignal(n) == signal.SIG_DFL}
    try:
        try:
            arguments = _parse(list(sys.argv[1:] if argv is None else argv))
            status: int = arguments.run(arguments)
            return status
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except WeightportError as error:
        return _fail(error.problems)
    except MemoryError:
        return _fail(["out of memory"])
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        return _fail([f"{error.filename}: {error.strerror}" if error.filename else str(error)])
    except KeyboardInterrupt as stop:
        print("interrupted", file=sys.stderr)
        return 128 + int(stop.args[0] if stop.args else signal.SIGINT)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _stop(number: int, _frame: object) -> None:
    raise KeyboardInterrupt(number)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="weightport",
        description="Get weights out of ONNX and into PyTorch, Keras, Flax or MLX.",
        epilog=_EXAMPLE,
        formatter_class=_FORMATTER,
    )
    parser.add_argument("--version", action="version", version=f"weightport {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=_FORMATTER)
        if argv[:1] == [name]:
            module = importlib.import_module(f"converter.cli.{name}")
            command.description, command.epilog = f"{summary[0].upper()}{summary[1:]}.", module.EXAMPLE
            module.add_arguments(command)
            command.set_defaults(run=module.run, usage_error=command.error)
    return parser.parse_args(argv)


def _fail(problems: Sequence[str]) -> int:
    for problem in problems[:_MOST_PROBLEMS]:
        first, *rest = map(printable, problem.split("\n"))
        print(f"error: {first}", *rest, sep="\n", file=sys.stderr)
    if len(problems) > _MOST_PROBLEMS:
        print(f"... and {len(problems) - _MOST_PROBLEMS:,} more problems", file=sys.stderr)
    return 1

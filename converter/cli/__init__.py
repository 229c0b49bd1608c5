"""The `weightport` command. Each subcommand is one module: it parses, calls the API and prints."""

from __future__ import annotations

import argparse
import errno
import gc
import importlib
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, TextIO

from converter.errors import WeightportError
from converter.text import printable
from converter.version import __version__

_COMMANDS = {
    "convert": "write a model's weights to a file, raw or for your own model",
    "generate": "write a model's source code and weights for your framework",
    "refit": "write tuned weights back into an ONNX file",
    "inspect": "show what is in a model or a weights file",
    "diff": "compare the tensors of two files",
    "match": "find where each weight goes in your model; save that as a config",
    "verify": "run the ONNX model and your own, and compare their outputs",
    "batch": "convert many models",
}
_EXAMPLE = "example:\n  weightport convert model.onnx --layout pytorch -o model.safetensors"
_MOST_PROBLEMS = 40
_NAMES_CODE = re.compile(r":\w+$")
_FORMATTER = partial(argparse.RawDescriptionHelpFormatter, width=80, max_help_position=28)


def script() -> int:
    """The installed command. Unlike `main`, it has the process to itself, and need not tidy up."""
    runs_a_model = any(map(_NAMES_CODE.search, sys.argv[1:]))
    runs_a_model |= sys.argv[1:2] == ["generate"] and "--no-proof" not in sys.argv
    if not runs_a_model:
        # Nothing else multiplies matrices, and starting OpenBLAS's threads slows numpy's import.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if not runs_a_model and sys.argv[1:2] != ["batch"]:
        gc.disable()
    status = main()
    gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    arguments = argparse.Namespace()
    with _stoppable(), redirect_stdout(_tolerant(sys.stdout)), redirect_stderr(_tolerant(sys.stderr)):
        try:
            try:
                arguments = _parse(list(sys.argv[1:] if argv is None else argv))
                status: int = arguments.run(arguments)
                return status
            finally:
                if sys.stdout:
                    sys.stdout.flush()
        except WeightportError as error:
            return _fail(error.problems, arguments)
        except MemoryError:
            return _fail(["out of memory"], arguments)
        except OSError as error:
            return _fail([f"{error.filename}: {error.strerror}" if error.filename else str(error)], arguments)
        except KeyboardInterrupt as stop:
            print("interrupted", file=sys.stderr)
            return 128 + _signal_behind(stop)


class _TolerantStream:
    """Discards what a closed pipe will not take, so that the command ends with its work and status intact."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            # Python flushes once more as it exits, and would complain.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # The second is how Windows says it.
                raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _tolerant(stream: TextIO) -> Any:
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    stream.reconfigure(errors="backslashreplace")
    return _TolerantStream(stream)


@contextmanager
def _stoppable() -> Iterator[None]:
    """Make SIGTERM act as Ctrl-C does, and see that neither is lost."""
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handlers = {n: signal.signal(n, _stop) for n in stops if signal.getsignal(n) == signal.SIG_DFL}
    report = sys.unraisablehook

    def stop_again(lost: sys.UnraisableHookArgs) -> None:
        # Python drops an exception raised in a finaliser, and h5py runs several for each dataset.
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            report(lost)
            return
        from threading import Timer

        Timer(0.01, signal.raise_signal, [_signal_behind(lost.exc_value)]).start()

    sys.unraisablehook = stop_again
    try:
        yield
    finally:
        sys.unraisablehook = report
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _stop(number: int, _frame: object) -> None:
    raise KeyboardInterrupt(number)


def _signal_behind(stop: KeyboardInterrupt) -> int:
    return int(stop.args[0] if stop.args else signal.SIGINT)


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
            command.add_argument(
                "--all-problems",
                action="store_true",
                help=f"print every problem, and not only the first {_MOST_PROBLEMS}",
            )
            command.set_defaults(run=module.run, usage_error=command.error)
    return parser.parse_args(argv)


def _fail(problems: Sequence[str], arguments: argparse.Namespace) -> int:
    shown = problems if getattr(arguments, "all_problems", False) else problems[:_MOST_PROBLEMS]
    for problem in shown:
        first, *rest = map(printable, problem.split("\n"))
        print(f"error: {first}", *rest, sep="\n", file=sys.stderr)
    if hidden := len(problems) - len(shown):
        saved = ", and --report FILE.json saves them" if "report" in arguments else ""
        print(f"... and {hidden:,} more problems; --all-problems prints them{saved}", file=sys.stderr)
    return 1

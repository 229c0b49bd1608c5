"""What every public function does at its edge, so that it behaves inside someone else's program."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from io import IOBase
from typing import Any, ParamSpec, TypeVar

from converter.api.arguments import check_arguments, positional_names
from converter.interrupts import dutifully
from converter.paths import expanded
from converter.tensor.origins import Watch

P = ParamSpec("P")
T = TypeVar("T")

_PATHS = frozenset(
    [
        *("source", "model", "onnx", "a", "b", "external_data", "weights", "like", "config"),
        *("inputs", "trial_inputs", "calibrate", "output", "report"),
    ]
)
_CALLBACKS = ("progress", "search_progress")


class _FromCallback(BaseException):
    """Carries a callback's exception past the handlers that would blame a file or a model for it.

    `call` stands for the call that was given the callback: a batch makes calls of its own.
    """

    def __init__(self, error: Exception, call: object) -> None:
        self.error, self.call = error, call


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Checks arguments, expands `~`, fails if an input changes, and lets Ctrl-C and callbacks' errors out."""
    positional = positional_names(function)

    @wraps(function)
    def called(*arguments: Any, **keywords: Any) -> T:
        call, being_handled = object(), sys.exception()
        prepared = partial(_prepared, call)
        given = [*map(prepared, positional, arguments), *arguments[len(positional) :]]
        named = {name: prepared(name, value) for name, value in keywords.items()}
        check_arguments(function, [*zip(positional, given), *named.items()])
        try:
            with Watch():
                return dutifully(partial(function, *given, **named))
        except (Exception, _FromCallback) as error:
            if (cause := _hidden_cause(error, being_handled)) is None:
                raise
        raise cause.error if isinstance(cause, _FromCallback) and cause.call is call else cause

    return called


def _prepared(call: object, name: str, value: Any) -> Any:
    if name in _CALLBACKS and callable(value):
        return partial(_call_back, call, value)
    if name not in _PATHS:
        return value
    if isinstance(value, Iterator) and not isinstance(value, IOBase):  # Such as `Path.glob` gives.
        value = list(value)
    return type(value)(map(_expanded, value)) if type(value) in (list, tuple) else _expanded(value)


def _expanded(value: object) -> object:
    """A path object stays one, because only text can name code or an address."""
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or (full := expanded(path)) == path:
        return value
    from pathlib import Path

    return full if isinstance(value, str) else Path(full)


def _call_back(call: object, callback: Callable[[int, int], object], done: int, total: int) -> object:
    try:
        return callback(done, total)
    except Exception as error:
        raise _FromCallback(error, call) from None


def _hidden_cause(error: BaseException, earlier: BaseException | None) -> BaseException | None:
    """Cleaning up after an interruption can fail in its turn, in our code or in a library's."""
    link: BaseException | None = error
    while link is not None and link is not earlier:
        if isinstance(link, KeyboardInterrupt | _FromCallback):
            return link
        link = link.__context__
    return None

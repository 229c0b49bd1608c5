"""The members and methods of a model that may have been exported by themselves."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from converter.proof.calling import joined

_DEEPEST = 3
_DEEPEST_METHOD = 2
# Any other method might save, download or train, so none is called on a guess.
_METHOD = re.compile(r"get_\w+_features|(encode|decode|embed)(_\w+)?|forward_\w+|[a-z]\w*_forward")


def member_paths(
    model: Any, children: Callable[[Any], Mapping[str, Any]], path: str = "", depth: int = 1
) -> Iterator[str]:
    """`children` gives the modules directly in a module, by attribute. A deep single layer is no part."""
    for name in filter(_METHOD.fullmatch, dir(type(model))) if depth <= _DEEPEST_METHOD else ():
        if inspect.isfunction(inspect.getattr_static(type(model), name, None)):
            yield joined(path, name)
    for name, child in children(model).items() if depth <= _DEEPEST else ():
        if depth == 1 or children(child):
            yield joined(path, name)
            yield from member_paths(child, children, joined(path, name), depth + 1)


def member(model: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        model = getattr(model, name)
    return model

"""The members and methods of a PyTorch model that may have been exported by themselves."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from converter.proof.calling import joined

_DEEPEST = 3
# Any other method might save, download or train, so none is called on a guess.
_METHOD = re.compile(r"get_\w+_features|(encode|decode|embed|forward)(_\w+)?|[a-z]\w*_forward")


class Part(NamedTuple):
    """`function` is the module `owner`, or one of its methods."""

    path: str
    owner: Any
    function: Any

    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.owner.forward if self.function is self.owner else self.function)
        except ValueError:  # A traced module has none.
            return inspect.signature(lambda *inputs: None)

    def size(self) -> int | None:
        """The elements of its parameters. What a method reads is not known."""
        return sum(each.numel() for each in self.owner.parameters()) if self.function is self.owner else None


def parts_of(model: Any) -> Iterator[Part]:
    """Other than the model itself."""
    for path, module in model.named_modules():
        depth = len(path.split(".")) if path else 0
        if depth > _DEEPEST or next(module.parameters(), None) is None:
            continue
        is_layer = depth > 1 and next(module.children(), None) is None
        if path and not is_layer and not isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield Part(path, module, module)
        for name in dir(type(module)) if depth < 2 else ():
            is_method = inspect.isfunction(inspect.getattr_static(type(module), name, None))
            if is_method and name != "forward" and _METHOD.fullmatch(name):
                yield Part(joined(path, name), module, getattr(module, name))

"""The limits within which a library builds a model from a config that nobody has vouched for."""

from __future__ import annotations

import importlib
import math
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from converter.errors import ConfigError

# A prime, so that no two rows of a matrix get the same values.
_RANDOM_BLOCK = 65_521
_MOST_TENSORS = 500_000
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty")
_SIZED = ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn")
# The seal changes what the whole process sees.
_SEAL = threading.RLock()


@contextmanager
def sealed(library: str) -> Iterator[None]:
    """No download, no kernel from the hub and no other config, not even those that are a class's default."""

    def refuse(name: object = "", *_args: Any, **_kwargs: Any) -> NoReturn:
        raise ConfigError(f"it asks for {name!r}, and only the config itself is read")

    with _SEAL, ExitStack() as stack:
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        stack.enter_context(mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        if library == "transformers":
            base = importlib.import_module("transformers").PretrainedConfig
            stack.enter_context(mock.patch.object(base, "get_config_dict", staticmethod(refuse)))
            kernels = importlib.import_module("transformers.integrations.hub_kernels")
            stack.enter_context(mock.patch.object(kernels, "get_kernel", refuse, create=True))
        yield


@contextmanager
def quick_initialisation(most_elements: int) -> Iterator[None]:
    """Every tensor gets defined values, the same each time, and a large one costs no more than a copy."""
    with torch.random.fork_rng(devices=[]), _Initialising(most_elements):
        torch.default_generator.manual_seed(0)
        yield


class _Initialising(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, most_elements: int) -> None:
        super().__init__()
        self._most_elements = most_elements
        self._elements = self._tensors = 0

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name in _SIZED:
            self._count(math.prod(args[0]))
        if name in ("normal_", "uniform_") and args[0].numel() > _RANDOM_BLOCK and args[0].is_contiguous():
            flat = args[0].detach().view(-1)
            block = function(flat.new_empty(_RANDOM_BLOCK), *args[1:], **kwargs)
            for part in flat.split(_RANDOM_BLOCK) if not flat.is_meta else ():
                part.copy_(block[: len(part)])
            return args[0]
        result = function(*args, **kwargs)
        return result.zero_() if name in _EMPTY else result

    def _count(self, elements: int) -> None:
        self._elements, self._tensors = self._elements + elements, self._tensors + 1
        if self._elements > self._most_elements or self._tensors > _MOST_TENSORS:
            raise ConfigError(
                f"it is far larger than the ONNX files: the limit for them is {self._most_elements:,} "
                f"weights in {_MOST_TENSORS:,} tensors"
            )

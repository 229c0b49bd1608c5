"""PyTorch's state dicts. They are pickles, which PyTorch reads with leave to build nothing but tensors."""

from __future__ import annotations

import pickle
import re
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from converter.checkpoints.checkpoint import Checkpoint, checked_shape, damage_named
from converter.errors import MissingExtraError, ModelError
from converter.tensor import DTYPES, MappedFile, Tensor
from converter.tensor.base import computed

# Before this release, a pickle could run code in spite of `weights_only`.
_SAFE_RELEASE = (2, 6)
# Where training scripts put the state dict, beside the optimiser's.
_WRAPPERS = ("state_dict", "model_state_dict", "model")
_ADVICE = "save one with torch.save(model.state_dict(), path)"
# Two threads in `catch_warnings` at once could leave the caller's warnings off for good.
_silencing = threading.Lock()


def read(path: str, file: MappedFile) -> Checkpoint:
    torch = _torch(path)
    with damage_named(path, "the state dict"), _silencing, warnings.catch_warnings(action="ignore"):
        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=bytes(file.memory[:2]) == b"PK")
        except (pickle.UnpicklingError, RuntimeError) as error:
            if "weights_only" not in str(error):
                raise
            raise ModelError(
                f"{path}: this is no plain state dict, and nothing else is loaded; {_ADVICE}"
            ) from error
    if isinstance(state, Mapping):
        state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping):
        raise ModelError(f"{path}: it holds a {type(state).__name__}, not a state dict; {_ADVICE}")
    checkpoint = Checkpoint(path, "pytorch")
    for name, value in state.items():
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta
        if not (isinstance(name, str) and is_dense and str(value.dtype).removeprefix("torch.") in DTYPES):
            raise ModelError(f"{path}: {name!r} is not a plain tensor with a name; {_ADVICE}")
        with damage_named(path, "the state dict"):
            checkpoint.tensors[name] = _lazy(torch, name, value.detach())
    return checkpoint


def _lazy(torch: Any, name: str, value: Any) -> Tensor:
    dtype = DTYPES[str(value.dtype).removeprefix("torch.")]

    def data() -> Any:
        flat = value.new_empty(value.shape).copy_(value).view(-1)
        return flat.view(torch.uint8).numpy().view(dtype.storage)

    return computed(checked_shape(tuple(value.shape), name), dtype, data, name)


def _torch(path: str) -> Any:
    needs = f"{path}: reading it needs PyTorch 2.6 or later: pip install 'torch>=2.6'"
    try:
        import torch
    except ImportError as error:
        raise MissingExtraError(f"{needs} ({error})") from error
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_RELEASE:
        raise MissingExtraError(needs)
    return torch

"""Keeps a GPU from multiplying float32 numbers in fewer bits, as cuDNN does by default."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    backends = (torch.backends.cudnn, torch.backends.cuda.matmul) if torch.cuda.is_initialized() else ()
    with ExitStack() as stack:
        for backend in backends:
            # The flag cannot be read once a program has chosen a precision for each kind of operation.
            with suppress(RuntimeError):
                if backend.allow_tf32:
                    stack.callback(setattr, backend, "allow_tf32", True)
                    backend.allow_tf32 = False
        yield

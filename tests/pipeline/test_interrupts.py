"""Ctrl-C at each point where Python could deliver it, while other threads share the work."""

import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest

import converter
from tests.support import command
from tests.support.models import save_model

pytestmark = command.linux_only

_SHARED_WITH_THREADS = ("threading.py", "_base.py", "thread.py", "two_cores.py", "stream.py")


def interrupted_at(step, action):
    """Whether `action` got that far. Python sees a signal as a function starts, or a built-in one ends."""
    steps, reached = itertools.count(), []

    def count_down(frame, event, _):
        is_shared = frame.f_code.co_filename.endswith(_SHARED_WITH_THREADS)
        if is_shared and event in ("call", "c_return") and next(steps) == step:
            reached.append(step)
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(count_down)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)
    return bool(reached)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_an_interruption_anywhere_ends_the_run_cleanly(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("converter.writers.files._TWO_CORE_BYTES", 0)
    monkeypatch.setattr("converter.writers.two_cores._MOST_WAITING", 1)
    monkeypatch.setattr("converter.pipeline.stream._THREADS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    source = save_model(tmp_path / "m.onnx", {name: np.ones(140_000, "float32") for name in "abc"})
    output, threads = tmp_path / "out.safetensors", threading.active_count()
    converter.convert(source, output, dtype=dtype)
    for step in itertools.count():
        output.unlink(missing_ok=True)
        if not interrupted_at(step, lambda: converter.convert(source, output, dtype=dtype)):
            break
        assert {*os.listdir(tmp_path)} <= {source.name, output.name}
    # An idle thread stays only where the interruption falls on the very steps that dismiss it.
    assert step > 20 and threading.active_count() <= threads + 5

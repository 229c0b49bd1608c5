"""Ctrl-C at each point where Python could deliver it, while other threads share the work."""

import gc
import itertools
import os
import signal
import sys
import threading
import traceback
from inspect import CO_GENERATOR

import numpy as np
import pytest

import converter
from tests.support import command
from tests.support.models import save_model

pytestmark = command.linux_only

_OTHER_FILES = ("threading.py", "contextlib.py", "interrupts.py", "two_cores.py")


def interrupted_at(step, action):
    """The KeyboardInterrupt, if `action` got that far. Python sees a signal as a function starts, or as a
    built-in one ends.
    """
    steps = itertools.count()

    def count_down(frame, event, _):
        is_counted = "pipeline" in (path := frame.f_code.co_filename) or path.endswith(_OTHER_FILES)
        # A generator that is closed by its last reference going would swallow the exception.
        is_step = event == "c_return" or (event == "call" and not frame.f_code.co_flags & CO_GENERATOR)
        if is_counted and path != __file__ and is_step and next(steps) == step:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(count_down)
    try:
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)
    assert next(steps) <= step, "the interruption was lost"
    return None


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_an_interruption_anywhere_leaves_nothing_behind(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("converter.writers.files._TWO_CORE_BYTES", 0)
    monkeypatch.setattr("converter.writers.two_cores._MOST_WAITING", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    source = save_model(tmp_path / "m.onnx", {name: np.ones(140_000, "float32") for name in "abc"})
    output = tmp_path / "out.safetensors"

    def state():
        hidden = [name for name in os.listdir(tmp_path) if name.startswith(".")]
        return (
            threading.active_count(),
            signal.getsignal(signal.SIGTERM),
            hidden,
        )

    converter.convert(source, output, dtype=dtype)
    gc.collect()
    before, descriptors = state(), len(os.listdir("/proc/self/fd"))
    for step in itertools.count():
        output.unlink(missing_ok=True)
        # A notebook keeps the exception, and with it every frame.
        kept = interrupted_at(step, lambda: converter.convert(source, output, dtype=dtype))
        assert state() == before, "".join(traceback.format_exception(kept))
        if kept is None:
            break
    gc.collect()
    assert step > 100 and len(os.listdir("/proc/self/fd")) == descriptors

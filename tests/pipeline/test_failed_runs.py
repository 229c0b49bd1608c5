"""Real processes that are stopped, killed or short of room while they write."""

import signal

import numpy as np
import pytest

import converter
from tests.support import command
from tests.support.models import assert_identical, model_bytes, save_model
from tests.support.outputs import read_arrays, snapshot

pytestmark = command.posix_only

ARRAYS = {name: np.full(50_000, number, np.float32) for number, name in enumerate("abc")}
# Runs `stop()` when the last tensor is about to be written.
MIDWAY = """
import os, signal, time, weakref
from converter.pipeline.stream import FileContents
signal.signal(signal.SIGINT, signal.default_int_handler)
stream = FileContents.stream
def stream_and_stop(self, names=None):
    for name, block in stream(self, names):
        if name == "c":
            {stop}
            time.sleep(60)
        yield name, block
FileContents.stream = stream_and_stop
"""
AT_EACH_RENAME = """
import signal
def stop(event, about):
    if event == "os.rename" and ".partial" in about[0]:
        signal.raise_signal(signal.SIGTERM)
sys.addaudithook(stop)
"""


@pytest.fixture(params=[None, 200_000], ids=["one file", "shards"])
def arguments(request, suffix, tmp_path):
    """A command that would replace an existing output."""
    source, output = save_model(tmp_path / "m.onnx", ARRAYS), tmp_path / f"out{suffix}"
    old = model_bytes({name: array + 9 for name, array in ARRAYS.items()})
    converter.convert(old, output, max_shard_size=request.param)
    return [
        "convert",
        source,
        "--force",
        *(["--max-shard-size", request.param] if request.param else []),
        "-o",
        output,
    ]


def signalled(name):
    return MIDWAY.format(stop=f"os.kill(os.getpid(), signal.{name})")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_stopped(arguments, name, tmp_path):
    before = snapshot(tmp_path)
    result = command.run(*arguments, before=signalled(name))
    assert (result.returncode, result.stderr) == (128 + getattr(signal, name), "interrupted\n")
    assert snapshot(tmp_path) == before


def test_a_signal_that_lands_in_a_finaliser_is_not_lost(tmp_path):
    source = save_model(tmp_path / "m.onnx", ARRAYS)
    stop = MIDWAY.format(stop="weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)")
    result = command.run(
        "convert", source, "-o", tmp_path / "out.npz", before=stop.replace("sleep(60)", "sleep(1)")
    )
    assert (result.returncode, result.stderr) == (128 + signal.SIGTERM, "interrupted\n")
    assert list(tmp_path.iterdir()) == [source]


def test_a_signal_during_the_renames_lets_them_finish(arguments, tmp_path):
    names = snapshot(tmp_path).keys()
    assert command.run(*arguments, before=AT_EACH_RENAME).returncode == 128 + signal.SIGTERM
    assert snapshot(tmp_path).keys() == names
    assert_identical(read_arrays(arguments[-1]), ARRAYS)


def test_killed(arguments, tmp_path):
    before, after = snapshot(tmp_path), []
    for _ in range(2):
        assert command.run(*arguments, before=signalled("SIGKILL")).returncode == -signal.SIGKILL
        after.append(snapshot(tmp_path))
        assert before.items() <= after[-1].items()
    assert after[0].keys() == after[1].keys()
    assert command.run(*arguments).returncode == 0
    assert snapshot(tmp_path).keys() == before.keys()
    assert_identical(read_arrays(arguments[-1]), ARRAYS)


@pytest.mark.parametrize("room", [50, 200_050])
def test_out_of_room(arguments, room, tmp_path):
    before = snapshot(tmp_path)
    result = command.run(*arguments, before=f"sys.dont_write_bytecode = True; {command.limit('FSIZE', room)}")
    assert (result.returncode, result.stderr) == (
        1,
        f"error: {arguments[-1]}: cannot be written: File too large\n",
    )
    assert snapshot(tmp_path) == before

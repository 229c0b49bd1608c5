"""Inputs that another program overwrites or truncates while we have them open."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import converter
from converter.proof.live import LiveModel
from converter.tensor import MappedFile
from tests.support import command
from tests.support.models import ROOT, assert_identical, external_tensor, model_of, save_model
from tests.support.outputs import read_arrays, snapshot

pytestmark = command.posix_only

CHANGED = "the file has changed since it was opened"
# Cuts the file at the worst moment: after a piece's checks, and before its bytes are read.
CUT_UNDER_A_READ = """
import os
from converter.tensor import MappedFile
from converter.writers import files
files._TWO_CORE_BYTES = {two_core_bytes}
calls, touch = [], MappedFile.touch
def touch_and_cut(nbytes):
    touch(nbytes)
    calls.extend([nbytes] * (nbytes > 3 << 20))
    if len(calls) == 2:
        os.truncate({path!r}, 5000)
MappedFile.touch = staticmethod(touch_and_cut)
"""


def overwrite(path, *arguments):
    """In place, as `onnx.save` does, and with a later time whatever the clock's grain."""
    later = os.stat(path).st_mtime_ns + 10**9
    save_model(path, *arguments)
    os.utime(path, ns=(later, later))


@pytest.fixture(params=[10, 400_000], ids=["read whole", "mapped"])
def ones(request):
    return np.ones(request.param, np.float32)


@pytest.mark.parametrize("kept", [1.0, 0.1])
def test_an_array_is_the_callers_own(ones, kept, tmp_path):
    with converter.load(path := save_model(tmp_path / "m.onnx", {"w": ones})) as model:
        arrays = [model.weights["w"].numpy(), np.asarray(model.weights["w"])]
    overwrite(path, {"w": ones[: int(kept * len(ones))] * 2})
    for array in arrays:
        assert_identical(array, ones)
        array += 1


def test_an_open_model_refuses_its_overwritten_file(ones, tmp_path):
    path = save_model(tmp_path / "m.onnx", {"w": ones}, [helper.make_node("Relu", ["w"], ["y"])])
    model = converter.load(path)
    overwrite(path, {"w": ones[:2]})
    for use in (
        model.weights["w"].numpy,
        lambda: model.inputs,
        lambda: model.nodes[0].doc_string,
        lambda: converter.inspect(model),
        lambda: converter.diff(model, path),
        lambda: converter.convert(model, tmp_path / "out.npz"),
    ):
        with pytest.raises(converter.ModelError, match=f"m.onnx: {CHANGED}"):
            use()
    assert os.listdir(tmp_path) == ["m.onnx"]


@pytest.mark.parametrize("fate", ["deleted", "replaced by a rename"])
def test_a_model_outlives_its_name(ones, fate, tmp_path):
    model = converter.load(path := save_model(tmp_path / "m.onnx", {"w": ones}))
    path.unlink() if fate == "deleted" else os.replace(save_model(tmp_path / "new", {"w": -ones}), path)
    converter.convert(model, tmp_path / "out.npz")
    assert_identical(read_arrays(tmp_path / "out.npz"), {"w": ones})


def test_data_that_was_replaced_before_its_first_use(ones, tmp_path):
    (tmp_path / "data").write_bytes(ones.tobytes())
    model = converter.load(save_model(tmp_path / "m.onnx", [external_tensor(ones, "w", "data")]))
    (tmp_path / "new").write_bytes((-ones).tobytes())
    os.replace(tmp_path / "new", tmp_path / "data")
    with pytest.raises(converter.ModelError, match=f"data: {CHANGED}"):
        model.weights["w"].numpy()


@pytest.mark.parametrize("shard_size", [None, 1])
def test_a_source_that_changes_midway_gives_no_output(ones, suffix, shard_size, tmp_path):
    path = save_model(tmp_path / "m.onnx", {"a": ones, "b": ones})

    def change(done, total):
        if done == total // 2:
            overwrite(path, {"a": -ones, "b": -ones})

    with pytest.raises(converter.ModelError, match=CHANGED):
        converter.convert(
            path,
            tmp_path / f"out{suffix}",
            max_shard_size=shard_size,
            report=tmp_path / "report.json",
            progress=change,
        )
    assert os.listdir(tmp_path) == ["m.onnx"]


def test_a_live_model_keeps_its_values_if_the_source_changes(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    weights, gemm = (
        {"weight": np.ones((2, 3), "float32")},
        helper.make_node("Gemm", ["x", "weight"], ["y"], transB=1),
    )
    path, target = save_model(tmp_path / "m.onnx", weights, [gemm]), torch.nn.Linear(3, 2, bias=False)
    before, assign = target.weight.clone(), LiveModel.assign
    monkeypatch.setattr(LiveModel, "assign", lambda *given: overwrite(path, weights) or assign(*given))
    with pytest.raises(converter.ModelError, match=CHANGED):
        converter.load_into(target, path, proof=False)
    assert torch.equal(target.weight, before)


@pytest.mark.parametrize(
    ("name", "steps", "two_core_bytes"),
    [
        ("out.safetensors", "", 1 << 40),
        ("out.safetensors", "", 0),
        ("out.npz", "", 1 << 40),
        ("out.h5", "{cast: float16}", 1 << 40),
        ("out.safetensors", "transpose", 1 << 40),
    ],
)
def test_a_source_cut_under_a_read_is_named(name, steps, two_core_bytes, tmp_path):
    weights = {"w": np.ones((2048, 4096), np.float32)}
    onnx.save(model_of(weights), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    (config := tmp_path / "c.yaml").write_text(f"rules: [{{from: w, ops: [{steps}]}}]")
    before = CUT_UNDER_A_READ.format(path=str(tmp_path / "data"), two_core_bytes=two_core_bytes)
    result = command.run("convert", tmp_path / "m.onnx", "-c", config, "-o", tmp_path / name, before=before)
    assert (result.returncode, result.stderr) == (1, f"error: {tmp_path / 'data'}: {CHANGED}\n")
    assert sorted(snapshot(tmp_path)) == ["c.yaml", "data", "m.onnx"]


@pytest.mark.parametrize(
    "fault", ["os.truncate(theirs, 0); pages[-1]", "os.kill(os.getpid(), signal.SIGBUS)"]
)
def test_a_bus_error_that_is_not_ours_still_ends_the_process(fault, tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).write_bytes(bytes(2 << 20))
    program = f"""
import mmap, os, signal, sys
from {MappedFile.__module__} import MappedFile
ours, theirs = MappedFile.open(sys.argv[1]), sys.argv[2]
pages = mmap.mmap(os.open(theirs, os.O_RDONLY), 0, access=mmap.ACCESS_READ)
{command.limit("CORE", 0)}
{fault}
"""
    words = [sys.executable, "-c", program, tmp_path / "ours", tmp_path / "theirs"]
    assert subprocess.run(words, cwd=ROOT, timeout=60).returncode == -signal.SIGBUS

"""The library inside someone else's program: their collector, descriptors, signals, folder and locale."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest

import converter
from tests.support import command
from tests.support.models import ROOT, assert_identical, external_tensor, model_bytes, model_of, save_model
from tests.support.outputs import read_arrays

ARRAYS = {"a": np.ones(4, np.float32), "b": np.zeros(4, np.float32)}
MODEL = model_bytes(ARRAYS)


def test_the_collector_is_left_alone(tmp_path):
    states = []

    def work(number):
        converter.load(MODEL)
        converter.convert(
            MODEL, tmp_path / f"{number}.npz", progress=lambda *_: states.append(gc.isenabled())
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(20)))
    assert states and all(states) and gc.isenabled()


def test_generate_leaves_the_collector_alone(tmp_path, monkeypatch):
    calls = []
    for name in ("disable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_, name=name: calls.append(name))
    model = ROOT / "examples" / "arcface" / "arcface_r50_narrow.onnx"
    converter.generate(model, tmp_path / "out", layout="pytorch", proof=False)
    assert not calls


@command.linux_only
@pytest.mark.parametrize("external", [False, True])
def test_what_is_kept_holds_no_descriptor(external, tmp_path, monkeypatch):
    monkeypatch.setattr("converter.tensor.stored._READ_WHOLE_BYTES", 0)
    model = model_of({f"w{n}": np.full(4, n) for n in range(80)})
    options = {"save_as_external_data": external, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, path := tmp_path / "m.onnx", **options)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    kept = [converter.convert(path, tmp_path / "out.h5", force=True) for _ in range(3)]
    kept += [tensor.numpy() for tensor in converter.load(path).weights.values()]
    kept.append(converter.inspect(tmp_path / "out.h5"))
    assert len(os.listdir("/proc/self/fd")) == before
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del kept
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    "error",
    [OSError(28, "theirs"), TypeError("theirs"), converter.ConversionError("theirs"), StopIteration()],
)
def test_a_callbacks_exception_arrives_as_it_is(error, suffix, tmp_path):
    def fail(done, total):
        if done:
            raise error

    with pytest.raises(type(error)) as caught:
        converter.convert(MODEL, tmp_path / f"out{suffix}", report=tmp_path / "r.json", progress=fail)
    assert caught.value is error
    assert not os.listdir(tmp_path)


def test_an_interruption_is_not_hidden_by_a_failure_to_clean_up(tmp_path, monkeypatch):
    def write(self, path, contents):
        try:
            raise KeyboardInterrupt
        finally:
            raise BufferError

    monkeypatch.setattr("converter.writers.npz.NpzWriter.write", write)
    with pytest.raises(KeyboardInterrupt):
        converter.convert(MODEL, tmp_path / "out.npz")


def test_an_interruption_that_the_caller_is_handling_is_not_raised_again():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(converter.ModelError):
            converter.load(b"nonsense")


@command.posix_only
def test_absolute_paths_need_no_working_folder(tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(ARRAYS["a"].tobytes())
    source = save_model(tmp_path / "m.onnx", [external_tensor(ARRAYS["a"], "a", "data")])
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    converter.convert(source, tmp_path / "out.npz", report=tmp_path / "r.json")
    assert converter.diff(source, tmp_path / "out.npz").equal
    batch = command.run("batch", source, "-o", tmp_path / "out", cwd=None, env=_with_root())
    assert batch.returncode == 0, batch.stderr
    for call in (converter.load, lambda path: converter.batch(path, tmp_path / "out")):
        with pytest.raises(converter.WeightportError, match=r"m\.onnx"):
            call("m.onnx")


def _with_root(**more):
    return os.environ | {"PYTHONPATH": str(ROOT)} | more


@command.posix_only
def test_file_names_that_the_locale_cannot_spell(tmp_path):
    (tmp_path / "données").write_bytes(ARRAYS["a"].tobytes())
    save_model(tmp_path / "modèle.onnx", [external_tensor(ARRAYS["a"], name, "données") for name in "ab"])
    (tmp_path / "jobs.yaml").write_text("[{model: modèle.onnx, output: é.npz}]", encoding="utf-8")
    environment = _with_root(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")

    def run(*words):
        words = [sys.executable, "-m", "converter", *words]
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("convert", "modèle.onnx", "-o", "ü.npz", "--max-shard-size", "16")
    assert_identical(read_arrays(tmp_path / "ü.npz"), dict.fromkeys("ab", ARRAYS["a"]))
    run("diff", "modèle.onnx", "ü.npz.index.json")
    assert "1 converted" in run("batch", "jobs.yaml", "-o", "out")
    (tmp_path / "données").write_bytes(ARRAYS["b"].tobytes())
    assert "1 converted" in run("batch", "jobs.yaml", "-o", "out")


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_hdf5_file_that_the_caller_has_open(mode, tmp_path):
    with h5py.File(path := tmp_path / "w.h5", "w") as file:
        file.create_dataset("a", data=ARRAYS["a"])
        file.create_dataset("b", data=ARRAYS["b"], compression="gzip")
    with h5py.File(path, mode) as file:
        assert converter.diff(MODEL, path).equal
        assert_identical(file["a"][()], ARRAYS["a"])


@pytest.mark.parametrize("kind", [str, Path])
def test_a_tilde_is_the_home_folder(kind, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.chdir(tmp_path)
    save_model(home / "m.onnx", ARRAYS)
    (home / "c.yaml").write_text("dtype: float16")
    (home / "jobs.yaml").write_text("[{model: ~/m.onnx, config: ~/c.yaml}]")
    converter.convert(kind("~/m.onnx"), kind("~/w.npz"), config=kind("~/c.yaml"), report=kind("~/r.json"))
    assert converter.diff(kind("~/m.onnx"), kind("~/w.npz"), ignore_dtype=True).equal
    assert converter.load(source=kind("~/m.onnx")).weights.keys() == ARRAYS.keys()
    assert not converter.batch(iter([kind("~/jobs.yaml")]), kind("~/out")).failed
    assert command.run("convert", "~/m.onnx", "--output=~/cli.npz").returncode == 0
    assert os.listdir(tmp_path) == ["home"]
    assert {"w.npz", "r.json", "out", "cli.npz"} <= {*os.listdir(home)}

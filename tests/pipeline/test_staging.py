import os
import stat
import threading

import numpy as np
import pytest

import converter
from tests.support.command import posix_only
from tests.support.models import assert_identical, external_tensor, model_bytes, save_model
from tests.support.outputs import read_arrays, snapshot

ARRAYS = {"a": np.ones(4, np.float32), "b": np.zeros(4, np.float32)}
MODEL = model_bytes(ARRAYS)
either_form = pytest.mark.parametrize("shard_size", [None, 16], ids=["one file", "shards"])


@either_form
def test_replacing_needs_force(suffix, shard_size, tmp_path):
    converter.convert(
        model_bytes({"x": np.ones(4), "y": np.ones(4)}),
        output := tmp_path / f"out{suffix}",
        max_shard_size=shard_size,
    )
    before = snapshot(tmp_path)
    for size in (None, 16):
        with pytest.raises(converter.OutputError, match="--force"):
            converter.convert(MODEL, output, max_shard_size=size)
    assert snapshot(tmp_path) == before
    converter.convert(MODEL, output, max_shard_size=shard_size, force=True)
    assert_identical(read_arrays(output), ARRAYS)


@posix_only
def test_an_input_is_never_replaced(tmp_path):
    source = save_model(tmp_path / "m.onnx", [external_tensor(ARRAYS["a"], "a", "data")])
    (tmp_path / "data").write_bytes(ARRAYS["a"].tobytes())
    (config := tmp_path / "c.yaml").write_text("format: npz")
    (tmp_path / "soft").symlink_to(source)
    os.link(source, tmp_path / "hard")
    before = snapshot(tmp_path)
    for name in before:
        for output, report in ((tmp_path / name, None), (tmp_path / "out.npz", tmp_path / name)):
            with pytest.raises(converter.OutputError, match="one of the inputs"):
                converter.convert(source, output, config=config, report=report, force=True)
    assert snapshot(tmp_path) == before


@posix_only
def test_places_that_cannot_take_a_file(tmp_path):
    (tmp_path / "folder.npz").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe.npz")
    before = snapshot(tmp_path)
    for name in ("folder.npz", "file/out.npz", "pipe.npz", "x" * 300 + ".npz"):
        with pytest.raises(converter.OutputError, match=name):
            converter.convert(MODEL, tmp_path / name, force=True)
    assert snapshot(tmp_path) == before


@posix_only
@either_form
def test_umask_is_honoured_and_a_private_file_stays_private(suffix, shard_size, tmp_path):
    for umask, mode in ((0o027, 0o640), (0o077, 0o600), (0o022, 0o600)):
        previous = os.umask(umask)
        try:
            converter.convert(MODEL, tmp_path / f"out{suffix}", max_shard_size=shard_size, force=True)
        finally:
            os.umask(previous)
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {mode}


@either_form
def test_an_error_in_a_worker_thread_keeps_the_old_output(suffix, shard_size, tmp_path, small_blocks):
    converter.convert(MODEL, output := tmp_path / f"out{suffix}", max_shard_size=shard_size)
    before, threads = snapshot(tmp_path), set(threading.enumerate())
    model = model_bytes(
        {"a": np.ones(500, np.float32), "b": np.array([1] * 400 + [1e9] + [1] * 99, np.float32)}
    )
    with pytest.raises(converter.ConversionError, match="'b'"):
        converter.convert(model, output, dtype="float16", max_shard_size=shard_size, force=True)
    assert snapshot(tmp_path) == before
    assert set(threading.enumerate()) <= threads


def test_an_unforeseen_error_in_a_worker_fails_the_run(suffix, tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr("converter.tensor.kernels.casts.convert", lambda *_: 1 / 0)
    with pytest.raises(converter.OutputError, match="ZeroDivisionError"):
        converter.convert(model_bytes({"a": np.ones(500)}), tmp_path / f"out{suffix}", dtype="float16")
    assert not snapshot(tmp_path)


@either_form
@pytest.mark.parametrize("force", [True, False])
def test_a_second_run_to_one_path_waits_for_the_first(suffix, shard_size, force, tmp_path):
    output, errors = tmp_path / f"out{suffix}", []
    later = {name: array + 5 for name, array in ARRAYS.items()}

    def second_run():
        try:
            converter.convert(model_bytes(later), output, max_shard_size=shard_size, force=force)
        except converter.OutputError as error:
            errors.append(str(error))

    second = threading.Thread(target=second_run)

    def start_second_run_midway(done, total):
        if done == total // 2:
            second.start()
            second.join(0.05)
            assert second.is_alive()

    files = converter.convert(
        MODEL, output, max_shard_size=shard_size, progress=start_second_run_midway
    ).files
    second.join()
    assert ["exists" in error for error in errors] == ([] if force else [True])
    assert_identical(read_arrays(output), later if force else ARRAYS)
    assert sorted(map(str, tmp_path.iterdir())) == sorted(files)

"""What the jobs of one batch share: configs, templates, data files, folders and the progress bar."""

import errno
import os
from concurrent.futures import Executor, Future

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import converter
from tests.batches.samples import install_gate, save_model, statuses
from tests.support import command


class Between(Executor):
    """Runs each job at once, and `action` after it."""

    def __init__(self, action):
        self._action = action

    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        self._action()
        return future


@pytest.fixture
def zoo(tmp_path):
    for seed, name in enumerate("ab"):
        save_model(tmp_path / f"zoo/{name}.onnx", seed)
    (tmp_path / "out").mkdir()
    return tmp_path / "zoo"


def dtypes(result):
    return {array.dtype.name for job in result.jobs for array in load_file(job.output).values()}


@pytest.mark.parametrize("shard_size", [None, 1024])
def test_another_jobs_template_is_not_replaced(zoo, shard_size, tmp_path):
    out = tmp_path / "out"
    files = converter.convert(zoo / "b.onnx", out / "a.safetensors", max_shard_size=shard_size).files
    before = [os.stat(path).st_mtime_ns for path in files]
    jobs = f"[zoo/a.onnx, {{model: zoo/b.onnx, layout: pytorch, like: '{files[-1]}'}}]"
    (tmp_path / "jobs.yaml").write_text(jobs)
    result = converter.batch(tmp_path / "jobs.yaml", out, force=True, jobs=1)
    assert statuses(result) == ["failed", "converted"]
    assert "one of the inputs" in result.jobs[0].error
    assert [os.stat(path).st_mtime_ns for path in files] == before


def test_another_models_data_is_not_replaced(zoo):
    save_model(zoo / "b.onnx", save_as_external_data=True, location="a.safetensors")
    before = (zoo / "a.safetensors").read_bytes()
    assert statuses(converter.batch(zoo, zoo, force=True, jobs=1)) == ["failed", "converted"]
    assert (zoo / "a.safetensors").read_bytes() == before


@command.posix_only
def test_two_jobs_do_not_write_one_file_through_a_link(zoo, tmp_path):
    (tmp_path / "out/b.safetensors").symlink_to("a.safetensors")
    assert statuses(converter.batch(zoo, tmp_path / "out", force=True, jobs=1)) == ["converted", "failed"]


@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_config_is_read_once(zoo, in_a_list, tmp_path):
    (config := tmp_path / "c.yaml").write_text("dtype: float16")
    (tmp_path / "jobs.yaml").write_text("[{model: zoo, config: c.yaml}]")
    source, options = (tmp_path / "jobs.yaml", {}) if in_a_list else (zoo, {"config": config})
    for dtype in ("float16", "float64"):
        executor = Between(lambda: config.write_text("dtype: float64"))
        result = converter.batch(source, tmp_path / "out", executor=executor, **options)
        assert (statuses(result), dtypes(result)) == (["converted"] * 2, {dtype})


@command.linux_only
def test_a_config_from_a_pipe(zoo, tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"dtype: float16")
    os.close(writing)
    result = converter.batch(zoo, tmp_path / "out", config=f"/dev/fd/{reading}", jobs=1)
    os.close(reading)
    assert dtypes(result) == {"float16"}


def test_a_template_that_changes_fails_the_later_jobs(zoo, tmp_path):
    def save(dtype):
        save_file({name: np.zeros((16, 16), dtype) for name in "abc"}, tmp_path / "t.safetensors")

    save("float16")
    options = {"like": tmp_path / "t.safetensors", "layout": "pytorch"}
    result = converter.batch(zoo, tmp_path / "out", executor=Between(lambda: save("float32")), **options)
    assert statuses(result) == ["converted", "failed"]
    assert "since the batch began" in result.jobs[1].error


def test_an_unreadable_folder_fails_alone(zoo, tmp_path, monkeypatch):
    save_model(zoo / "a/hidden.onnx")
    scandir = os.scandir

    def guarded(path):
        if path == str(zoo / "a"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    result = converter.batch(zoo, tmp_path / "out", jobs=1)
    assert statuses(result) == ["converted", "converted", "failed"]
    assert result.jobs[2].error == f"{zoo / 'a'}: the folder cannot be read: Permission denied"
    assert sorted(os.listdir(tmp_path / "out")) == [".weightport", "a.safetensors", "b.safetensors"]


def test_progress_moves_during_a_long_job(tmp_path, monkeypatch):
    install_gate(tmp_path / "gate", monkeypatch)
    save_model(tmp_path / "slow.onnx")
    calls = []
    converter.batch(
        tmp_path / "slow.onnx", tmp_path / "out", format="gated", progress=lambda *c: calls.append(c)
    )
    total = os.path.getsize(tmp_path / "slow.onnx")
    assert calls == sorted(calls) and calls[-1] == (total, total)
    assert any(0 < done < total for done, _ in calls)

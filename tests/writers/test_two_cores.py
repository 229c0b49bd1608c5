import errno
import os

import pytest

import converter
from tests.support.command import linux_only
from tests.support.models import save_model

pytestmark = linux_only


@pytest.fixture
def model(tmp_path, rng):
    from onnx import numpy_helper

    sizes = rng.integers(1, 300_000, 40)
    tensors = [
        numpy_helper.from_array(rng.random(size, "float32"), f"w{at}") for at, size in enumerate(sizes)
    ]
    save_model(tmp_path / "model.onnx", tensors)
    return tmp_path / "model.onnx"


def use_two_cores(monkeypatch, waiting):
    monkeypatch.setattr("converter.writers.files._TWO_CORE_BYTES", 0)
    monkeypatch.setattr("converter.writers.two_cores._MOST_WAITING", waiting)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


@pytest.mark.parametrize("can_map", [True, False])
def test_two_cores_write_the_same_bytes_as_one(model, tmp_path, suffix, monkeypatch, can_map):
    converter.convert(model, tmp_path / f"one{suffix}")
    use_two_cores(monkeypatch, waiting=1)
    if not can_map:
        monkeypatch.setattr("converter.writers.two_cores._populate", lambda _: False)
    converter.convert(model, tmp_path / f"two{suffix}")
    assert (tmp_path / f"two{suffix}").read_bytes() == (tmp_path / f"one{suffix}").read_bytes()


def test_an_error_on_the_other_core_fails_the_run(model, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "no room")

    use_two_cores(monkeypatch, waiting=100)
    monkeypatch.setattr(os, "pwrite", full_disk)
    with pytest.raises(converter.OutputError, match="No space left"):
        converter.convert(model, tmp_path / "out.safetensors")
    assert os.listdir(tmp_path) == ["model.onnx"]

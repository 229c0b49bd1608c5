"""An output that is a symbolic link is written through."""

import errno
import json
import os

import numpy as np
import pytest

import converter
from tests.support import command
from tests.support.models import assert_identical, model_bytes, save_model
from tests.support.outputs import read_arrays

pytestmark = command.posix_only

ARRAYS = {"a": np.ones(4, np.float32), "b": np.zeros(4, np.float32)}
OLD = model_bytes({name: array + 9 for name, array in ARRAYS.items()})


@pytest.fixture(params=["one file system", "two file systems"])
def store(request, tmp_path, monkeypatch):
    """The folder that the links lead to."""
    replace = os.replace

    def replace_within_one(source, target):
        if ("/store/" in str(source)) != ("/store/" in str(target)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    if request.param == "two file systems":
        monkeypatch.setattr(os, "replace", replace_within_one)
    (tmp_path / "links").mkdir()
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.mark.parametrize("shard_size", [None, 16], ids=["one file", "shards"])
def test_force_replaces_the_target_and_keeps_the_link(store, shard_size, tmp_path):
    links = tmp_path / "links"
    converter.convert(OLD, store / "w.npz", max_shard_size=shard_size, report=store / "r.json")
    names = sorted(os.listdir(store))
    for name in names:
        (links / name).symlink_to(f"../store/{name}")
    options = {"max_shard_size": shard_size, "report": links / "r.json"}
    with pytest.raises(converter.OutputError, match="--force"):
        converter.convert(model_bytes(ARRAYS), links / "w.npz", **options)
    converter.convert(model_bytes(ARRAYS), links / "w.npz", force=True, **options)
    assert_identical(read_arrays(store / "w.npz"), ARRAYS)
    assert "links" in json.loads((store / "r.json").read_text())["files"][0]
    assert sorted(os.listdir(links)) == sorted(os.listdir(store)) == names
    assert all((links / name).is_symlink() for name in names)


def test_a_batch_writes_through_a_link_and_then_skips_it(tmp_path):
    source, link = save_model(tmp_path / "m.onnx", ARRAYS), tmp_path / "out/m.safetensors"
    link.parent.mkdir()
    link.symlink_to(converter.convert(OLD, tmp_path / "kept.safetensors").files[0])
    for force, status in ((False, "failed"), (True, "converted"), (False, "skipped")):
        assert converter.batch(source, link.parent, force=force).jobs[0].status == status
    assert link.is_symlink()
    assert_identical(read_arrays(tmp_path / "kept.safetensors"), ARRAYS)


def test_a_link_to_itself_is_refused(tmp_path):
    (tmp_path / "w.npz").symlink_to("w.npz")
    with pytest.raises(converter.OutputError, match="circle"):
        converter.convert(OLD, tmp_path / "w.npz", force=True)


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_a_report_on_a_link_to_stdout(flags, tmp_path):
    (link := tmp_path / "stdout").symlink_to("/dev/stdout")
    words = ["convert", save_model(tmp_path / "m.onnx", ARRAYS), "--dry-run", "-q", "--report", link, *flags]
    piped = command.run(*words).stdout
    assert json.loads(piped)["dry_run"]
    (log := tmp_path / "log").write_text("earlier\n")
    with open(log, "a") as file:
        assert command.run(*words, stdout=file).returncode == 0
    assert log.read_text() == f"earlier\n{piped}"
    assert link.is_symlink()

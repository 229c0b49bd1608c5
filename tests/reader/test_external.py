import hashlib
import os

import numpy as np
import onnx
import pytest

import converter
from converter.tensor import MappedFile
from tests.support import command
from tests.support.models import (
    NUMERIC_TYPES,
    assert_identical,
    external_tensor,
    model_of,
    random_array,
    save_model,
)
from tests.support.outputs import read_arrays

ARRAY = np.arange(600, dtype=np.float32)
DATA = ARRAY.tobytes()


@pytest.fixture
def home(tmp_path):
    """A model's folder, with data in it, below it and outside it."""
    (tmp_path / "home" / "sub").mkdir(parents=True)
    (tmp_path / "home2").mkdir()
    for name in ("outside", "home2/w", "home/w", "home/a..b", "home/sub/w"):
        (tmp_path / name).write_bytes(DATA)
    return tmp_path / "home"


def model_in(folder, location="w", **entries):
    return save_model(folder / "m.onnx", [external_tensor(ARRAY, "w", location, **entries)])


def assert_loads(path, **options):
    assert_identical(converter.load(path, **options).weights, {"w": ARRAY})


def assert_refused(path, cause):
    output = path.parent / "out.safetensors"
    with pytest.raises(converter.ModelError, match=f"m.onnx: tensor 'w': .*{cause}"):
        converter.convert(path, output)
    assert not list(path.parent.glob("*out*"))


@pytest.mark.parametrize("one_file", [True, False])
def test_every_type_as_onnx_saves_it(one_file, tmp_path, rng):
    arrays = {name: random_array(rng, name, (3, 5)) for name in NUMERIC_TYPES}
    options = {"save_as_external_data": True, "size_threshold": 0, "all_tensors_to_one_file": one_file}
    onnx.save(model_of(arrays), tmp_path / "m.onnx", **options)
    model = converter.load(tmp_path / "m.onnx")
    assert len(model.external_locations) == (1 if one_file else len(arrays))
    assert_identical(model.weights, arrays)


@pytest.mark.parametrize("location", ["w", "./w", "sub/w", "sub/../w", "a..b"])
def test_paths_inside_the_folder(home, location):
    assert_loads(model_in(home, location))


@pytest.mark.parametrize("location", ["../outside", "sub/../../outside", "../home2/w", "{home}/w"])
def test_paths_that_leave_the_folder_or_are_absolute(home, location):
    assert_refused(model_in(home, location.format(home=home)), "outside the model's folder")


@command.posix_only
def test_links(home):
    for link, target in {"file": "w", "folder": "sub", "away": "../outside", "up": ".."}.items():
        (home / link).symlink_to(target)
    os.link(home / "w", home / "hard")
    for location in ("file", "folder/w", "hard"):
        assert_loads(model_in(home, location))
    (home.parent / "alias").symlink_to(home)
    assert_loads(home.parent / "alias" / "m.onnx")
    for location in ("away", "up/outside"):
        assert_refused(model_in(home, location), "outside the model's folder")


@command.posix_only
def test_hugging_face_cache(home):
    (snapshot := home.parent / "snapshots" / "0abc").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(model_in(home, "model.onnx_data"))
    (snapshot / "model.onnx_data").symlink_to("../../home/w")
    assert_loads(snapshot / "model.onnx")


@pytest.mark.parametrize("entries", [{}, {"length": 0}, {"length": len(DATA), "basepath": "x", "other": "y"}])
def test_a_longer_file(home, entries):
    (home / "w").write_bytes(b"abc" + DATA + b"more")
    assert_loads(model_in(home, offset=3, **entries))


def test_checksum(home):
    assert_loads(model_in(home, checksum=hashlib.sha1(DATA).hexdigest().upper()))
    assert_refused(model_in(home, checksum="0" * 40), "checksum")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent"}, "absent' is missing"),
        ({"location": ""}, "no usable location"),
        ({"location": "w\0"}, "no usable location"),
        ({"location": "a/" * 9999}, "no usable location"),
        ({"offset": 4}, "too short"),
        ({"offset": -4}, "not a byte count"),
        ({"offset": "1e3"}, "not a byte count"),
        ({"length": len(DATA) + 4}, "its shape needs"),
    ],
)
def test_bad_entries(home, entries, cause):
    assert_refused(model_in(home, **entries), cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (DATA[:-1], "too short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS"),
        (b"<!doctype html>".ljust(2 * len(DATA)), "an HTML"),
    ],
    ids=["empty", "short", "LFS", "long HTML"],
)
def test_bad_data_file(home, content, cause):
    (home / "w").write_bytes(content)
    assert_refused(model_in(home), f"w' is {cause}")


def test_bytes_need_a_folder(home):
    data = model_in(home).read_bytes()
    assert_loads(data, external_data=home)
    with pytest.raises(converter.ModelError, match="from bytes alone"):
        converter.load(data).weights["w"].numpy()


def test_a_file_is_mapped_once_and_only_when_read(home, monkeypatch):
    tensors = [external_tensor(ARRAY[:1], f"w{n}", "w", offset=4 * n) for n in range(9)]
    model = converter.load(save_model(home / "m.onnx", tensors))
    mapped, open_file = [], MappedFile.open
    monkeypatch.setattr(MappedFile, "open", lambda path: mapped.append(path) or open_file(path))
    assert not any("memory" in vars(tensor.file) for tensor in model.weights.values())
    assert [tensor.numpy()[0] for tensor in model.weights.values()] == list(range(9))
    assert len(mapped) == 1


@command.posix_only
def test_more_files_than_descriptors(tmp_path):
    arrays = {f"w{n}": ARRAY[n:] for n in range(400)}
    onnx.save(
        model_of(arrays),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=0,
    )
    output = tmp_path / "out.safetensors"
    result = command.run("convert", tmp_path / "m.onnx", "-o", output, before=command.limit("NOFILE", 128))
    assert result.returncode == 0, result.stderr
    assert_identical(read_arrays(output), arrays)


@command.posix_only
def test_offsets_and_tensors_past_4_gb(tmp_path):
    count = (1 << 30) + len(ARRAY)
    with open(tmp_path / "w", "wb") as file:
        file.seek(4 << 30)
        file.write(DATA)
    huge = external_tensor(ARRAY, "huge", "w")
    huge.dims[0] = count
    path = save_model(tmp_path / "m.onnx", [huge, external_tensor(ARRAY, "late", "w", offset=4 << 30)])
    config = {"rules": [{"from": "huge", "ops": [{"slice": {"start": 1 << 30}}]}]}
    converter.convert(path, tmp_path / "out.npz", config=config)
    assert_identical(read_arrays(tmp_path / "out.npz"), {"huge": ARRAY, "late": ARRAY})

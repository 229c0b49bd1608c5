"""What all three formats promise, checked with their own libraries."""

import json
import time

import numpy as np
import pytest
from onnx import helper

import converter
from tests.support.models import NUMERIC_TYPES, assert_identical, model_bytes, random_array, save_model
from tests.support.outputs import (
    as_written,
    read_arrays,
    read_metadata,
    read_record,
    read_under_original_names,
)

AWKWARD_NAMES = [
    *(
        "a",
        "a/b",
        "a/b/c",
        "/a",
        "a/",
        "a//b",
        "a%2Fb",
        "a%2Fb~2/x",
        "./a",
        ".",
        "..",
        "../up",
        "x/../../up",
        "/",
    ),
    *("d", "d.npy", "d.npy.npy", "d%2Enpy.npy", "file", "allow_pickle", "__metadata__", "%5F_metadata__"),
    *("nul\0a", "nul\0b", "nul", "\x1b[2J", "line\n", "C:\\up", "..\\up", "é 名 😀", '"', " ", "A"),
    *("long" * 20_000 + "1", "long" * 20_000 + "2", "deep/" * 500 + "w"),
]


def test_every_type_and_shape(suffix, tmp_path, rng, any_blocks):
    types = [name for name in NUMERIC_TYPES if (name, suffix) != ("complex128", ".safetensors")]
    shapes = [(), (0,), (2, 0), (1,), (9, 13)]
    arrays = {f"{name}{shape}": random_array(rng, name, shape) for name in types for shape in shapes}
    converter.convert(model_bytes(arrays), path := tmp_path / f"out{suffix}")
    expected = {name: as_written(array, suffix) for name, array in arrays.items()}
    assert_identical(read_arrays(path), expected)
    widened = {name: array.dtype.name for name, array in arrays.items() if expected[name] is not array}
    assert read_record(path, "original_dtypes") == widened


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_strings(suffix, tmp_path):
    strings = {"scalar": "é", "none": [], "blank": [""], "table": [["a", ""], ["名", "x y "]]}
    arrays = {name: np.array(value, object) for name, value in strings.items()} | {"w": np.ones(2)}
    converter.convert(model_bytes(arrays), path := tmp_path / f"out{suffix}")
    assert_identical(read_arrays(path), arrays)
    with pytest.raises(converter.ConversionError, match=r"'s'.*NUL"):
        converter.convert(model_bytes({"s": np.array(["a\0"], object)}), path, force=True)


def test_awkward_names(suffix, tmp_path):
    arrays = {name: np.array([number]) for number, name in enumerate(AWKWARD_NAMES)}
    converter.convert(model_bytes(arrays), path := tmp_path / f"out{suffix}")
    assert_identical(read_under_original_names(path), arrays)
    assert {"a", "d", "file", "allow_pickle", "é 名 😀"} <= read_arrays(path).keys()


def test_random_names(suffix, tmp_path, rng):
    parts = ["a", "/", ".", "..", ".npy", "%2F", "%2E", "~2", "\0", "%00", "%", "\\", ":"]
    for _ in range(12):
        names = {
            "".join(parts[at] for at in rng.integers(len(parts), size=rng.integers(1, 4))) for _ in range(150)
        }
        arrays = {name: np.array(number) for number, name in enumerate(sorted(names))}
        converter.convert(model_bytes(arrays), path := tmp_path / f"out{suffix}", force=True)
        assert_identical(read_under_original_names(path), arrays)


def test_metadata(suffix, tmp_path):
    conv = helper.make_node("Conv", ["x", "w"], ["y"], "conv", strides=[2])
    source = save_model(tmp_path / "m.onnx", {"w": np.ones((1, 1, 3), np.float32)}, [conv])
    converter.convert(source, path := tmp_path / f"out{suffix}")
    metadata = read_metadata(path)
    assert (metadata["format"], metadata["weightport.version"]) == ("pt", converter.__version__)
    assert read_record(path, "source")["file"] == "m.onnx"
    (record,) = read_record(path, "convs")
    assert (record["weight"], record["strides"], record["pads"]) == ("w", [2], [0, 0])
    assert tmp_path.name not in json.dumps(metadata)


def test_the_same_bytes_at_another_time(tmp_path):
    arrays = {
        "group/inner/w": np.ones((300, 300), np.float32),
        "/escaped": np.ones(2),
        "s": np.array(["a"], object),
    }

    def write_all(stem):
        for suffix in (".npz", ".h5", ".safetensors"):
            config = {"rules": [{"drop": "s"}]} if suffix == ".safetensors" else None
            converter.convert(
                model_bytes(arrays), tmp_path / f"{stem}{suffix}", dtype="float16", config=config
            )
            yield (tmp_path / f"{stem}{suffix}").read_bytes()

    first = list(write_all("first"))
    time.sleep(2)  # A zip's clock ticks every two seconds.
    assert list(write_all("second")) == first


def test_choosing_the_format(tmp_path):
    model = model_bytes({"w": np.ones(2)})
    converter.convert(model, tmp_path / "out.bin", format="NPZ")
    assert np.load(tmp_path / "out.bin").files == ["w"]
    with pytest.raises(converter.ConfigError, match="--format"):
        converter.convert(model, tmp_path / "other.bin")
    with pytest.raises(converter.ConfigError, match="safetensors, npz, hdf5"):
        converter.convert(model, tmp_path / "other.bin", format="pickle")

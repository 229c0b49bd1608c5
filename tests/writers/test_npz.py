import zipfile
from pathlib import PureWindowsPath

import numpy as np
import pytest
from onnx import helper

import converter
from tests.support.models import NUMERIC_TYPES, assert_identical, model_bytes
from tests.support.outputs import as_written, read_arrays, read_metadata, read_record


def test_mlx_loader(tmp_path):
    mx = pytest.importorskip("mlx.core")
    types = ["float32", "float16", "bfloat16", "float8_e5m2", "int4", "int64", "bool"]
    arrays = {f"layer/{name}": np.eye(3).astype(NUMERIC_TYPES[name]) for name in types}
    arrays |= {"scalar": np.array(2, np.float32), "large": np.arange(99_999, dtype=np.float32)}
    converter.convert(model_bytes(arrays), path := tmp_path / "out.npz")
    assert_identical(mx.load(str(path)), {name: as_written(array, ".npz") for name, array in arrays.items()})


def test_no_member_leads_out_of_the_folder(tmp_path):
    names = [
        "../a",
        "/a",
        "a/../../b",
        "..\\a",
        "C:/a",
        "c:a",
        "\\\\host\\a",
        "a/.. /b",
        "//a",
        "\x1b[0m",
        "\x9b",
    ]
    converter.convert(model_bytes(dict.fromkeys(names, 1.0)), path := tmp_path / "out.npz")
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    assert len(members) == len(names)
    for member in members:
        as_path = PureWindowsPath(member)
        assert member.isprintable() and not as_path.anchor
        assert ".." not in [part.rstrip() for part in as_path.parts]


def test_more_members_than_a_plain_zip_holds(tmp_path):
    count = 65_600
    config = {"rules": [{"from": "w", "split": 0, "to": [f"w{n}" for n in range(count)]}]}
    converter.convert(model_bytes({"w": np.arange(count)}), path := tmp_path / "out.npz", config=config)
    with np.load(path) as archive:
        assert len(archive.files) == count
        assert [archive[f"w{n}"][0] for n in (0, 65_535, count - 1)] == [0, 65_535, count - 1]


def test_long_metadata_spreads_over_the_comments_or_sheds_the_convs(tmp_path):
    convs = [helper.make_node("Conv", ["x", "w0"], [f"y{n}"]) for n in range(1000)]
    arrays = {f"w{n}": np.ones((1, 1, 3, 3), np.float32) for n in range(4)}
    converter.convert(model_bytes(arrays, convs), tmp_path / "roomy.npz")
    assert len(read_record(tmp_path / "roomy.npz", "convs")) == 1000
    converter.convert(model_bytes(arrays, convs), tmp_path / "tight.npz", max_shard_size=1)
    assert_identical(read_arrays(tmp_path / "tight.npz"), arrays)
    assert "weightport.source" in read_metadata(tmp_path / "tight-00001-of-00004.npz")


def test_a_shard_of_one_tensor_has_room_for_its_original_name(tmp_path):
    arrays = {"/big": np.ones(9000)} | {f"/{'layer' * 20}{n}": 1.0 for n in range(1000)}
    converter.convert(model_bytes(arrays), tmp_path / "out.npz", max_shard_size=9000)
    assert read_record(tmp_path / "out-00001-of-00002.npz", "original_names") == {"%2Fbig": "/big"}
    assert len(read_record(tmp_path / "out-00002-of-00002.npz", "original_names")) == 1000


def test_padding_of_strings_is_limited(tmp_path):
    model = model_bytes({"s": np.array(["x" * 100_000] + [""] * 20_000, object)})
    with pytest.raises(converter.ConversionError, match=r"'s'.*limit"):
        converter.convert(model, tmp_path / "out.npz")

"""Files written by each format's own library read back as what went in."""

import json
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from converter import ModelError
from converter.checkpoints import hdf5, is_checkpoint_path, open_checkpoint
from converter.tensor import Stored

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "block/kernel": RANDOM.normal(size=(3, 4, 5)).astype("float32"),
    "half": RANDOM.normal(size=7).astype("float16"),
    "scalar": np.array(2**62 + 1),
    "empty": np.zeros((0, 3), "uint8"),
    "mask": np.array([True, False]),
    "complex": np.array([1 + 2j], "complex64"),
}
BFLOAT16 = np.array([1.5, -2, 1e30], ml_dtypes.bfloat16)


def save_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options if array.ndim and array.size else {}))


SAVERS = {
    "a.safetensors": lambda path, arrays: save_file(arrays, path),
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "a.h5": save_hdf5,
    "deflated.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "gzip.hdf5": lambda path, arrays: save_hdf5(path, arrays, compression="gzip", shuffle=True),
}
PLAIN = list(SAVERS)[:3]


def assert_holds(checkpoint, arrays):
    assert checkpoint.tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        found = checkpoint.tensors[name].numpy()
        assert (found.dtype.name, found.shape) == (array.dtype.name, array.shape)
        assert found.tolist() == array.tolist()


@pytest.mark.parametrize("name", SAVERS)
def test_reads_what_the_library_wrote(tmp_path, name):
    SAVERS[name](tmp_path / name, ARRAYS)
    checkpoint = open_checkpoint(tmp_path / name)
    assert_holds(checkpoint, ARRAYS)
    assert checkpoint.files == [str(tmp_path / name)]
    assert isinstance(checkpoint.tensors["half"], Stored) == (name in PLAIN)


@pytest.mark.parametrize("name", list(SAVERS)[1:])
def test_byte_order_and_fortran_order(tmp_path, name):
    cube = ARRAYS["block/kernel"]
    arrays = {"big": cube.astype(">f8"), "fortran": cube.T, "both": cube.astype(">i2").T}
    SAVERS[name](tmp_path / name, arrays)
    assert_holds(open_checkpoint(tmp_path / name), arrays)


@pytest.mark.parametrize("name", ["deflated.npz", "gzip.hdf5"])
def test_compressed_data_comes_in_bounded_blocks(tmp_path, name, monkeypatch):
    monkeypatch.setattr(hdf5, "_LARGEST_SLAB_BYTES", 4 << 20)
    array = (np.arange(2 * 1300 * 1000, dtype="int32") % 251).reshape(2, 1300, 1000)
    SAVERS[name](tmp_path / name, {"w": array})
    blocks = list(open_checkpoint(tmp_path / name).tensors["w"].blocks())
    assert max(map(len, blocks)) <= 4 << 20
    assert b"".join(blocks) == array.tobytes()


@pytest.mark.parametrize("name", PLAIN)
def test_bfloat16(tmp_path, name):
    SAVERS[name](tmp_path / name, {"w": BFLOAT16})
    if name == "a.h5":
        with h5py.File(tmp_path / name, "r+") as file:
            file["w"].attrs["dtype"] = "bfloat16"
    assert_holds(open_checkpoint(tmp_path / name), {"w": BFLOAT16})


def test_strings(tmp_path):
    words = np.array([["é", ""], ["long word", "x"]])
    np.savez(tmp_path / "a.npz", w=words)
    save_hdf5(tmp_path / "a.h5", {"w": words.astype(h5py.string_dtype())})
    for name in "a.npz", "a.h5":
        assert_holds(open_checkpoint(tmp_path / name), {"w": words.astype(object)})


def test_npz_metadata_continues_in_the_member_comments(tmp_path):
    text = json.dumps({"key": "value"}).encode()
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        member = zipfile.ZipInfo("w.npy")
        archive.comment, member.comment = text[:5], text[5:]
        with archive.open(member, "w") as file:
            np.save(file, np.ones(2))
    assert open_checkpoint(tmp_path / "a.npz").metadata == {"key": "value"}


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.array([{}], object))
    with pytest.raises(ModelError, match="'w' holds pickled objects"):
        open_checkpoint(tmp_path / "a.npz")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_keras_archive(tmp_path, compression, options):
    save_hdf5(tmp_path / "w.h5", ARRAYS, **options)
    with h5py.File(tmp_path / "w.h5", "r+") as file:
        file["block"].attrs.update({"name": "dense_7", "count": 3})
    with zipfile.ZipFile(tmp_path / "a.keras", "w", compression) as archive:
        archive.writestr("config.json", "{}")
        archive.write(tmp_path / "w.h5", "model.weights.h5")
    checkpoint = open_checkpoint(tmp_path / "a.keras")
    assert_holds(checkpoint, ARRAYS)
    assert checkpoint.group_attributes == {"block": {"name": "dense_7"}}


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_hdf5_does_not_lead_to_other_files(tmp_path, kind):
    save_hdf5(tmp_path / "other.h5", {"w": np.ones(2)})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if kind == "link":
            file["w"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "w")
        else:
            file.create_dataset("w", (2,), "u1", external=[(str(tmp_path / "other.h5"), 0, 2)])
    with pytest.raises(ModelError, match="another file"):
        open_checkpoint(tmp_path / "a.h5")


def test_hdf5_with_a_user_block_and_a_group_inside_itself(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["g/w"] = np.arange(3.0)
        file["g/again"] = file["g"]
        file.create_dataset("unwritten", (2,), "f4")
    expected = {"g/w": np.arange(3.0), "unwritten": np.zeros(2, "f4")}
    assert_holds(open_checkpoint(tmp_path / "a.h5"), expected)


def write_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.mark.parametrize("name", PLAIN)
def test_shards_open_by_index_name_or_folder(tmp_path, name):
    homes = {tensor: f"{number}{name}" for number, tensor in enumerate(ARRAYS)}
    for tensor, shard in homes.items():
        SAVERS[name](tmp_path / shard, {tensor: ARRAYS[tensor]})
    write_index(tmp_path / f"{name}.index.json", homes)
    for path in tmp_path / f"{name}.index.json", tmp_path / name, tmp_path:
        assert is_checkpoint_path(path)
        assert_holds(open_checkpoint(path), ARRAYS)
        assert len(open_checkpoint(path).files) == len(ARRAYS) + 1


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"w": "../a.npz"}, "own folder"),
        ({"w": "gone.npz"}, "gone.npz"),
        ({"w": "a.npz", "v": "a.npz", "u": "a.npz"}, "'u' is not in"),
        ({"w": "a.npz"}, "does not list"),
        ([1], "weight_map"),
    ],
)
def test_bad_index(tmp_path, weight_map, cause):
    np.savez(tmp_path / "a.npz", w=np.ones(1), v=np.ones(1))
    write_index(tmp_path / "m.npz.index.json", weight_map)
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(tmp_path / "m.npz.index.json")


@pytest.mark.parametrize("name", [*PLAIN, "a.keras", "a.npz.index.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1", "LFS"), (b"<html>", "HTML")],
)
def test_failed_downloads_are_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name}: .*{cause}"):
        open_checkpoint(tmp_path / name)


def test_another_format_is_named(tmp_path):
    save_hdf5(tmp_path / "a.npz", ARRAYS)
    with pytest.raises(ModelError, match="this is an HDF5 file"):
        open_checkpoint(tmp_path / "a.npz")


@pytest.mark.parametrize("name", SAVERS)
def test_truncation_is_refused(tmp_path, name):
    SAVERS[name](tmp_path / name, ARRAYS)
    data = (tmp_path / name).read_bytes()
    for length in [*range(9, len(data), len(data) // 20), len(data) - 1]:
        (cut := tmp_path / f"{length}{name}").write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            open_checkpoint(cut)

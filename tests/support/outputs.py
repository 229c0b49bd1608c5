"""Reads written files with each format's own library."""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import safetensors

from tests.support.models import NUMERIC_TYPES

SAFETENSORS_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_arrays(path):
    """The arrays of an output, by way of its index if it has one."""
    path = Path(path)
    if (index := Path(f"{path}.index.json")).exists():
        places = json.loads(index.read_text())["weight_map"]
        shards = {file: read_file(path.parent / file) for file in set(places.values())}
        return {name: shards[file][name] for name, file in places.items()}
    return read_file(path)


def read_file(path):
    if path.suffix == ".safetensors":
        # The library's numpy loader cannot read 8-bit floats.
        return {
            name: np.frombuffer(item["data"], NUMERIC_TYPES[SAFETENSORS_TYPES[item["dtype"]]]).reshape(
                item["shape"]
            )
            for name, item in safetensors.deserialize(path.read_bytes())
        }
    if path.suffix == ".npz":
        with np.load(path) as archive:
            assert archive.zip.testzip() is None
            arrays = {name: archive[name] for name in archive.files}
        return {
            name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays.items()
        }
    arrays = {}

    def visit(name, item):
        if isinstance(item, h5py.Dataset):
            is_text = item.dtype == object
            arrays[name] = np.asarray((item.asstr() if is_text else item)[()], item.dtype)

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return arrays


def read_metadata(path):
    if Path(path).suffix == ".safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata()
    if Path(path).suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.comment + b"".join(member.comment for member in archive.infolist()))
    with h5py.File(path, "r") as file:
        return dict(file.attrs)


def read_record(path, key):
    return json.loads(read_metadata(path).get(f"weightport.{key}", "{}"))


def read_under_original_names(path):
    originals, arrays = read_record(path, "original_names"), read_arrays(path)
    restored = {originals.get(name, name): array for name, array in arrays.items()}
    assert len(restored) == len(arrays)
    return restored


def as_written(array, suffix):
    """The array in the type that the format should hold it in."""
    name = array.dtype.name
    if array.dtype.type.__module__ == "numpy" or (
        suffix == ".safetensors" and name in SAFETENSORS_TYPES.values()
    ):
        return array
    with np.errstate(invalid="ignore"):
        return array.astype(np.float32 if "float" in name else np.uint8 if name[0] == "u" else np.int8)


def snapshot(folder):
    """Everything in a folder, hidden or not."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}

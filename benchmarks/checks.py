"""Compares outputs, as the formats' own libraries read them."""

import re
import zlib

import h5py
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from safetensors import safe_open


class Failure(Exception):
    """A command failed, or its output is wrong."""


def snapshot(folder, keep_values=False):
    """Each tensor's type, shape and checksum, by file and name. Shards count as one file."""
    found = {}
    for path in folder.iterdir():
        file = re.sub(r"-\d+-of-\d+", "-shard", path.name)
        for name, array in _tensors(path):
            if (file, name) in found:
                raise Failure(f"{file}: {name} is in two shards")
            content = array if keep_values else zlib.crc32(array.ravel().view(np.uint8))
            found[file, name] = array.dtype.name, array.shape, content
    return found


def compare(expected, actual, tolerance=0, allow_extra=False):
    if not expected:
        raise Failure("the peer wrote no tensor")
    if missing := expected.keys() - actual.keys():
        raise Failure(f"{len(missing)} tensors are missing, such as {min(missing)}")
    if not allow_extra and (extra := actual.keys() - expected.keys()):
        raise Failure(f"{len(extra)} tensors are extra, such as {min(extra)}")
    for key, (*form, content) in expected.items():
        *our_form, ours = actual[key]
        if our_form != form:
            raise Failure(f"{key} is {our_form}, not {form}")
        if not (np.allclose(ours, content, tolerance, tolerance) if tolerance else ours == content):
            raise Failure(f"{key} has other values")


def compare_text(expected, actual):
    """For commands that write no file: they must print the peer's answer."""
    if not expected.split() or not set(expected.split()) <= set(actual.split()):
        raise Failure(f"the peer's answer {expected!r} is not in:\n{actual}")


def _tensors(path):
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
    elif path.suffix == ".npz":
        with np.load(path) as file:
            yield from file.items()
    elif path.suffix == ".h5":
        with h5py.File(path) as file:
            yield from _datasets(file)
    elif path.suffix == ".onnx":
        yield "the whole file", np.fromfile(path, np.uint8)


def _datasets(group):
    for item in group.values():
        yield from _datasets(item) if isinstance(item, h5py.Group) else [(item.name, item[...])]

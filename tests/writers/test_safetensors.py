import json

import numpy as np
import pytest
import safetensors.numpy

import converter
from tests.support.models import NUMERIC_TYPES, assert_identical, model_bytes, random_array
from tests.support.outputs import SAFETENSORS_TYPES


@pytest.fixture
def arrays(rng):
    return {name: random_array(rng, name, (3, 1)) for name in SAFETENSORS_TYPES.values()}


def test_numpy_loader(arrays, tmp_path):
    arrays = {name: array for name, array in arrays.items() if not name.startswith("float8")}
    converter.convert(model_bytes(arrays), path := tmp_path / "out.safetensors")
    assert_identical(safetensors.numpy.load_file(path), arrays)


def test_torch_loader(arrays, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    converter.convert(model_bytes(arrays), path := tmp_path / "out.safetensors")
    loaded = load_file(path)
    for name, array in arrays.items():
        assert (loaded[name].dtype, loaded[name].shape) == (getattr(torch, name), array.shape)
        assert loaded[name].view(torch.uint8).numpy().tobytes() == array.tobytes()


def test_every_tensor_is_aligned(arrays, tmp_path):
    converter.convert(model_bytes(dict(sorted(arrays.items()))), path := tmp_path / "out.safetensors")
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name in arrays:
        assert (start + header[name]["data_offsets"][0]) % NUMERIC_TYPES[name].itemsize == 0


def test_types_that_cannot_be_widened_are_refused_together(tmp_path):
    model = model_bytes({"c": np.ones(1, np.complex128), "s": np.array(["a"], object)})
    with pytest.raises(converter.ConversionError, match=r"(?s)'c'.*complex128.*'s'.*string.*npz"):
        converter.convert(model, tmp_path / "out.safetensors")


def test_header_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("converter.writers.safetensors.MAX_HEADER_BYTES", 1000)
    with pytest.raises(converter.OutputError, match="use shards"):
        converter.convert(model_bytes({"w" * 1000: 1.0}), tmp_path / "out.safetensors")

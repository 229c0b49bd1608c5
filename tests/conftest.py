import os

import numpy as np
import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")
pytest.register_assert_rewrite("tests.support")

SUFFIXES = [".safetensors", ".npz", ".h5"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=SUFFIXES)
def suffix(request):
    """Each built-in output format."""
    return request.param


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrinks every block, band and tile, so that small tensors take the paths of huge ones."""
    sizes = {
        "tensor.stored.BLOCK_BYTES": 64,
        "tensor.kernels.gather.BLOCK_BYTES": 64,
        "tensor.kernels.gather.RESIDENT_BYTES": 256,
        "tensor.kernels.gather._KEPT_RESIDENT_BYTES": 384,
        "tensor.kernels.gather._LARGEST_BAND_BYTES": 512,
        "tensor.kernels.gather._TILE": 5,
        "tensor.kernels.gather._TILE_ROWS": 3,
        "tensor.kernels.gather._UNTILED_SIZE": 4,
        "tensor.kernels.gather._NEAR_STRIDE_BYTES": 8,
        "tensor.kernels.casts._CHUNK": 7,
        "tensor.cursor.RUN_ELEMENTS": 11,
        "tensor.stored._READ_WHOLE_BYTES": 0,
        "reader.sparse.BLOCK_BYTES": 64,
        "reader.typed_fields._SMALL_BYTES": 0,
        "reader.typed_fields._VARINT_STEP_BYTES": 50,
        "pipeline.stream._SMALL_BYTES": 32,
        "writers.zip_stream._SMALL_BYTES": 32,
        "writers.zip_stream._STEP_BYTES": 24,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(f"converter.{name}", size)


@pytest.fixture(params=["usual blocks", "small blocks"])
def any_blocks(request):
    if request.param == "small blocks":
        request.getfixturevalue("small_blocks")

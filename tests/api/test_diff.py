import json
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from converter import ConfigError, convert
from converter.api.diff import diff

SHARED_MODELS = sorted((Path(__file__).parents[3] / "shared/models").rglob("*.onnx"))
SUFFIXES = [".safetensors", ".npz", ".h5"]


def model_of(**arrays):
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    return helper.make_model(helper.make_graph([], "g", [], [], tensors)).SerializeToString()


def compare(a, b, **options):
    return diff(model_of(w=a), model_of(w=b), **options).tensors["w"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shard_size", [None, 8])
def test_a_conversion_with_escapes_and_widening_equals_its_model(tmp_path, suffix, shard_size):
    arrays = {
        name: np.float32([index, np.nan]) for index, name in enumerate(["/a", "b", "b/c", "__metadata__"])
    }
    arrays["../small"] = np.array([1.5, np.nan, -np.inf], ml_dtypes.bfloat16)
    arrays["int4"] = np.array([-8, 7, 1], ml_dtypes.int4)
    arrays["fp8"] = np.array([0.5, -2], ml_dtypes.float8_e5m2)
    if suffix != ".safetensors":
        arrays["words"] = np.array(["é", ""], object)
    output = tmp_path / f"out{suffix}"
    convert(model_of(**arrays), output, max_shard_size=shard_size)
    for result in diff(model_of(**arrays), output), diff(output, model_of(**arrays)):
        assert result.equal, result.to_dict()
        assert result.tensors.keys() == arrays.keys()
    arrays["int4"][0] = 0
    assert [(t.name, t.max_absolute_error) for t in diff(model_of(**arrays), output).different] == [
        ("int4", 8)
    ]


@pytest.mark.parametrize("path", SHARED_MODELS, ids=lambda path: path.name)
def test_real_models_equal_their_conversions(tmp_path, path):
    for suffix in SUFFIXES:
        convert(path, tmp_path / f"out{suffix}")
        assert diff(path, tmp_path / f"out{suffix}").equal


def test_names_shapes_and_types():
    one = np.ones(2, "float32")
    a, b = model_of(gone=one, s=one, t=one, same=one), model_of(new=one, s=one[None], t=np.ones(2), same=one)
    result = diff(a, b)
    assert (result.equal, result.missing, result.extra) == (False, ["gone"], ["new"])
    assert [tensor.name for tensor in result.different] == ["s", "t"]
    assert result.tensors["s"].shapes == ((2,), (1, 2))
    assert result.tensors["t"].dtypes == ("float32", "float64")
    assert [tensor.name for tensor in diff(a, b, ignore_dtype=True).different] == ["s"]


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
def test_errors_agree_with_numpy_across_blocks(dtype):
    random = np.random.default_rng(0)
    a = random.normal(size=1_200_000).astype("float32")
    b = (a + random.normal(size=a.size) * 1e-3).astype(dtype)
    found = compare(a, b, atol=1e-3, rtol=1e-3)
    a, b = a.astype(float), b.astype(float)
    assert found.mismatches == (~np.isclose(b, a, atol=1e-3, rtol=1e-3)).sum() > 0
    assert found.max_absolute_error == np.abs(a - b).max()
    assert found.max_relative_error == (np.abs(a - b) / np.abs(a)).max()


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.int64(2**62), np.int64(2**62 + 1), 1),
        (np.int64(-(2**63)), np.int64(2**63 - 1), 2.0**64),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 2), 1),
        (np.uint64(2**63 - 1), np.int64(2**63 - 1), 0),
        (np.int64(2**53 + 1), np.float64(2**53), 1),
        (np.int8(-128), np.int8(127), 255),
        (True, False, 1),
        (np.nan, -np.nan, 0),
        (0.0, -0.0, 0),
        ([np.inf, 1], [np.inf, 3], 2),
        (np.inf, -np.inf, np.inf),
        (np.nan, 1.0, np.inf),
        (3 + 4j, 0j, 5),
        (complex(np.nan, 1), complex(np.nan, 2), np.inf),
    ],
)
def test_hard_values(a, b, error):
    found = compare(a, b, ignore_dtype=True)
    assert (found.max_absolute_error, found.equal) == (error, error == 0)


def test_no_tolerance_excuses_nan_or_infinity():
    result = diff(model_of(w=[np.inf, np.nan, 1.0]), model_of(w=[1.0, 1.0, np.nan]), atol=1e300, rtol=1e300)
    assert result.tensors["w"].mismatches == 3
    assert '"Infinity"' in json.dumps(result.to_dict(), allow_nan=False)


def test_strings():
    assert compare(np.array(["a", "b"], object), np.array(["a", "c"], object)).mismatches == 1
    assert not compare(np.array(["1"], object), [1], ignore_dtype=True).equal


@pytest.mark.parametrize("tolerance", [-1, np.nan, np.inf])
def test_bad_tolerance(tolerance):
    with pytest.raises(ConfigError, match="rtol"):
        compare(1, 1, rtol=tolerance)


def test_it_streams(tmp_path):
    onnx.save(onnx.load_from_string(model_of(w=np.zeros(12 << 20, "float32"))), tmp_path / "a.onnx")
    np.savez(tmp_path / "b.npz", w=np.ones(12 << 20, "float32"))
    tracemalloc.start()
    try:
        assert diff(tmp_path / "a.onnx", tmp_path / "b.npz").tensors["w"].mismatches == 12 << 20
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()

import gzip
import io
import pickle

import h5py
import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper

import converter
from tests.support.models import assert_identical, constant, function_of, model_bytes, model_of
from tests.support.seeds import model_of_many_parts

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 174383860\n"
ARRAYS = {"w": np.arange(6, dtype=np.float32)}


def saved_by(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


BAD_FILES = {
    "empty": b"",
    "LFS": LFS,
    "HTML": b"\n<!DOCTYPE html>\n<html><body>Not found</body></html>",
    "truncated": model_bytes({"w": np.ones(99)})[:400],
    "corrupt": model_bytes({"w": np.ones(99)})[:400].ljust(2000, b"\0"),
    "zip": saved_by(lambda file: np.savez(file, **ARRAYS)),
    "npy": saved_by(lambda file: np.save(file, ARRAYS["w"])),
    "HDF5": saved_by(lambda file: h5py.File(file, "w").close()),
    "safetensors": safetensors.numpy.save(ARRAYS),
    "pickle": pickle.dumps(ARRAYS),
    "gzip": gzip.compress(model_bytes(ARRAYS)),
    "JSON": b'{"error": "Entry not found"}',
    "not an ONNX model": b"Entry not found",
    "no weights": model_bytes(nodes=[constant("shape", [1, 2])]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file_is_named_with_its_cause(cause, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(BAD_FILES[cause])
    with pytest.raises(converter.ModelError, match=f"model.onnx: .*{cause}"):
        converter.convert(path, tmp_path / "new" / "out.npz")
    assert list(tmp_path.iterdir()) == [path]


def test_folder_and_missing_file(tmp_path):
    with pytest.raises(converter.ModelError, match="a folder"):
        converter.load(tmp_path)
    with pytest.raises(converter.ModelError, match=r"absent\.onnx"):
        converter.load(tmp_path / "absent.onnx")


def cuts_that_lose_weights(model):
    data = model.SerializeToString()
    whole, lossy = converter.load(data).weights, []
    for length in range(len(data)):
        try:
            cut = converter.load(data[:length])
        except converter.ModelError as error:
            assert "truncated" in str(error) or length == 0
            continue
        if cut.weights.keys() == whole.keys():
            assert_identical(cut.weights, whole)
        else:
            lossy.append(cut)
    return lossy


@pytest.mark.parametrize("domain", ["local", "pkg.onnxscript.torch_lib", "torch.nn.modules.linear"])
def test_every_truncation_is_refused_or_loses_no_weight(domain):
    assert not cuts_that_lose_weights(model_of_many_parts(domain))


def test_a_cut_that_leaves_a_valid_custom_op_model_shows_in_undefined_calls():
    model = model_of_many_parts("com.example")
    assert not converter.load(model.SerializeToString()).undefined_calls()
    lossy = cuts_that_lose_weights(model)
    assert lossy
    for cut in lossy:
        assert not cut.functions
        assert [node.op_type for node in cut.undefined_calls()] == ["First"]


def test_a_lost_overload_is_noticed():
    nodes = [helper.make_node("F", [], [name], domain="com.example", overload=name) for name in "ab"]
    functions = [function_of("F", [constant(name, 1.0)], "com.example", overload=name) for name in "ab"]
    assert not cuts_that_lose_weights(model_of(ARRAYS, nodes, functions))


@pytest.mark.parametrize("domain", ["com.microsoft", "ai.onnx.contrib", "mmdeploy", "local_response.ops"])
def test_custom_operators_are_no_sign_of_a_cut(domain):
    nodes = [
        helper.make_node("Op", ["w"], ["y"], domain=domain),
        helper.make_node("F", [], ["z"], domain="local"),
    ]
    model = converter.load(model_bytes(ARRAYS, nodes, [function_of("F", [constant("k", 1.0)])]))
    assert set(model.weights) == {"w", "k"}


def test_a_model_that_runs_but_fails_the_checker():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = model_of(ARRAYS, [helper.make_node("Relu", ["a"], ["y"]), helper.make_node("Neg", ["w"], ["a"])])
    model.graph.output.append(helper.make_tensor_value_info("y", 1, None))
    model.graph.name = ""
    onnxruntime.InferenceSession(model.SerializeToString())
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(model)
    assert_identical(converter.load(model.SerializeToString()).weights, ARRAYS)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("name", ["m.txtpb", "m.json", "m.onnxtxt"])
def test_text_forms(name, tmp_path):
    onnx.save(model_of(ARRAYS), tmp_path / name)
    assert_identical(converter.load(tmp_path / name).weights, ARRAYS)
    (tmp_path / name).write_text("{ not a model")
    with pytest.raises(converter.ModelError, match="not an ONNX model"):
        converter.load(tmp_path / name)


def test_tensors_outlive_a_closed_model(tmp_path):
    onnx.save(model_of(ARRAYS), tmp_path / "m.onnx")
    with converter.load(tmp_path / "m.onnx") as model:
        weights = model.weights
    assert_identical(weights, ARRAYS)
    with pytest.raises(converter.ModelError, match="closed"):
        len(model.weights)

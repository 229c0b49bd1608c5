"""Keras's loader by name skips what it does not find. No file of ours should let that pass unnoticed."""

import keras
import numpy as np
import pytest
from onnx import helper

import converter
from tests.layers.graphs import assert_close
from tests.support.models import model_of

X = np.random.default_rng(0).random((2, 4), "float32")
_SHAPES = {"block.fc.weight": (5, 4), "block.fc.bias": 5, "head.weight": (3, 5), "head.bias": 3}
_NORM = [f"block.bn.{role}" for role in ("weight", "bias", "running_mean", "running_var")]


@pytest.fixture
def source(rng):
    shapes = _SHAPES | dict.fromkeys(_NORM, 5)
    nodes = [
        helper.make_node("Gemm", ["x", "block.fc.weight", "block.fc.bias"], ["a"], transB=1),
        helper.make_node("Tanh", ["a"], ["b"]),
        helper.make_node("BatchNormalization", ["b", *_NORM], ["c"], epsilon=1e-3),
        helper.make_node("Gemm", ["c", "head.weight", "head.bias"], ["y"], transB=1),
    ]
    model = model_of({name: rng.random(shape, "float32") + 0.1 for name, shape in shapes.items()}, nodes)
    model.graph.input.append(helper.make_tensor_value_info("x", 1, ["n", 4]))
    model.graph.output.append(helper.make_tensor_value_info("y", 1, ["n", 3]))
    return model.SerializeToString()


def build(nested_as=None):
    block = [keras.layers.Dense(5, "tanh", name="block_fc"), keras.layers.BatchNormalization(name="block_bn")]
    inner = [keras.Sequential(block, name=nested_as)] if nested_as else block
    return keras.Sequential([keras.Input([4]), *inner, keras.layers.Dense(3, name="head")])


def assert_loads(model, path, source):
    import onnxruntime

    model.load_weights(path, by_name=True)
    assert_close(model(X), onnxruntime.InferenceSession(source).run(None, {"x": X})[0])


def test_a_layout_alone_warns_and_a_nested_model_is_refused(source, tmp_path):
    done = converter.convert(source, path := tmp_path / "w.h5", layout="keras")
    assert "nested model" in " ".join(done.summary())
    assert_loads(build(), path, source)
    build().load_weights(path)
    with pytest.raises(ValueError, match="named block"):
        build("block").load_weights(path, by_name=True)
    with pytest.raises(converter.MatchError, match="lie inside 'backbone'"):
        converter.verify(source, build("backbone"), path)


@pytest.mark.parametrize("nested_as", [None, "backbone"])
@pytest.mark.parametrize("target", ["live", "saved whole", "converted", "through a config"])
def test_a_target_gives_a_file_that_loads_by_name(source, nested_as, target, tmp_path):
    like, path = tmp_path / "template.h5", tmp_path / "w.h5"
    if target == "converted" and not nested_as:
        converter.convert(source, like, layout="keras")
    else:
        build(nested_as).save(like)
    if target == "through a config":
        converter.match(source, like, tmp_path / "port.yaml", layout="keras")
        converter.convert(source, path, config=tmp_path / "port.yaml")
    else:
        converter.convert(source, path, like=build(nested_as) if target == "live" else like, layout="keras")
    assert_loads(build(nested_as), path, source)


def test_a_native_file_under_the_wrong_name_does_not_load(source, tmp_path):
    build("backbone").save_weights(template := tmp_path / "t.weights.h5")
    converter.convert(source, path := tmp_path / "w.h5", like=template)
    with pytest.raises(Exception, match=r"ends in \.weights\.h5"):
        build("backbone").load_weights(path, by_name=True)
    model = build("backbone")
    model.load_weights(path.rename(tmp_path / "w.weights.h5"))
    assert converter.verify(source, model)

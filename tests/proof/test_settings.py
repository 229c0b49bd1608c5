"""A conv must be reported as different exactly when it computes something else than onnxruntime does."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import converter
from converter.api.verify import verify
from converter.frameworks import adapt
from converter.layers import Layer, find_layers
from converter.mapping.target import Module
from converter.proof.inputs import Feed
from converter.proof.settings import differences

os.environ.setdefault("KERAS_BACKEND", "jax")
# Symmetric, so that it is the same in every layout, flipped or not.
KERNEL = np.array([1, 3, 1], "f4")
ONNX_SETTINGS = [
    {"pads": [0, 0]},
    {"pads": [1, 1]},
    {"pads": [0, 1]},
    {"auto_pad": "SAME_UPPER"},
    {"auto_pad": "SAME_LOWER"},
    {"pads": [1, 1], "dilations": [2]},
]


def onnx_conv(op, size, **attributes):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 1, size])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    node = helper.make_node(op, ["x", "w"], ["y"], strides=[2], **attributes)
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(KERNEL[None, None], "w")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return converter.load(model.SerializeToString())


def targets(layout, transposed):
    name = "ConvTranspose1d" if transposed else "Conv1d"
    extras = [{}, {"output_padding": 1}] if transposed else [{}]
    if layout in ("pytorch", "mlx"):
        conv = getattr(nn if layout == "pytorch" else pytest.importorskip("mlx.nn"), name)
        return [conv(1, 1, 3, 2, padding, bias=False, **extra) for padding in (0, 1) for extra in extras]
    if layout == "keras":
        layers = pytest.importorskip("keras").layers
        conv = layers.Conv1DTranspose if transposed else layers.Conv1D
        return [conv(1, 3, 2, padding, use_bias=False, **e) for padding in ("valid", "same") for e in extras]
    nnx = pytest.importorskip("flax.nnx")
    conv = nnx.ConvTranspose if transposed else nnx.Conv
    paddings = ("VALID", "SAME", 1, [(1, 2)])
    return [conv(1, 1, (3,), (2,), padding=padding, use_bias=False, rngs=nnx.Rngs(0)) for padding in paddings]


@pytest.mark.parametrize("layout", ["pytorch", "keras", "flax", "mlx"])
@pytest.mark.parametrize(("op", "size"), [("Conv", 8), ("Conv", 9), ("ConvTranspose", 8)])
def test_conv_differences_agree_with_the_outputs(layout, op, size):
    transposed, verdicts = op == "ConvTranspose", set()
    for model in targets(layout, transposed):
        for settings in ONNX_SETTINGS + [{"pads": [1, 1], "output_padding": [1]}] * transposed:
            source, live = onnx_conv(op, size, **settings), adapt(model)
            arrays = {"x": np.ones((1, size, 1), "f4")}
            live.build(Feed(arrays, arrays))
            target = live.describe()
            live.assign({slot.key: KERNEL.reshape(slot.shape) for slot in target.slots})
            found = differences(find_layers(source).layers[0], target.modules[""])
            assert bool(verify(source, model)) == (not found), (settings, target.modules, found)
            verdicts.add(not found)
    assert verdicts == {True, False}


def test_an_open_size_is_compared_for_every_size():
    (layer,) = find_layers(onnx_conv("Conv", "length", pads=[1, 1])).layers
    (found,) = differences(layer, Module("conv", {"auto_pad": "SAME_UPPER"}))
    assert str(found) == 'padding is [1, 1] in the ONNX model but "same" (here [0, 1]) in yours'


def test_an_explicit_pad_before_the_conv_is_accepted():
    (layer,) = find_layers(onnx_conv("Conv", 8, pads=[1, 1])).layers
    module = Module("conv", {"pads": (0, 0)})
    assert [not differences(layer, module, (1, 1, size)) for size in (8, 9, 10)] == [False, False, True]


@pytest.mark.parametrize("kind", ["batch_norm", "layer_norm"])
def test_only_a_batch_norms_epsilon_is_fixable(kind):
    layer = Layer(kind, "", {}, {"epsilon": float(np.float32(1e-5))})
    assert not differences(layer, Module(kind, {"epsilon": 1e-5}))
    assert [d.fixable for d in differences(layer, Module(kind, {"epsilon": 1e-3}))] == [kind == "batch_norm"]


@pytest.mark.parametrize(
    ("kind", "ours", "theirs", "setting"),
    [
        ("group_norm", {"groups": 2}, {"groups": 4}, "the group count"),
        ("group_norm", {"groups": 2}, {"groups": 2, "interleaved": True}, "grouping"),
        ("gru", {"linear_before_reset": 0}, {"linear_before_reset": 1}, "the reset gate"),
    ],
)
def test_other_settings(kind, ours, theirs, setting):
    assert [d.setting for d in differences(Layer(kind, "", {}, ours), Module(kind, theirs))] == [setting]

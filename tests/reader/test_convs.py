import numpy as np
from onnx import helper

import converter
from tests.support.models import branch, graph_of, model_bytes


def conv_of(op_type, kernel, **stated):
    node = helper.make_node(op_type, ["x", "w"], ["y"], **stated)
    (conv,) = converter.load(model_bytes({"w": np.ones((4, 2, *kernel), np.float32)}, [node])).convs
    return conv.attributes._asdict()


def test_defaults():
    assert conv_of("Conv", (3, 5)) == {
        "kernel_shape": (3, 5),
        "strides": (1, 1),
        "pads": (0, 0, 0, 0),
        "dilations": (1, 1),
        "group": 1,
        "auto_pad": "NOTSET",
        "output_padding": None,
        "output_shape": None,
    }
    assert conv_of("ConvTranspose", (3, 3, 3))["output_padding"] == (0, 0, 0)


def test_stated_values():
    stated = {
        "kernel_shape": (3,),
        "strides": (2,),
        "pads": (1, 2),
        "dilations": (4,),
        "group": 2,
        "auto_pad": "SAME_LOWER",
        "output_padding": (1,),
        "output_shape": (9,),
    }
    assert conv_of("ConvTranspose", (3,), **stated) == stated


def test_weight_from_an_outer_graph_through_a_cast():
    inner = graph_of(nodes=[helper.make_node("Conv", ["x", "cast"], ["y"])])
    nodes = [helper.make_node("Cast", ["w"], ["cast"], to=1), branch("if", inner, graph_of())]
    (conv,) = converter.load(model_bytes({"w": np.ones((1, 1, 7), np.float16)}, nodes)).convs
    assert (conv.weight.name, conv.attributes.kernel_shape) == ("w", (7,))


def test_computed_weight():
    (conv,) = converter.load(
        model_bytes(nodes=[helper.make_node("Conv", ["x", "w"], ["y"], strides=[2])])
    ).convs
    assert (conv.weight, conv.attributes.kernel_shape, conv.attributes.pads) == (None, None, (0, 0))

"""Small models in every framework, and the ONNX files that they are ports of."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import converter
from converter.frameworks import adapt
from converter.graph import build_graph
from converter.proof.inputs import Trial, candidate_feeds
from converter.proof.reference import Reference

FRAMEWORKS = ["pytorch", "keras", "flax", "linen", "mlx"]


def exported(path, model, *inputs, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), inputs, path, dynamo=False, **options)
    return path


def from_text(text, opset=17, **weights):
    """A graph in ONNX's own syntax, with these initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items()
    )
    return converter.load(model.SerializeToString())


def taking(**inputs):
    """A model that only hands on its inputs. Each is (ONNX's name for its type, shape)."""
    infos = [helper.make_tensor_value_info(n, getattr(TensorProto, t), s) for n, (t, s) in inputs.items()]
    return converter.load(helper.make_model(helper.make_graph([], "g", infos, infos)).SerializeToString())


def reference_of(source):
    model = converter.load(source)
    return Reference(model, build_graph(model))


def feeds(source, model=None, **options):
    live = adapt(Function(lambda *inputs: None) if model is None else model)
    return list(candidate_feeds(reference_of(source), live, Trial(**options)))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def stateless(framework, function):
    """A model without weights. `function` gets the framework's array module, and the input."""
    if framework == "pytorch":
        return Function(lambda x: function(torch, x))
    if framework == "keras":
        keras = pytest.importorskip("keras")
        return type("Net", (keras.Model,), {"call": lambda self, x: function(keras, x)})()
    if framework == "mlx":
        base, library = pytest.importorskip("mlx.nn").Module, pytest.importorskip("mlx.core")
    else:
        base = pytest.importorskip("flax.nnx" if framework == "flax" else "flax.linen").Module
        library = pytest.importorskip("jax")
    return type("Net", (base,), {"__call__": lambda self, x: function(library, x)})()

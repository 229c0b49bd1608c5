"""Loads a converted model's one layer, `m`, into each framework with that framework's usual call."""

import importlib
import os

import numpy as np
import pytest

import converter

os.environ.setdefault("KERAS_BACKEND", "jax")

LAYOUTS = ["pytorch", "keras", "flax", "flax-linen", "mlx"]
_MODULES = {"pytorch": "torch.nn", "keras": "keras", "flax": "flax.nnx", "flax-linen": "flax.linen"}


def layers_of(layout):
    """The module that holds the framework's layer classes."""
    module = pytest.importorskip(_MODULES.get(layout, "mlx.nn"))
    return module.layers if layout == "keras" else module


def rngs():
    return importlib.import_module("flax.nnx").Rngs(0)


def run_layer(layout, layer, graph, folder, x=None, call=lambda layer, x: layer(x), **settings):
    path = folder / ("m.h5" if layout == "keras" else "m.safetensors")
    converter.convert(
        graph.bytes(), path, layout=layout, config={"layers": {"m": settings}} if settings else None
    )
    return np.asarray(_RUNNERS[layout](layer, str(path), graph.x if x is None else x, call))


def run_on_map(layout, layer, graph, folder, **settings):
    """For a layer on a feature map. The result has its channels first, as ONNX's has."""
    if layout == "pytorch":
        return run_layer(layout, layer, graph, folder, **settings)
    return np.moveaxis(
        run_layer(layout, layer, graph, folder, np.moveaxis(graph.x, 1, -1), **settings), -1, 1
    )


def _pytorch(layer, path, x, call):
    import torch
    from safetensors.torch import load_file

    torch.nn.ModuleDict({"m": layer}).eval().load_state_dict(load_file(path))
    return call(layer, torch.from_numpy(x)).detach()


def _keras(layer, path, x, call):
    import keras

    layer.name = "m"
    given = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(given, layer(given))
    model.load_weights(path, by_name=True)
    return model(x)


def _nnx(layer, path, x, call):
    from flax import nnx
    from flax.traverse_util import unflatten_dict
    from safetensors.flax import load_file

    weights = {name.removeprefix("m."): array for name, array in load_file(path).items()}
    state = nnx.to_flat_state(nnx.state(layer, nnx.Any(nnx.Param, nnx.BatchStat)))
    assert {".".join(keys): variable.shape for keys, variable in state} == _shapes(weights)
    nnx.update(layer, unflatten_dict(weights, sep="."))
    layer.eval()
    return call(layer, x)


def _linen(layer, path, x, call):
    import jax
    from flax.traverse_util import flatten_dict, unflatten_dict
    from safetensors.flax import load_file

    weights = {name.replace(".m.", ".", 1): array for name, array in load_file(path).items()}
    expected = jax.eval_shape(lambda: layer.init(jax.random.key(0), x, method=call))
    assert _shapes(flatten_dict(expected, sep=".")) == _shapes(weights)
    return layer.apply(unflatten_dict(weights, sep="."), x, method=call)


def _mlx(layer, path, x, call):
    import mlx.core
    import mlx.nn

    model = mlx.nn.Module()
    model.m = layer
    model.load_weights(path).eval()
    return call(layer, mlx.core.array(x))


def _shapes(weights):
    return {name: array.shape for name, array in weights.items()}


_RUNNERS = dict(zip(LAYOUTS, (_pytorch, _keras, _nnx, _linen, _mlx)))

"""A live model may flatten and unflatten in either order. The weights must follow its code."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx import nn

import converter


class Source(torch.nn.Module):
    def __init__(self, compute, **layers):
        super().__init__()
        self.compute, self.layers = compute, torch.nn.ModuleDict(layers)

    def forward(self, x):
        return self.compute(self.layers, x)


class Target(nn.Module):
    def __init__(self, compute, **layers):
        super().__init__()
        self.compute, self.layers = compute, layers

    def __call__(self, x):
        return self.compute(self.layers, x)


def exported(model, shape, folder):
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5, 1) if "var" in name else value.normal_(std=0.3)
    x = torch.randn(shape)
    torch.onnx.export(model.eval(), (x,), folder / "model.onnx", dynamo=False)
    return folder / "model.onnx", x.numpy(), model(x).detach().numpy()


def last(array):
    return np.moveaxis(np.asarray(array), 1, -1)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["channels last", "channels first"])
def test_flattening(axes, tmp_path):
    source = Source(
        lambda m, x: m["fc"](m["norm"](m["conv"](x).relu().flatten(1))),
        conv=torch.nn.Conv2d(3, 4, 3, padding=1),
        norm=torch.nn.BatchNorm1d(120),
        fc=torch.nn.Linear(120, 7),
    )
    path, x, expected = exported(source, (2, 3, 5, 6), tmp_path)
    target = Target(
        lambda m, x: m["fc"](m["norm"](nn.relu(m["conv"](x)).transpose(axes).reshape(len(x), -1))),
        conv=nn.Conv2d(3, 4, 3, padding=1),
        norm=nn.BatchNorm(120),
        fc=nn.Linear(120, 7),
    ).eval()
    converter.load_into(target, path)
    np.testing.assert_allclose(target(mx.array(last(x))), expected, atol=1e-5)


@pytest.mark.parametrize("permutes", [True, False])
def test_a_pytorch_model_of_a_graph_that_flattens_with_channels_last(permutes, tmp_path):
    def model(axes):
        layers = {"conv": torch.nn.Conv2d(3, 4, 3), "fc": torch.nn.Linear(48, 7)}
        return Source(lambda m, x: m["fc"](m["conv"](x).tanh().permute(axes).flatten(1)), **layers)

    path, x, expected = exported(model((0, 2, 3, 1)), (2, 3, 5, 6), tmp_path)
    target = model((0, 2, 3, 1) if permutes else (0, 1, 2, 3))
    converter.load_into(target, path)
    np.testing.assert_allclose(target(torch.from_numpy(x)).detach(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "to_map",
    [lambda x: x.reshape(-1, 4, 5, 3), lambda x: x.reshape(-1, 3, 4, 5).transpose(0, 2, 3, 1)],
    ids=["channels last", "channels first"],
)
def test_unflattening(to_map, tmp_path):
    source = Source(
        lambda m, x: m["up"](m["norm"](m["fc"](x)).tanh().reshape(-1, 3, 4, 5)),
        fc=torch.nn.Linear(6, 60, bias=False),
        norm=torch.nn.BatchNorm1d(60),
        up=torch.nn.ConvTranspose2d(3, 2, 3),
    )
    path, x, expected = exported(source, (2, 6), tmp_path)
    target = Target(
        lambda m, x: m["up"](to_map(mx.tanh(m["norm"](m["fc"](x))))),
        fc=nn.Linear(6, 60, bias=False),
        norm=nn.BatchNorm(60),
        up=nn.ConvTranspose2d(3, 2, 3),
    ).eval()
    converter.load_into(target, path)
    np.testing.assert_allclose(target(mx.array(x)), last(expected), atol=1e-5)


def test_a_keras_model_is_given_the_image_as_it_declares_it(tmp_path):
    import keras

    source = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5))
    path, x, expected = exported(source, (1, 3, 4, 4), tmp_path)
    target = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Flatten(), keras.layers.Dense(5)])
    converter.load_into(target, path)
    np.testing.assert_allclose(target(last(x)), expected, atol=1e-5)
    assert converter.verify(path, target)

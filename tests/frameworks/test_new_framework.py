"""A framework needs its folder and its row in `FRAMEWORKS`, and nothing else."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import converter
from converter import frameworks
from converter.cli import main
from tests.frameworks import tinynn as nn
from tests.generation.generated import generated
from tests.generation.graphs import Graph, assert_close, truth

ROW = frameworks.Framework(
    "Toy", "tests.frameworks.tinynn.Module", "toy.layout.Toy", "toy.live.ToyModel", "toy.spelling.ToySpelling"
)
X = np.random.default_rng(1).normal(size=(3, 2, 6, 6)).astype(np.float32)


class Net(nn.Module):
    def __init__(self):
        self.conv, self.norm, self.head = nn.Conv(2, 4, 3), nn.Norm(4), nn.Dense(64, 5)

    def __call__(self, x):
        return self.head(self.norm(self.conv(x)).maximum(0).reshape(-1, 64))


@pytest.fixture(autouse=True)
def toy(monkeypatch, tmp_path):
    monkeypatch.setattr(frameworks, "__path__", [*frameworks.__path__, str(Path(__file__).parent)])
    monkeypatch.setitem(frameworks.FRAMEWORKS, "toy", ROW)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(rng, toy):
    graph = Graph()

    def weights(layer, **shapes):
        return [graph.constant(rng.normal(size=shape), f"{layer}.{name}") for name, shape in shapes.items()]

    x = graph.Conv(graph.input("x", ["n", 2, 6, 6]), *weights("conv", weight=(4, 2, 3, 3), bias=4))
    x = graph.BatchNormalization(x, *weights("norm", weight=4, bias=4, running_mean=4), rng.uniform(1, 2, 4))
    x = graph.Gemm(graph.Flatten(graph.Relu(x)), *weights("head", weight=(5, 64), bias=5), transB=1)
    onnx.save(result := graph.model(x), "model.onnx")
    return result


def assert_computes(net, model):
    assert_close([net(nn.Array(X.transpose(0, 2, 3, 1))).data], truth(model, [X]))


def test_its_layout_serves_the_flag_a_config_and_a_template(model):
    assert main(["convert", "model.onnx", "--layout", "toy", "-o", "flag.safetensors"]) == 0
    converter.convert("model.onnx", "config.safetensors", config={"layout": "Toy"})
    converter.convert("model.onnx", "template.safetensors", like="flag.safetensors")
    for name in ("flag", "config", "template"):
        assert_computes(Net().load(f"{name}.safetensors"), model)


def test_its_model_is_ported_to_and_verified(model):
    assert converter.convert("model.onnx", "w.safetensors", like=Net()).proved
    assert_computes(Net().load("w.safetensors"), model)
    assert converter.verify("model.onnx", Net(), weights="w.safetensors")
    assert not converter.verify("model.onnx", Net())


def test_its_model_is_filled_tuned_and_refitted(model):
    net = Net()
    assert converter.load_into(net, "model.onnx").proved
    assert_computes(net, model)
    for array in net.arrays().values():
        array.data = array.data * 1.5
    converter.refit("model.onnx", net, "tuned.onnx")
    assert_computes(net, onnx.load("tuned.onnx"))


def test_its_source_is_generated(model):
    result, module = generated(model, "folder", "toy")
    assert result.proved and all(f"nn.{name}(" in result.source for name in ("Conv", "Norm", "Dense"))
    assert_close([module["load"]()(nn.Array(X)).data], truth(model, [X]))


def test_what_it_lacks_is_named(rng):
    graph = Graph()
    x = graph.RNN(graph.input("x", [3, 1, 2]), *rng.normal(size=(2, 1, 2, 2)), hidden_size=2)
    with pytest.raises(converter.ConversionError, match="Toy has no rnn layer"):
        converter.convert(graph.model(x).SerializeToString(), layout="toy", dry_run=True)
    with pytest.raises(converter.ConversionError, match="'tanh' cannot be written in Toy"):
        generated(graph.model(x), "folder", "toy")

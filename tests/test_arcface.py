"""The shipped ArcFace configs, against onnxruntime and the example model for each framework."""

import importlib

import numpy as np
import onnx
import pytest

import converter
from converter.errors import ConfigError
from scripts import make_arcface
from tests.layers.graphs import Graph, assert_close, export, plan, run
from tests.mapping.layouts.frameworks import LAYOUTS, layers_of
from tests.support.models import ROOT

KEYS = ROOT.parent / "shared" / "arcface" / "iresnet50_state_dict.tsv"
IMAGES = np.random.default_rng(0).standard_normal((1, 3, 112, 112), "float32")


def example(layout):
    layers_of(layout)
    return importlib.import_module(f"examples.arcface.arcface_{layout.replace('-', '_')}")


def ported(source, layout, make, folder, config="arcface-r50"):
    """The embeddings from the example model, with the converted weights."""
    path, module = folder / ("w.h5" if layout == "keras" else "w.safetensors"), example(layout)
    converter.convert(source, path, config=config, layout=layout)
    model, images = make(module), np.moveaxis(IMAGES, 1, -1)
    loaded = module.load(model, path)
    path.unlink()
    if layout == "pytorch":
        return loaded(importlib.import_module("torch").from_numpy(IMAGES)).detach().numpy()
    if layout == "flax-linen":
        return np.asarray(model.apply(loaded, images))
    return np.asarray(
        loaded(importlib.import_module("mlx.core").array(images) if layout == "mlx" else images)
    )


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    path = tmp_path_factory.mktemp("arcface") / "r50.onnx"
    onnx.save(make_arcface.build(), path)
    yield path, run(path, IMAGES)
    path.unlink()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_full_size(layout, full_size, tmp_path):
    source, expected = full_size
    assert_close(ported(source, layout, lambda module: module.r50(), tmp_path), expected)


@pytest.mark.skipif(not KEYS.exists(), reason="the list of keys is not at hand")
def test_exactly_the_keys_of_insightfaces_model(full_size):
    keys = dict(line.split("\t") for line in KEYS.read_text().splitlines()[1:])
    assert len(keys) == 475
    tensors = plan(full_size[0], config="arcface-r50").tensors
    assert {name: str(list(tensor.shape)) for name, tensor in tensors.items()} == keys


@pytest.mark.parametrize("layout", ["pytorch", "mlx"])
def test_resnet_100(layout, tmp_path):
    depths = make_arcface.DEPTHS[100]
    source = make_arcface.build(depths, **make_arcface.NARROW).SerializeToString()
    found = ported(
        source, layout, lambda m: m.iresnet(depths, **make_arcface.NARROW), tmp_path, "arcface-r100"
    )
    assert_close(found, run(source, IMAGES))


EXPORTS = {
    "torchscript": {},
    "unfolded": {"do_constant_folding": False, "opset_version": 11},
    "dynamo": {"dynamo": True},
}


@pytest.mark.parametrize("exporter", EXPORTS)
def test_other_exports_of_the_same_model(exporter, tmp_path):
    torch, module = pytest.importorskip("torch"), example("pytorch")
    converter.convert(make_arcface.EXAMPLE, tmp_path / "source.safetensors", config="arcface-r50")
    model = module.load(module.narrow(), tmp_path / "source.safetensors")
    source = export(model, torch.from_numpy(IMAGES), **EXPORTS[exporter])
    for layout in ("pytorch", "mlx"):
        assert_close(ported(source, layout, lambda module: module.narrow(), tmp_path), run(source, IMAGES))


@pytest.mark.parametrize(
    ("depths", "config"),
    [((3, 13, 30, 3), "arcface-r50"), ((3, 4, 14, 3), "arcface-r100"), ((4, 3, 14, 3), "arcface-r50")],
)
def test_another_resnet_is_refused(depths, config):
    with pytest.raises(ConfigError, match="for another model"):
        plan(make_arcface.build(depths, **make_arcface.NARROW).SerializeToString(), config=config)


def test_an_unrelated_model_is_refused():
    graph = Graph(2, 3)
    graph.gemm("x", "fc", 4, 3)
    with pytest.raises(ConfigError, match="for another model: this one has 0 conv where it expects 53"):
        graph.plan(config="arcface-r50")

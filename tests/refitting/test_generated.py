"""A model that `generate` wrote goes back by the port that made it, with no search."""

import numpy as np
import onnx
import pytest
import torch

import converter
from converter.api import tuned_model
from converter.frameworks import adapt
from tests.generation.generated import LAYOUTS, generated, outputs
from tests.generation.graphs import Graph, assert_close, random_model, truth
from tests.refitting.helpers import nudged
from tests.support.models import SHARED_MODELS


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.setattr(tuned_model, "port_to", lambda *_: pytest.fail("it searched"))


def tuned_from(source, folder, layout, rng, size=0.2):
    model = generated(source, folder / "net", layout, proof=False)[1]["load"]()
    live = adapt(model)
    live.assign(nudged({key: live.value(key) for key in live.survey.parameters}, rng, size))
    return model


def assert_refits(source, model, layout, folder, *feeds, **options):
    result = converter.refit(source.SerializeToString(), model, folder / "new.onnx", force=True, **options)
    for feed in feeds:
        assert_close(outputs(layout, model, feed), truth(onnx.load(folder / "new.onnx"), feed))
    return result


def branching(rng, condition):
    g, yes, no = Graph(), Graph("yes"), Graph("no")
    x, rate = g.input("x", ["batch", 3]), g.input("rate", [], "int64")
    y = g.Tanh(g.MatMul(x, rng.normal(size=(3, 3))))
    arms = [arm.proto(arm.MatMul(y, rng.normal(size=(3, 3)))) for arm in (yes, no)]
    return g.model(g.If(condition(g, y, rate), then_branch=arms[0], else_branch=arms[1]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_sides_of_a_branch(layout, no_search, rng, tmp_path):
    source = branching(rng, lambda g, _, rate: g.Equal(g.Gather(g.Reshape(rate, [-1]), 0), 16000))
    feeds = ([rng.normal(size=(2, 3)).astype("f4"), np.array(rate)] for rate in (16000, 8000))
    result = assert_refits(source, tuned_from(source, tmp_path, layout, rng), layout, tmp_path, *feeds)
    assert result.proved and len(result.changed) == 3


@pytest.mark.parametrize("seed", range(12))
def test_random_models(seed, no_search, tmp_path):
    rng = np.random.default_rng(seed)
    source, sample = random_model(rng)
    assert_refits(source, tuned_from(source, tmp_path, "pytorch", rng), "pytorch", tmp_path, [sample])


def test_a_bias_that_the_exporter_merged_is_parted(no_search, rng, tmp_path):
    g = Graph()
    x, zeros = g.input("x", ["batch", 3]), g.constant(np.zeros(3), "fc1.bias")
    source = g.model(
        g.Gemm(g.Tanh(g.Gemm(x, rng.normal(size=(3, 3)), zeros)), rng.normal(size=(3, 3)), zeros)
    )
    model, feed = tuned_from(source, tmp_path, "pytorch", rng), [rng.normal(size=(2, 3)).astype("f4")]
    assert list(assert_refits(source, model, "pytorch", tmp_path, feed).added.values()) == ["fc1.bias"]


def test_a_branch_that_no_input_takes_may_stay_as_it_is_but_not_change(rng, tmp_path):
    source = branching(rng, lambda g, y, _: g.Greater(g.ReduceMax(y, keepdims=0), 2.0))
    with pytest.raises(converter.MatchError, match="no trial input"):
        assert_refits(source, tuned_from(source, tmp_path, "pytorch", rng), "pytorch", tmp_path)
    model = generated(source, tmp_path / "net", "pytorch")[1]["load"]()
    feed = [rng.normal(size=(2, 3)).astype("f4"), np.array(0)]
    model(*map(torch.from_numpy, feed)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert len(assert_refits(source, model, "pytorch", tmp_path, feed).changed) == 2


def test_edited_code_is_searched_like_any_other(rng, tmp_path):
    g = Graph()
    first = g.Tanh(g.MatMul(g.input("x", ["batch", 3]), rng.normal(size=(3, 3))))
    source = g.model(g.MatMul(first, rng.normal(size=(3, 3))))
    model = tuned_from(source, tmp_path, "pytorch", rng)
    model.forward = lambda x: model.linear1(model.linear2(x).tanh())
    assert_refits(source, model, "pytorch", tmp_path, [rng.normal(size=(2, 3)).astype("f4")])
    model.forward = lambda x: model.linear2(model.linear1(x).relu())
    with pytest.raises(converter.MatchError):
        assert_refits(source, model, "pytorch", tmp_path)


@pytest.mark.parametrize(
    "file", [file for file in SHARED_MODELS if file.stem in ("magika", "silero_dynamo")], ids=lambda f: f.stem
)
def test_the_search_also_finds_real_ones(file, tmp_path):
    model = generated(file, tmp_path, "pytorch", proof=False)[1]["load"]()
    wanted = {key: value.clone() for key, value in model.state_dict().items()}
    converter.load_into(blank := type(model)(), file)
    torch.testing.assert_close(blank.state_dict(), wanted, atol=0, rtol=0)

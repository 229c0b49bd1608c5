"""Ports that a config or a layout states, run backwards."""

import numpy as np
import pytest
import torch
from torch import nn

import converter
from converter import ConversionError
from scripts import make_arcface
from tests.layers.graphs import Graph, assert_close, export, randomised, run
from tests.refitting.helpers import assert_computes, nudged, ported, refitted, saved, state_of, stored, tuned
from tests.support.models import assert_identical, model_bytes
from tests.support.outputs import read_metadata
from tests.support.ports import Net
from tests.zoo import ARCHITECTURES
from tests.zoo.export import randomised_source

LAYOUTS = ("pytorch", "keras", "flax", "flax-linen", "mlx")


def random_ops(rng, shape):
    """Ops that lose nothing, and what numpy makes of them."""
    ops, functions, sample = [], [], np.ones(shape)
    for _ in range(rng.integers(1, 6)):
        axis, order = int(rng.integers(sample.ndim)), rng.permutation(sample.ndim).tolist()
        picks, number = rng.permutation(sample.shape[axis]).tolist(), float(rng.uniform(0.5, 2))
        lengths = [[-1], [2, -1], [3, 2, -1]][rng.integers(3)]
        op, function = [
            ({"transpose": order}, lambda a, order=order: a.transpose(order)),
            ({"flip": [axis]}, lambda a, axis=axis: np.flip(a, axis)),
            ({"reshape": lengths}, lambda a, lengths=lengths: a.reshape(lengths)),
            ({"take": {"axis": axis, "indices": picks}}, lambda a, p=picks, axis=axis: a.take(p, axis)),
            ({"scale": number}, lambda a, n=number: a * n),
            ({"add": number}, lambda a, n=number: a + n),
            ("sqrt", np.sqrt),
            ("log1p", np.log1p),
            ("reciprocal", np.reciprocal),
        ][rng.integers(9)]
        ops.append(op)
        functions.append(function)
        sample = function(sample)
    return ops, functions


@pytest.mark.parametrize("seed", range(80))
def test_random_rules_are_undone(seed, tmp_path, monkeypatch, request):
    if seed % 2:
        request.getfixturevalue("small_blocks")
        monkeypatch.setattr("converter.refitting.streaming._LARGE_ELEMENTS", 0)
        monkeypatch.setattr("converter.refitting.spool._MEMORY_BYTES", 0)
    rng = np.random.default_rng(seed)
    old, new = ({name: rng.uniform(0.5, 2, (4, 3, 6)).astype("float32") for name in "abc"} for _ in range(2))
    axis = int(rng.integers(3))
    (first, joined), (second, cut) = (
        random_ops(rng, np.concatenate([old["a"]] * 2, axis).shape),
        random_ops(rng, (4, 3, 3)),
    )
    rules = [
        {"from": ["a", "b"], "concat": {"axis": axis}, "to": "ab", "ops": first},
        {"from": "c", "split": {"axis": 2}, "to": ["c0", "c1"], "ops": second},
    ]
    source, config = model_bytes(old), {"rules": rules}
    assert refitted(source, ported(source, config=config), tmp_path, config=config)[1].read_bytes() == source
    given = {
        "ab": np.concatenate([new["a"], new["b"]], axis),
        "c0": new["c"][..., :3],
        "c1": new["c"][..., 3:],
    }
    for key in given:
        for function in joined if key == "ab" else cut:
            given[key] = function(given[key].astype("float64"))
    found = stored(refitted(source, given, tmp_path, config=config)[1])
    for name in old:
        assert_close(found[name], new[name], 1e-6)


@pytest.fixture(
    scope="module", params=["residual", "unet", "bilstm", "gru", "stock_encoder", "preactivation"]
)
def architecture(request):
    model, inputs = randomised_source(request.param), ARCHITECTURES[request.param].inputs()
    return export(model, *inputs), export(tuned(model), *inputs), inputs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_there_and_back(architecture, layout, tmp_path):
    """The port of a tuned export, refitted into the first export, must compute what the tuned one does."""
    source, other, inputs = architecture
    if layout == "flax" and converter.load(source).nodes_of_type("GRU"):
        pytest.skip("Flax NNX's cell cannot hold this GRU")
    options = {"layout": layout, "batchnorm_epsilon": 1e-3}
    assert refitted(source, ported(source, **options), tmp_path, **options)[1].read_bytes() == source
    path = refitted(source, ported(other, **options), tmp_path, **options)[1]
    assert_close(run(path, inputs[0].numpy()), run(other, inputs[0].numpy()))


def test_a_half_precision_port_changes_only_what_was_tuned(rng, tmp_path):
    source = model_bytes({name: rng.standard_normal(6, np.float32) for name in "ab"})
    given = ported(source, dtype="float16")
    result, path = refitted(source, given | {"b": given["b"] * 2}, tmp_path, dtype="float16")
    assert result.changed == ["b"]
    assert_identical(stored(path)["b"], (given["b"] * 2).astype("float32"))


def test_what_no_stored_values_give_is_refused(tmp_path):
    source = model_bytes({"w": np.float32([1, 2, 3])})
    for ops, values in [(["sqrt"], [1, -1, 1]), ([{"take": {"axis": 0, "indices": [0, 0, 1]}}], [5, 6, 7])]:
        with pytest.raises(ConversionError, match="'w': no values of 'w' give it"):
            refitted(
                source, {"w": np.float32(values)}, tmp_path, config={"rules": [{"from": "w", "ops": ops}]}
            )


def test_the_files_own_weight_norm_is_solved(rng, tmp_path):
    graph = Graph(2, 5)
    direction, gain = graph.weight("v", 4, 5), graph.weight("g", 4, 1)
    unit = graph.node("Div", direction, graph.node("ReduceL2", direction, axes=[1]))
    graph.node("Gemm", "x", graph.node("Mul", unit, gain), transB=1)
    (key,) = ported(graph.bytes(), layout="mlx")
    weight = rng.standard_normal((4, 5), np.float32)
    assert_close(
        run(refitted(graph.bytes(), {key: weight}, tmp_path, layout="mlx")[1], graph.x), graph.x @ weight.T
    )


def test_a_port_that_folded_its_batch_norms(tmp_path):
    graph = Graph(2, 3, 5)
    graph.batch_norm(graph.node("Conv", "x", graph.weight("conv.weight", 4, 3, 2)), "bn", 4)
    options, conv = {"layout": "pytorch", "fold_batchnorm": True}, randomised(nn.Conv1d(3, 4, 2))
    path = refitted(graph.bytes(), {f"conv.{k}": v for k, v in state_of(conv).items()}, tmp_path, **options)[
        1
    ]
    assert_close(run(path, graph.x), conv(torch.from_numpy(graph.x)).detach().numpy())


@pytest.mark.parametrize("how", [{}, {"dynamo": True}, {"do_constant_folding": False}], ids=str)
def test_arcface_through_its_config(how, tmp_path):
    from examples.arcface import arcface_pytorch as example

    converter.convert(make_arcface.EXAMPLE, tmp_path / "w.safetensors", config="arcface-r50")
    model, images = example.load(example.narrow(), tmp_path / "w.safetensors"), torch.randn(1, 3, 112, 112)
    source = export(model, images, **how) if how else make_arcface.EXAMPLE
    result, path = refitted(source, state_of(tuned(model)), tmp_path, config="arcface-r50")
    assert bool(result.folded) == ("do_constant_folding" not in how)
    assert_computes(path, model, images)


HOSTS = {
    "conv": lambda bias: nn.Conv1d(4, 6, 3, groups=2, bias=bias),
    "transposed": lambda bias: nn.ConvTranspose1d(4, 6, 3, groups=2, bias=bias),
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("told_by", ["flag", "config", "metadata", "nothing"])
def test_a_batch_norm_is_folded_for_a_stated_epsilon(host, bias, told_by, tmp_path):
    x, model = torch.randn(2, 4, 7), nn.Sequential(HOSTS[host](bias), nn.BatchNorm1d(6, eps=0.02))
    source = export(randomised(nn.Sequential(HOSTS[host](True))), x)
    config = {"layout": "pytorch", "layers": {"0": {"batchnorm": "1", "bias": bias}}}
    options = {"config": config | ({"batchnorm_epsilon": 0.02} if told_by == "config" else {})}
    options |= {"batchnorm_epsilon": 0.02} if told_by == "flag" else {}
    assert refitted(source, ported(source, **options), tmp_path, **options)[1].read_bytes() == source
    metadata = {}
    if told_by == "metadata":
        converter.convert(source, tmp_path / "port.safetensors", config=config, batchnorm_epsilon=0.02)
        metadata = read_metadata(tmp_path / "port.safetensors")
    weights = saved(tmp_path, state_of(tuned(randomised(model))), **metadata)
    if told_by == "nothing":
        with pytest.raises(ConversionError, match=r"'1\.running_var'.*--batchnorm-epsilon"):
            refitted(source, weights, tmp_path, **options)
    else:
        assert_computes(refitted(source, weights, tmp_path, **options)[1], model, x)


@pytest.mark.parametrize("route", ["template", "matched config", "no proof"])
def test_other_ports_that_run_no_model(route, tmp_path):
    x, layers = torch.randn(1, 3, 6), [nn.Conv1d(3, 4, 3, bias=False), nn.BatchNorm1d(4), nn.Flatten()]
    source = export(model := randomised(nn.Sequential(*layers, nn.Linear(16, 2))), x)
    options = {
        "template": {
            "like": saved(tmp_path, state_of(model), "blank.safetensors"),
            "batchnorm_epsilon": 1e-5,
        },
        "matched config": {"config": converter.match(source, model).data},
        "no proof": {"like": model, "proof": False},
    }[route]
    result, path = refitted(source, state_of(tuned(model)), tmp_path, **options)
    assert len(result.folded) == 3 and not result.proved
    assert_computes(path, model, x)


def test_a_value_without_a_place_is_refused_by_name(rng, tmp_path):
    source = export(randomised(nn.Sequential(nn.Linear(3, 4, bias=False))), torch.randn(1, 3))
    config = {"layout": "pytorch", "layers": {"linear#0": {"name": "fc", "bias": True}}}
    with pytest.raises(ConversionError, match=r"'fc\.bias' has changed, and the graph has no place for it"):
        refitted(source, nudged(ported(source, config=config), rng), tmp_path, config=config)


def test_a_wide_pattern_lets_no_tuned_value_vanish(tmp_path):
    x, model = torch.randn(2, 4, 7), randomised(nn.Sequential(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)))
    source, layers = export(model, x), {"conv#0": {"name": "0", "batchnorm": "1", "bias": True}}
    options = {
        "config": {"layout": "pytorch", "batchnorm_epsilon": 1e-5, "layers": layers},
        "allow_missing": "*",
    }
    assert_computes(refitted(source, state_of(tuned(model)), tmp_path, **options)[1], model, x)
    with pytest.raises(converter.MatchError, match=r"(?s)no place.*2\.weight"):
        refitted(source, state_of(model) | {"2.weight": np.ones(2)}, tmp_path, **options)


def test_a_dropped_copy_follows_its_original(rng, tmp_path):
    def compute(m, tokens):
        return m.words(tokens) @ m.words.weight.T

    model, tokens = randomised(Net(compute, words=nn.Embedding(9, 4))), torch.tensor([[1, 5, 2]])
    source = export(model, tokens)
    config = converter.match(source, model).data
    result, path = refitted(source, state_of(tuned(model)), tmp_path, config=config)
    assert len(result.followed) == 1
    assert_computes(path, model, tokens)


@pytest.mark.parametrize("route", ["template", "no proof"])
def test_a_batch_norm_whose_layer_a_template_only_guesses_is_not_folded(route, tmp_path):
    def compute(m, x):
        return m.norm(m.second(m.first(x).tanh()))

    layers = {"first": nn.Conv1d(4, 4, 1), "second": nn.Conv1d(4, 4, 3), "norm": nn.BatchNorm1d(4)}
    x, model = torch.randn(2, 4, 7), randomised(Net(compute, **layers))
    source, blank = export(model, x), saved(tmp_path, state_of(model), "blank.safetensors")
    options = (
        {"like": blank, "batchnorm_epsilon": 1e-5} if route == "template" else {"like": model, "proof": False}
    )
    state = state_of(tuned(model))
    with pytest.raises(ConversionError, match="nothing shows which layer this batch norm was folded into"):
        refitted(source, state, tmp_path, **options)
    pin = {"layers": {"conv#1": {"batchnorm": "norm"}}}
    assert_computes(refitted(source, state, tmp_path, config=pin, **options)[1], model, x)


def test_an_untrained_module_that_is_called_twice_needs_a_run(tmp_path):
    norm, x = nn.LayerNorm(4), torch.randn(2, 4)
    model = nn.Sequential(norm, nn.Tanh(), norm)
    source = export(model, x)
    with pytest.raises(ConversionError, match="also reads this where no key speaks for it"):
        refitted(source, tuned(model), tmp_path, proof=False)
    assert_computes(refitted(source, model, tmp_path)[1], model, x)

"""Tensors that were merged because they were equal."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import converter
from converter import ConversionError
from tests.layers.graphs import Graph, assert_close, export, run
from tests.refitting.helpers import assert_computes, ported, refitted, state_of, tuned
from tests.support.ports import Net

X = torch.randn(2, 6, generator=torch.Generator().manual_seed(0))


def untrained():
    """Its norms are ones and zeros, and its last two layers are clones."""
    torch.manual_seed(0)
    clone = nn.Linear(6, 6)
    return nn.Sequential(
        nn.Linear(6, 6), nn.LayerNorm(6), clone, nn.LayerNorm(6), copy.deepcopy(clone)
    ).eval()


@pytest.fixture(scope="module", params=[False, True], ids=["torchscript", "dynamo"])
def merged(request):
    return export(untrained(), X, dynamo=request.param)


@pytest.mark.parametrize("route", ["live", "layout"])
def test_equal_tensors_are_parted_when_they_differ(merged, route, tmp_path):
    model, options = untrained(), {"layout": "pytorch"} if route == "layout" else {}
    assert (
        refitted(merged, state_of(model) if options else model, tmp_path, **options)[1].read_bytes() == merged
    )
    tuned(model)
    result, path = refitted(merged, state_of(model) if options else model, tmp_path, **options)
    assert len(result.added) >= 2
    assert_computes(path, model, X)
    assert len(onnx.load(path).graph.node) == len(onnx.load_from_string(merged).graph.node)


def test_tensors_that_changed_alike_stay_one(merged, tmp_path):
    model = untrained()
    model[1].weight.data[:] = model[3].weight.data[:] = torch.arange(6)
    result, path = refitted(merged, model, tmp_path)
    assert (len(result.changed), result.added) == (1, {})
    assert_computes(path, model, X)


def test_a_layer_that_is_called_twice_is_told_from_its_equal(tmp_path):
    def compute(m, x):
        return m.a(m.b(m.fc(m.a(m.fc(x)).tanh())).tanh())

    model = Net(compute, fc=nn.Linear(6, 6), a=nn.LayerNorm(6), b=nn.LayerNorm(6))
    source = export(model, X, dynamo=True)
    result, path = refitted(source, tuned(model), tmp_path)
    assert len(result.added) == 2
    assert_computes(path, model, X)


def test_a_repeated_layer_takes_its_own_bias_without_a_run(rng, tmp_path):
    def network(biases):
        graph, x = Graph(2, 3), "x"
        weights = {name: graph.weight(f"{name}.weight", 3, 3) for name in "ab"}
        for name in "abab":
            x = graph.node("Gemm", x, weights[name], graph.constant(*biases[name]), transB=1)
        return graph

    source = network(dict.fromkeys("ab", (np.zeros(3, np.float32), "zeros"))).bytes()
    apart = network({name: (rng.standard_normal(3, np.float32), f"{name}.bias") for name in "ab"})
    result, path = refitted(source, ported(apart.bytes(), layout="mlx"), tmp_path, layout="mlx")
    assert len(result.added) == 1
    assert_close(run(path, apart.x), apart.run())


def shared_with_a_constant(storage):
    """One vector of zeros is a layer's bias, and also the floor of the activation after it."""
    graph = Graph(2, 3, opset=8 if storage == "input" else 17)
    zeros = graph.constant(np.zeros(4, np.float32), "fc.bias")
    graph.node("Max", graph.node("Gemm", "x", graph.weight("fc.weight", 4, 3), zeros, transB=1), zeros)
    proto = graph.proto()
    if storage == "constant":
        proto.graph.node.insert(
            0, helper.make_node("Constant", [], [zeros], value=proto.graph.initializer[0])
        )
        del proto.graph.initializer[0]
    if storage == "input":
        proto.ir_version = 3
        proto.graph.input.extend(
            helper.make_tensor_value_info(t.name, 1, t.dims) for t in proto.graph.initializer
        )
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info(proto.graph.output[0].name, 1, [2, 4]))
    return graph, proto


@pytest.mark.parametrize("storage", ["initializer", "constant", "input", "external"])
def test_a_mere_constant_keeps_its_value(storage, tmp_path):
    graph, proto = shared_with_a_constant(storage)
    onnx.save(
        proto,
        source := tmp_path / "model.onnx",
        save_as_external_data=storage == "external",
        size_threshold=0,
    )
    model = tuned(Net(lambda m, x: m.fc(x).relu(), fc=nn.Linear(3, 4)))
    with pytest.raises(ConversionError, match=r"'fc\.bias'.*mere constant.*--like"):
        refitted(source, state_of(model), tmp_path, layout="pytorch")
    result, path = refitted(source, model, tmp_path)
    assert list(result.added.values()) == ["fc.bias"]
    assert_computes(path, model, torch.from_numpy(graph.x))
    new = onnx.load(path, load_external_data=False).graph
    assert len(new.initializer) == (1 if storage == "constant" else 3)
    assert {tensor.data_location for tensor in new.initializer} == {int(storage == "external")}


def test_a_list_of_tensors_cannot_part_them(merged, tmp_path):
    config = converter.match(merged, untrained()).data
    with pytest.raises(ConversionError, match=r"(?s)no longer agree.*--like"):
        refitted(merged, state_of(tuned(untrained())), tmp_path, config=config)


def test_a_raw_name_stands_for_all_its_readers(tmp_path):
    graph, proto = shared_with_a_constant("initializer")
    given = ported(source := proto.SerializeToString()) | {"fc.bias": np.float32([1, 2, 3, 4])}
    result, path = refitted(source, given, tmp_path)
    proto.graph.initializer[0].CopyFrom(numpy_helper.from_array(given["fc.bias"], "fc.bias"))
    assert not result.added
    assert_close(run(path, graph.x), run(proto.SerializeToString(), graph.x))


def two_folded_norms(shares):
    """The exporter's two convs come to have one weight or one bias, though their batch norms are two."""
    torch.manual_seed(0)
    convs, norms = [nn.Conv1d(4, 4, 1, bias=False) for _ in range(2)], [nn.BatchNorm1d(4) for _ in range(2)]
    model = nn.Sequential(convs[0], norms[0], nn.Tanh(), convs[1], norms[1]).eval()
    for norm in norms:
        norm.bias.data = torch.arange(4.0) / 4 if shares == "bias" else torch.randn(4)
    if shares == "weight":
        convs[1].weight.data = convs[0].weight.data.clone()
    return model, export(model, x := torch.randn(2, 4, 3)), x


@pytest.mark.parametrize("norm", [1, 4])
@pytest.mark.parametrize("route", ["layers", "tensors"])
@pytest.mark.parametrize("shares", ["weight", "bias"])
def test_a_batch_norm_is_folded_into_its_own_layer_alone(shares, route, norm, tmp_path):
    model, source, x = two_folded_norms(shares)
    layers = {"conv#0": {"name": "0", "batchnorm": "1"}, "conv#1": {"name": "3", "batchnorm": "4"}}
    config = {"layout": "pytorch", "batchnorm_epsilon": 1e-5, "layers": layers}
    config = config if route == "layers" else converter.match(source, model).data
    converter.load_into(model, source)
    model[norm].weight.data *= 2
    if route == "tensors":
        with pytest.raises(ConversionError, match="use --like"):
            refitted(source, state_of(model), tmp_path, config=config)
    else:
        assert_computes(refitted(source, state_of(model), tmp_path, config=config)[1], model, x)

"""A recurrent cell that is spelled out in products can be asked for as one layer."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import converter
from converter.errors import ConfigError
from converter.layers import find_layers
from converter.mapping.config import load_config
from converter.mapping.porting.selectors import Selectors
from tests.layers.graphs import Graph, arrays, assert_close, export, load_into_torch, plan, randomised

SIZE = 4


def step(graph, x, h, c, order, joined):
    if joined:
        gates = graph.node("MatMul", graph.node("Concat", x, h, axis=1), "rnn.kernel")
    else:
        gates = graph.node(
            "Add", graph.node("MatMul", h, "rnn.recurrent"), graph.node("MatMul", x, "rnn.kernel")
        )
    graph.node("Add", gates, "rnn.bias")
    parts = {gate: f"{gate}{len(graph.nodes)}" for gate in order}
    graph.nodes.append(helper.make_node("Split", graph.nodes[-1].output, parts.values(), axis=1))
    parts["f"] = graph.node("Add", parts["f"], np.float32(1))
    i, f, o = (graph.node("Sigmoid", parts[gate]) for gate in "ifo")
    c = graph.node("Add", graph.node("Mul", graph.node("Tanh", parts["g"]), i), graph.node("Mul", c, f))
    return graph.node("Mul", o, graph.node("Tanh", c)), c


def looped(order="ifgo", joined=False):
    graph = Graph(5, 2, SIZE)
    graph.weight("rnn.kernel", SIZE * (1 + joined), 4 * SIZE), graph.weight("rnn.bias", 4 * SIZE)
    if not joined:
        graph.weight("rnn.recurrent", SIZE, 4 * SIZE)
    results = step(graph, graph.node("Gather", "x", "t"), "h", "c", order, joined)
    counters = [
        helper.make_tensor_value_info("t", TensorProto.INT64, []),
        helper.make_tensor_value_info("go", TensorProto.BOOL, []),
    ]
    before, after = (
        [helper.make_tensor_value_info(n, 1, [2, SIZE]) for n in names] for names in ("hc", results)
    )
    body = helper.make_graph(graph.nodes, "step", counters + before, counters[1:] + after)
    zeros = graph.node("ConstantOfShape", [2, SIZE])
    inputs = [graph.constant(np.int64(5)), graph.constant(np.True_), zeros, zeros]
    graph.nodes = [graph.nodes[-1], helper.make_node("Loop", inputs, ["last", "memory"], body=body)]
    return graph


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("order", ["ifgo", "igfo", "ofig"])
def test_an_lstm_in_a_loop(order, joined):
    torch = pytest.importorskip("torch")
    graph = looped(order, joined)
    assert {layer.kind for layer in graph.layers()} == {"linear"}
    module = torch.nn.ModuleDict({"rnn": torch.nn.LSTM(SIZE, SIZE)})
    load_into_torch(module, graph.plan(config={"layers": {"lstm#0": "rnn"}}))
    assert_close(module["rnn"](torch.from_numpy(graph.x))[0][-1].detach(), graph.run())


def test_a_config_cannot_have_the_cell_and_its_parts():
    with pytest.raises(ConfigError, match="'linear#0' is a part of 'lstm#0'"):
        looped().plan(config={"layers": {"lstm#0": "rnn", "linear#0": "part"}})


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_pytorchs_cells_step_by_step(kind):
    torch = pytest.importorskip("torch")

    class Steps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = getattr(torch.nn, f"{kind}Cell")(SIZE, SIZE)

        def forward(self, x, state):
            state = tuple(state) if kind == "LSTM" else state[0]
            for now in x:
                state = self.cell(now.tanh(), state)
            return state

    module = randomised(Steps())
    model = export(module, torch.ones(3, 2, SIZE), torch.ones(2, 2, SIZE), dynamo=kind == "LSTM")
    found = arrays(plan(model, config={"layers": {f"{kind.lower()}#0": "rnn"}}))
    expected = {f"rnn.{name}_l0": value for name, value in module.cell.state_dict().items()}
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value)


def test_selecting_a_cell_leaves_the_network_as_it_was():
    network = find_layers(converter.load(looped().bytes()))
    before = list(network.uses), dict(network.loose)
    chosen, _ = Selectors(network).resolve(load_config({"layers": {"lstm#0": "rnn"}}), [])
    assert [layer.kind for layer in chosen.layers] == ["lstm"]
    assert (network.uses, network.loose) == before

from collections import OrderedDict

import numpy as np
import pytest

import converter
from converter.errors import ConversionError
from tests.layers.graphs import Graph, assert_close, export, randomised, run
from tests.mapping.layouts.frameworks import LAYOUTS, layers_of, rngs, run_layer

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
INPUTS, HIDDEN = 3, 4


def model(op, directions=1, bias=True, peephole=False, **attributes):
    """Batch first, with the directions side by side in the last axis."""
    graph, rows = Graph(2, 5, INPUTS), GATES[op] * HIDDEN
    weights = [graph.weight("m.W", directions, rows, INPUTS), graph.weight("R", directions, rows, HIDDEN)]
    weights += [graph.weight("B", directions, 2 * rows)] if bias else []
    weights += ["", "", "", graph.weight("P", directions, 3 * HIDDEN)] if peephole else []
    if op == "GRU":
        attributes.setdefault("linear_before_reset", 1)
    direction = "forward" if directions == 1 else "bidirectional"
    x = graph.node("Transpose", "x", perm=[1, 0, 2])
    y = graph.node(op, x, *weights, hidden_size=HIDDEN, direction=direction, **attributes)
    graph.node("Reshape", graph.node("Transpose", y, perm=[2, 0, 1, 3]), [2, 5, -1])
    return graph


def framework_layer(layout, op, directions=1, cell=None, **more):
    """The layer, and how to call it."""
    nn = layers_of(layout)
    if layout == "pytorch":
        layer = getattr(nn, op)(INPUTS, HIDDEN, batch_first=True, bidirectional=directions == 2, **more)
        return layer, lambda layer, x: layer(x)[0]
    if layout == "keras":
        layer = getattr(nn, op.replace("RNN", "SimpleRNN"))(HIDDEN, return_sequences=True, **more)
        return nn.Bidirectional(layer) if directions == 2 else layer, None
    if layout == "mlx":
        return mlx_layer(nn, op, directions, **more)
    make = getattr(nn, cell or f"{op.replace('RNN', 'Simple')}Cell")
    cells = [
        make(INPUTS, HIDDEN, rngs=rngs()) if layout == "flax" else make(HIDDEN) for _ in range(directions)
    ]
    if directions == 2:
        return nn.Bidirectional(*map(nn.RNN, cells)), lambda layer, x: layer(x)
    return cells[0], lambda cell, x: step_by_step(cell, x, op, np.zeros((2, HIDDEN), "float32"))


def mlx_layer(nn, op, directions, **more):
    import mlx.core

    def one(layer, x):
        return layer(x)[0] if op == "LSTM" else layer(x)

    def both(pair, x):
        return mlx.core.concatenate([one(pair.forward, x), one(pair.backward, x[:, ::-1])[:, ::-1]], -1)

    pair = nn.Module()
    pair.forward, pair.backward = (getattr(nn, op)(INPUTS, HIDDEN, **more) for _ in range(2))
    return (pair, both) if directions == 2 else (pair.forward, one)


def step_by_step(cell, x, op, zeros):
    import jax.numpy as jnp

    state, outputs = (zeros, zeros) if op == "LSTM" else zeros, []
    for step in range(x.shape[1]):
        state, output = cell(state, x[:, step])
        outputs.append(output)
    return jnp.stack(outputs, 1)


def check(layout, graph, layer, call, folder, **settings):
    assert_close(run_layer(layout, layer, graph, folder, call=call, **settings), graph.run())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("op", GATES)
def test_every_kind(op, directions, layout, tmp_path):
    graph = model(op, directions)
    if (op, layout) == ("GRU", "flax"):
        with pytest.raises(ConversionError, match="hidden bias of the n gate"):
            graph.plan(layout)
        graph.arrays["B"][:, -HIDDEN:] = 0
    check(layout, graph, *framework_layer(layout, op, directions), tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", GATES)
def test_without_bias(op, layout, tmp_path):
    more = {} if "flax" in layout else {"use_bias" if layout == "keras" else "bias": False}
    check(layout, model(op, bias=False), *framework_layer(layout, op, **more), tmp_path)


@pytest.mark.parametrize(("layout", "settings"), [("flax", {"variant": "optimized"}), ("flax-linen", {})])
def test_optimized_lstm_cell(layout, settings, tmp_path):
    check(
        layout,
        model("LSTM"),
        *framework_layer(layout, "LSTM", cell="OptimizedLSTMCell"),
        tmp_path,
        **settings,
    )


def test_pytorch_cell(tmp_path):
    graph, cell = model("GRU"), layers_of("pytorch").GRUCell(INPUTS, HIDDEN)
    found = run_layer("pytorch", cell, graph, tmp_path, graph.x[:, 0], variant="cell")
    assert_close(found, graph.run()[:, 0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_keras_resets_before_the_matrix(layout, tmp_path):
    graph = model("GRU", linear_before_reset=0)
    if layout == "keras":
        check(layout, graph, *framework_layer(layout, "GRU", reset_after=False), tmp_path)
        assert "reset_after=False" in "".join(graph.plan(layout).notes)
    else:
        with pytest.raises(ConversionError, match="linear_before_reset = 0"):
            graph.plan(layout)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peephole": True}, "peephole"),
        ({"clip": 1.0}, "clip"),
        ({"input_forget": 1}, "input_forget"),
        ({"activations": ["Relu", "Tanh", "Tanh"]}, "activations Relu"),
    ],
)
def test_refusals_name_the_layer_and_the_feature(options, cause):
    with pytest.raises(ConversionError, match=f"'m'.*{cause}"):
        model("LSTM", **options).plan()


@pytest.mark.parametrize("layout", ["keras", "mlx"])
def test_a_stack_becomes_one_module_for_each_level(layout, tmp_path):
    torch, nn = pytest.importorskip("torch"), layers_of(layout)
    source, x = randomised(torch.nn.LSTM(INPUTS, HIDDEN, 2, batch_first=True)), Graph(2, 5, INPUTS).x
    exported = export(torch.nn.Sequential(OrderedDict(m=source)), torch.from_numpy(x))
    converter.convert(exported, path := tmp_path / ("m.h5" if layout == "keras" else "m.npz"), layout=layout)
    if layout == "keras":
        import keras

        levels = [nn.LSTM(HIDDEN, return_sequences=True, name=f"m_{level}") for level in range(2)]
        stack = keras.Sequential([keras.Input(x.shape[1:]), *levels])
        stack.load_weights(path, by_name=True)
        found = stack(x)
    else:
        import mlx.core

        stack = nn.Module()
        stack.m = [nn.LSTM(INPUTS, HIDDEN), nn.LSTM(HIDDEN, HIDDEN)]
        stack.load_weights(str(path))
        found = stack.m[1](stack.m[0](mlx.core.array(x))[0])[0]
    assert_close(np.asarray(found), run(exported, x))

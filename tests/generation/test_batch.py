"""The batch size is free, unless the graph mixes that axis with another."""

import numpy as np
import pytest

from tests.generation.generated import generated, outputs
from tests.generation.graphs import Graph, assert_close, truth


def _class_token(g, x, rng):
    return g.Concat(rng.normal(size=(1, 1, 6)), g.Reshape(x, [1, 4, 6]), axis=1)


def _time_first(g, x, rng):
    rows = g.Reshape(g.Transpose(x, perm=[1, 0, 2]), [4, 6])
    return g.Transpose(g.Reshape(g.Gemm(rows, rng.normal(size=(6, 6))), [4, 1, 6]), perm=[1, 0, 2])


def _merged_heads(g, x, rng):
    heads = g.Reshape(g.Transpose(g.Reshape(x, [1, 4, 2, 3]), perm=[0, 2, 1, 3]), [2, 4, 3])
    return g.Reshape(g.MatMul(heads, g.Transpose(heads, perm=[0, 2, 1])), [1, -1])


def _assignment(g, x, rng):
    places = np.stack(np.meshgrid([0], [1, 2], indexing="ij"), -1)
    return g.ScatterND(x, places, g.Neg(g.Slice(x, [2], [4], [1])))


FREE = {
    "class token": _class_token,
    "time first": _time_first,
    "merged heads": _merged_heads,
    "assignment": _assignment,
    "lookup by sample": lambda g, x, rng: g.GatherND(x, np.array([[[0, 3], [0, 1]]])),
    "mean by the shape": lambda g, x, rng: g.Div(x, g.Cast(g.Size(x), to=1)),
}
MIXED = {
    "joined": lambda g, x, rng: g.Concat(x, x, axis=0),
    "summed": lambda g, x, rng: g.ReduceSum(x, keepdims=0),
    "lost": lambda g, x, rng: g.Reshape(x, [24]),
    "normalised": lambda g, x, rng: g.Softmax(g.Reshape(x, [4, 6]), axis=0),
    "crossed": lambda g, x, rng: g.Add(x, g.Transpose(g.ReduceMax(x, [1]), perm=[1, 0, 2])),
}


@pytest.mark.parametrize("name", [*FREE, *MIXED])
def test_samples_stay_apart(name, rng, tmp_path):
    g = Graph()
    model = g.model((FREE | MIXED)[name](g, g.input("x", [1, 4, 6]), rng))
    result, module = generated(model, tmp_path, "pytorch")
    assert result.batch_is_fixed == (name in MIXED)
    samples = rng.normal(size=(1 if name in MIXED else 3, 1, 4, 6)).astype("f4")
    wanted = [truth(model, [sample])[0] for sample in samples]
    got = outputs("pytorch", module["load"](), [samples[:, 0]])
    assert_close(got, wanted if name in MIXED else [np.concatenate(wanted)])


@pytest.mark.parametrize("flat", [[1, 24], [1, -1]])
def test_a_batch_that_is_declared_open_and_fixed_inside_is_freed(flat, rng, tmp_path):
    g = Graph()
    model = g.model(g.MatMul(g.Reshape(g.input("x", ["n", 4, 6]), flat), rng.normal(size=(24, 2))))
    samples = rng.normal(size=(3, 1, 4, 6)).astype("f4")
    got = outputs("pytorch", generated(model, tmp_path, "pytorch")[1]["load"](), [samples[:, 0]])
    assert_close(got, [np.concatenate([truth(model, [sample])[0] for sample in samples])])


def test_a_state_has_its_batch_on_another_axis(rng, tmp_path):
    g = Graph()
    x, state = g.input("x", [1, 5, 3]), g.input("state", [1, 1, 2])
    weights = rng.normal(size=(1, 6, 3)), rng.normal(size=(1, 6, 2))
    _, last = g.GRU(g.Transpose(x, perm=[1, 0, 2]), *weights, "", "", state, outputs=2, hidden_size=2)
    result, _ = generated(g.model(last), tmp_path, "pytorch")
    assert "state: float32 [1, batch, 2]" in result.source
    assert result.proved_shapes[-1] == {"x": (2, 5, 3), "state": (1, 2, 2)}

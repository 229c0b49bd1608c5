import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import converter
from converter.frameworks import adapt
from converter.proof.inputs import Feed

os.environ.setdefault("KERAS_BACKEND", "jax")


def built(model, *shape):
    live, arrays = adapt(model), {"x": np.ones(shape, "f4")}
    live.build(Feed(arrays, arrays))
    return live


def called(live, *shape):
    calls = []
    live.run({"x": np.ones(shape, "f4")}, calls.append)
    return [call.path for call in calls]


def forward(self, x):
    return self.norm(self.alpha(x) + self.zeta(x) + self.tied(x))


def build(layout, half=False):
    """Defined in an order that is neither alphabetical nor that of the calls."""

    def define(self, linear, norm):
        self.zeta = self.tied = linear()
        self.norm, self.alpha = norm(), linear()
        return self

    if layout == "pytorch":
        model = define(
            type("Net", (nn.Module,), {"forward": forward})(),
            lambda: nn.Linear(4, 4),
            lambda: nn.BatchNorm1d(4),
        )
        return model.bfloat16() if half else model
    if layout == "mlx":
        mlx, mx = pytest.importorskip("mlx.nn"), pytest.importorskip("mlx.core")
        model = define(
            type("Net", (mlx.Module,), {"__call__": forward})(),
            lambda: mlx.Linear(4, 4),
            lambda: mlx.BatchNorm(4),
        )
        model.set_dtype(mx.bfloat16 if half else mx.float32)
        return model
    dtype = "bfloat16" if half else "float32"
    if layout == "keras":
        keras = pytest.importorskip("keras")
        model = type("Net", (keras.Model,), {"call": forward})()
        return define(model, lambda: keras.layers.Dense(4, dtype=dtype), keras.layers.BatchNormalization)
    nnx = pytest.importorskip("flax.nnx")
    rngs, model = nnx.Rngs(0), type("Net", (nnx.Module,), {"__call__": forward})()
    model.dropout = nnx.Dropout(0.5, rngs=rngs)
    return define(
        model, lambda: nnx.Linear(4, 4, param_dtype=dtype, rngs=rngs), lambda: nnx.BatchNorm(4, rngs=rngs)
    )


every_layout = pytest.mark.parametrize("layout", ["pytorch", "keras", "flax", "mlx"])


def snapshot(live):
    return np.concatenate(
        [a.ravel().astype("f4") for path in live.survey.modules for a in live.weights_of(path)]
    )


@every_layout
def test_description_and_calls(layout):
    live = built(build(layout), 2, 4)
    target = live.describe()
    assert live.layout.name == target.layout == layout
    shared = "tied" if "tied" in target.modules else "zeta"
    assert [(path, module.kind) for path, module in target.modules.items()] == [
        (shared, "linear"),
        ("norm", "batch_norm"),
        ("alpha", "linear"),
    ]
    assert len([slot for slot in target.slots if not slot.optional]) == 8
    before = snapshot(live)
    assert called(live, 2, 4) == ["alpha", shared, shared, "norm"]
    assert np.array_equal(snapshot(live), before)
    assert getattr(live.model, "training", True)
    with pytest.raises(converter.ConfigError, match=r"Net cannot be run on x \[2, 5\]"):
        called(live, 2, 5)


@every_layout
@pytest.mark.parametrize("half", [False, True])
def test_assign_copies_and_keeps_types(layout, half):
    live = built(build(layout, half), 2, 4)
    slots = live.describe().slots
    arrays = {slot.key: np.full(slot.shape, 0.5, "f4") for slot in slots if not slot.optional}
    live.assign(arrays)
    for array in arrays.values():
        array[...] = 9
    assert (snapshot(live) == 0.5).all()
    assert adapt(live.model).describe().slots == slots
    assert slots[0].dtype == ("bfloat16" if half else "float32")
    (output,) = live.run({"x": np.ones((2, 4), "f4")}).values()
    assert np.allclose(output.astype("f4"), 7 / 0.5**0.5 * 0.5 + 0.5, rtol=1e-2)


@every_layout
def test_assign_is_all_or_nothing(layout, monkeypatch):
    live = built(build(layout), 2, 4)
    slots = live.describe().slots
    before, good = snapshot(live), {slot.key: np.full(slot.shape, 3, "f4") for slot in slots[:2]}
    with pytest.raises(converter.ConversionError, match=r"cannot take float32\[9\]\n.*no parameter 'extra'"):
        live.assign({**good, slots[2].key: np.ones(9, "f4"), "extra": np.ones(1, "f4")})
    write = live._write

    def interrupted(handles, values):
        monkeypatch.undo()
        write(handles[:1], [next(iter(values))])
        raise KeyboardInterrupt

    monkeypatch.setattr(live, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        live.assign(good)
    assert np.array_equal(snapshot(live), before)


def test_overflow_is_refused_and_buffers_are_optional():
    model = nn.BatchNorm1d(1).half()
    model = nn.Sequential(model)
    model.register_buffer("table", torch.ones(2))
    live = adapt(model)
    slots = live.describe().slots
    assert [slot.key for slot in slots] == list(model.state_dict())
    assert [slot.key for slot in slots if slot.optional] == ["table", "0.num_batches_tracked"]
    with pytest.raises(converter.ConversionError, match="too large for float16"):
        live.assign({"0.weight": np.array([1e6], "f4")})


def test_keras_recurrent_and_attention_names():
    keras = pytest.importorskip("keras")
    layers, x = keras.layers, keras.Input((5, 4))
    y = layers.Bidirectional(layers.LSTM(2), name="both")(layers.GRU(4, return_sequences=True, name="gru")(x))
    z = layers.MultiHeadAttention(2, 2, name="attention")(x, layers.GroupNormalization(-1, name="each")(x))
    live = adapt(keras.Model(x, [y, z]))
    target = live.describe()
    names = {slot.name for slot in target.slots}
    assert {"gru.kernel", "both.backward.recurrent_kernel", "attention.query_dense.kernel"} <= names
    kinds = {path: module.kind for path, module in target.modules.items()}
    assert (kinds["both"], kinds["each"], kinds["attention.key_dense"]) == ("lstm", "instance_norm", "linear")
    assert set(called(live, 1, 5, 4)) == set(kinds)


def test_an_nnx_cell_is_one_module():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Sequential(nnx.RNN(nnx.OptimizedLSTMCell(4, 3, rngs=nnx.Rngs(0))))
    live = adapt(model)
    target = live.describe()
    assert {path: (m.kind, m.variant) for path, m in target.modules.items()} == {
        "layers.0.cell": ("lstm", "optimized")
    }
    assert set(called(live, 1, 5, 4)) == {"layers.0.cell"}


def test_other_objects_are_refused_without_importing_a_framework():
    code = (
        "import sys, converter; from converter.frameworks import adapt\n"
        "try: adapt({})\n"
        "except converter.ConfigError: print({'torch', 'keras', 'jax', 'mlx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

"""What tracers and `--like` ask of a live model, on every framework and backend."""

import importlib.util
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import converter
from converter.frameworks import adapt
from converter.proof.inputs import Feed
from converter.tensor import DTYPES, Streamed
from tests.proof.ports import exported
from tests.proof.test_live import build, built, every_layout, snapshot

ONES = {"x": np.ones((2, 4), "f4")}


def linen_model():
    linen = pytest.importorskip("flax.linen")

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.BatchNorm(use_running_average=not train)(linen.Dense(4)(x))
            return linen.Dense(3)(linen.Dropout(0.5, deterministic=not train)(x))

    return Net()


@every_layout
def test_a_loan_is_undone_unless_it_is_kept_and_the_block_succeeds(layout):
    live = built(build(layout), 2, 4)
    key, before = next(iter(live.survey.parameters)), snapshot(live)
    arrays = {key: np.full((4, 4), 2, "f4")}
    with live.borrowing(arrays):
        assert (live.value(key) == 2).all()
    with pytest.raises(ZeroDivisionError), live.borrowing(arrays) as loan:
        loan.keep()
        raise ZeroDivisionError
    assert np.array_equal(snapshot(live), before)
    with live.borrowing(arrays) as loan:
        loan.keep()
    live.value(key)[...] = 5
    assert (live.value(key) == 2).all()


@every_layout
def test_a_half_model_gives_float32_values_and_refuses_overflow_part_way(layout):
    live = built(build(layout, half=True), 2, 4)
    (first, second, *_), before = live.survey.parameters, snapshot(live)
    assert live.value(first).dtype == np.float32
    with pytest.raises(converter.ConversionError, match="too large for bfloat16"):
        live.assign({first: np.ones((4, 4)), second: np.full(live.value(second).shape, 1e39)})
    assert np.array_equal(snapshot(live), before)


def test_a_lazy_tensor_is_in_memory_once():
    live = adapt(nn.Linear(1000, 1000))
    rows = [lambda at=at: np.full(1000, at, "f4") for at in range(1000)]
    tracemalloc.start()
    live.assign({"weight": Streamed((1000, 1000), DTYPES["float32"], lambda: rows)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    assert live.model.weight[:, 7].tolist() == list(range(1000))


@pytest.mark.parametrize("layout", ["flax", "keras", "linen"])
def test_a_state_stands_in_for_the_parameters_under_a_jax_trace(layout):
    jax = pytest.importorskip("jax")
    live = built(linen_model() if layout == "linen" else build(layout), 2, 4)
    (before,) = live.run(ONES).values()
    state = {key: live.value(key) + 0.5 for key in live.survey.parameters}
    with live.inference():
        traced = jax.jit(live.call)(live.to_tensors(ONES), state)
    assert np.array_equal(live.run(ONES)[""], before)
    live.assign(state)
    assert np.allclose(traced, live.run(ONES)[""], rtol=1e-5)


def test_a_linen_module_is_verified_from_a_file_but_not_filled(tmp_path):
    source = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    source(torch.randn(9, 4))
    path = exported(tmp_path / "m.onnx", source, torch.ones(2, 4))
    state = {key: value.numpy() for key, value in source.state_dict().items()}
    names = {"params.Dense_0": "0", "params.BatchNorm_0": "1", "params.Dense_1": "2"}
    arrays = {f"batch_stats.BatchNorm_0.{name}": state[f"1.running_{name}"] for name in ("mean", "var")}
    for own, index in names.items():
        arrays[f"{own}.{'scale' if index == '1' else 'kernel'}"] = state[f"{index}.weight"].T
        arrays[f"{own}.bias"] = state[f"{index}.bias"]
    np.savez(tmp_path / "right.npz", **arrays)
    assert converter.verify(path, linen_model(), tmp_path / "right.npz")
    np.savez(tmp_path / "wrong.npz", **arrays | {"params.Dense_1.bias": np.ones(3, "f4")})
    assert converter.verify(path, linen_model(), tmp_path / "wrong.npz").divergence.path == "Dense_1"
    with pytest.raises(converter.ConfigError, match=r"linen.*like="):
        converter.load_into(linen_model(), path)


def nested_keras():
    keras = pytest.importorskip("keras")
    layers, shared = keras.layers, keras.layers.Dense(4, name="shared")

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            inner = [layers.BatchNormalization(), layers.Dense(4), shared]
            self.inner, self.shared = keras.Sequential(inner, name="inner"), shared
            self.both = layers.Bidirectional(layers.GRU(2), name="both")
            self.gain = self.add_weight((4,), name="gain")

        def call(self, x):
            return self.both(self.shared(self.inner(x))[:, None]) * self.gain

    return built(Net(), 2, 4)


@pytest.mark.parametrize("name", ["w.weights.h5", "w.h5"])
def test_keras_loads_a_file_with_these_keys(name, tmp_path, rng):
    import h5py

    from converter.frameworks import layout_named

    live, path = nested_keras(), tmp_path / name
    live.model.compile("adam", "mse")
    values = {key: rng.random(p.slot.shape, "f4") for key, p in live.survey.parameters.items()}
    keys = live.file_keys(name)
    with h5py.File(path, "w") as file:
        file.update({stored: values[key] for stored, key in keys.items()})
        for group, attributes in layout_named("keras").group_attributes(keys).items():
            (file[group] if group else file).attrs.update(attributes)
    other = nested_keras()
    other.model.load_weights(path)
    assert len(values) == 15
    for value, key in zip(values.values(), other.survey.parameters, strict=True):
        assert np.array_equal(other.value(key), value)


def test_a_tied_pytorch_parameter_has_every_name():
    model = build("pytorch")
    keys = adapt(model).file_keys("w.safetensors")
    assert list(keys) == list(model.state_dict())
    assert keys["tied.weight"] == keys["zeta.weight"]


def exercise_keras(path):
    """Runs in a process of its own, because Keras keeps its first backend."""
    import keras

    for dtype in ("float32", "bfloat16"):
        model = keras.Sequential([keras.layers.Conv1D(3, 2, name="conv", dtype=dtype)])
        assert converter.verify(path, model).divergence.path == "conv"
        live, (kernel, bias) = adapt(model), (t.numpy() for t in converter.load(path).weights.values())
        with live.borrowing({"conv.kernel": kernel.transpose(2, 1, 0), "conv.bias": bias}):
            assert converter.verify(path, model)
            assert live.value("conv.bias").dtype == np.float32
        assert not live.value("conv.bias").any()
        assert model.weights[0].dtype == dtype
        assert list(live.file_keys(None)) == ["layers/conv1d/vars/0", "layers/conv1d/vars/1"]
    live = adapt(keras.layers.Lambda(lambda x: keras.random.normal(x.shape)))
    live.build(Feed(ONES, ONES, is_noisy=True))
    assert np.array_equal(live.run(ONES)[""], live.run(ONES)[""])


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_keras_on_its_other_backends(backend, tmp_path):
    if not (importlib.util.find_spec(backend) and importlib.util.find_spec("keras")):
        pytest.skip(f"needs Keras and {backend}")
    path = exported(tmp_path / "m.onnx", nn.Conv1d(2, 3, 2), torch.ones(1, 2, 9))
    code = f"from tests.proof.test_adapters import exercise_keras; exercise_keras({str(path)!r})"
    environment = os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_a_gpu_is_asked_for_full_precision_only_during_a_run(monkeypatch):
    from converter.frameworks.pytorch.precision import full_precision

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        with full_precision():
            assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32

"""Weights that onnxruntime's own quantisers made."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import converter
from converter import ConversionError, MatchError
from tests.graph.test_codes import conv_with_late_bias
from tests.layers.graphs import Graph, assert_close, export, randomised, run
from tests.proof.ports import from_text
from tests.refitting.helpers import assert_computes, ported, refitted, state_of, stored, tuned
from tests.support.ports import Net

X = torch.randn(1, 3, 64, generator=torch.Generator().manual_seed(0))
INT8, UINT8 = quantization.QuantType.QInt8, quantization.QuantType.QUInt8


def build():
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 16))


def dynamic(**options):
    return lambda source, path: quantization.quantize_dynamic(source, path, **options)


def blocks(**options):
    def quantise(source, path):
        module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
        quantiser = module.MatMulNBitsQuantizer(source, block_size=16, **options)
        quantiser.process()
        onnx.save(quantiser.model.model, path)

    return quantise


def bitsandbytes(source, path):
    module = pytest.importorskip("onnxruntime.quantization.matmul_bnb4_quantizer")
    quantiser = module.MatMulBnb4Quantizer(source, 1, 16)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


QUANTISERS = {
    "int8": dynamic(weight_type=INT8),
    "uint8": dynamic(weight_type=UINT8),
    "int8 by channel": dynamic(weight_type=INT8, per_channel=True),
    "uint8 by channel": dynamic(weight_type=UINT8, per_channel=True),
    "7 bits": dynamic(weight_type=INT8, reduce_range=True),
    "4 bits": blocks(is_symmetric=True),
    "4 bits with zero points": blocks(is_symmetric=False),
    "4 bits as QDQ": blocks(is_symmetric=True, quant_format=quantization.QuantFormat.QDQ),
    "nf4": bitsandbytes,
}


@pytest.mark.parametrize("scheme", QUANTISERS)
@pytest.mark.parametrize("route", ["live", "layout"])
def test_it_is_as_good_as_the_quantisers_own_result(scheme, route, tmp_path):
    def quantised(model, name):
        QUANTISERS[scheme](onnx.load_from_string(export(model, X)), tmp_path / name)
        return tmp_path / name

    source = quantised(model := randomised(build()), "model.onnx")
    own = ported(source, layout="pytorch")
    assert refitted(source, own, tmp_path, layout="pytorch")[1].read_bytes() == source.read_bytes()
    tuned(model)[0].weight.data *= 3
    weights, options = (model, {}) if route == "live" else (state_of(model), {"layout": "pytorch"})
    result, path = refitted(source, weights, tmp_path, **options)
    assert "Quantised 2 weights again" in str(result)
    theirs = quantised(model, "theirs.onnx")
    forms = [{name: (a.dtype, a.shape) for name, a in stored(each).items()} for each in (source, path)]
    assert forms[0] == forms[1]
    wanted = state_of(model)
    for key in ("0.weight", "2.weight"):
        ours, best = (ported(each, layout="pytorch")[key] - wanted[key] for each in (path, theirs))
        assert ours.std() <= 1.1 * best.std()
        assert (
            np.abs(ours).max() / np.abs(wanted[key]).max() <= max(result.quantisation_errors.values()) * 1.001
        )
    ours, best = (run(each, X.numpy()) - model(X).detach().numpy() for each in (path, theirs))
    assert ours.std() <= 2 * best.std()
    if scheme == "7 bits":
        assert max(np.abs(a).max() for a in stored(path).values() if a.dtype == np.int8) == 64


def test_a_tie_whose_copies_were_quantised_apart(tmp_path):
    model, tokens = (
        randomised(Net(lambda m, x: m.words(x) @ m.words.weight.T, words=nn.Embedding(40, 16))),
        torch.arange(9)[None],
    )
    QUANTISERS["int8"](onnx.load_from_string(export(model, tokens)), source := tmp_path / "model.onnx")
    tuned(model).words.weight.data.neg_()
    result, path = refitted(source, model, tmp_path)
    assert_computes(path, model, tokens, tolerance=0.03)
    assert result.proved


def test_floats_that_the_graph_quantises(rng, tmp_path):
    graph = Graph(2, 8)
    factors = graph.constant(np.float32(0.02)), graph.constant(np.int8(0))
    codes = graph.node("QuantizeLinear", graph.weight("w", 8, 4), *factors)
    graph.node("MatMul", "x", graph.node("DequantizeLinear", codes, *factors))
    weight = 10 * rng.standard_normal((8, 4), np.float32)
    with pytest.raises(MatchError):
        refitted(graph.bytes(), {"w": weight}, tmp_path)
    path = refitted(graph.bytes(), {"w": weight}, tmp_path, dequantize=True)[1]
    assert_close(run(path, graph.x), graph.x @ weight, 0.02)


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_calibrated_activations_are_refused(form, tmp_path):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": X.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    source, model = tmp_path / "model.onnx", randomised(build())
    floats = onnx.load_from_string(export(model, X, input_names=["x"]))
    quantization.quantize_static(floats, source, Reader(), quant_format=form)
    assert refitted(source, ported(source), tmp_path)[1].read_bytes() == source.read_bytes()
    for weights, options in ((tuned(model), {}), (state_of(model), {"layout": "pytorch"})):
        with pytest.raises(ConversionError, match=r"x_scale.*stale"):
            refitted(source, weights, tmp_path, **options)


def refitted_with_larger_weights(source, tmp_path):
    """The new file, and the weights that it should hold."""
    plan = converter.convert(source, layout="pytorch", dry_run=True).plan
    weights = {key: 3 * tensor.numpy() for key, tensor in plan.tensors.items()}
    np.savez(tmp_path / "tuned.npz", **weights)
    converter.refit(source, tmp_path / "tuned.npz", tmp_path / "new.onnx", layout="pytorch")
    return tmp_path / "new.onnx", weights


def test_a_bias_that_is_quantised_as_the_model_runs_follows_the_new_scale(rng, tmp_path):
    (old := tmp_path / "old.onnx").write_bytes(conv_with_late_bias("w_scale"))
    new, _ = refitted_with_larger_weights(old, tmp_path)
    x = rng.normal(size=(1, 3, 6, 6)).astype("float32")
    assert_close(run(new.read_bytes(), x), 3 * run(old.read_bytes(), x), 1e-2)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm_gets_new_scales(per_channel, tmp_path):
    graph = Graph(3, 2, 5)
    weights = graph.weight("rnn.W", 2, 16, 5), graph.weight("R", 2, 16, 4), graph.weight("B", 2, 32)
    graph.node("LSTM", "x", *weights, hidden_size=4, direction="bidirectional")
    dynamic(per_channel=per_channel)(graph.proto(), tmp_path / "q.onnx")
    new, wanted = refitted_with_larger_weights(tmp_path / "q.onnx", tmp_path)
    found = converter.convert(new, layout="pytorch", dry_run=True).plan.tensors
    for key, array in wanted.items():
        assert_close(found[key].numpy(), array, 1e-2)


@pytest.mark.parametrize(("change", "is_lost"), [(1e-4, True), (0.5, False)])
def test_tuning_that_rounding_loses_is_reported(change, is_lost, rng, tmp_path):
    source = conv_with_late_bias("w_scale")
    tensors = converter.convert(source, layout="pytorch", dry_run=True).plan.tensors
    weights = {key: t.numpy() + np.float32(rng.normal(0, change, t.shape)) for key, t in tensors.items()}
    np.savez(tmp_path / "tuned.npz", **weights)
    result = converter.refit(source, tmp_path / "tuned.npz", tmp_path / "new.onnx", layout="pytorch")
    assert result.rounded_away == ["w"] * is_lost
    assert ("loses much of your tuning" in str(result)) == is_lost


def test_all_who_read_a_tables_codes_get_its_new_scale(rng, tmp_path):
    text = """g (int64[2, 3] x) => (float[3, 2, 4] y) {
        rows = Gather(table, x)
        first = DequantizeLinear(rows, scale, zero)
        turned = Transpose<perm = [1, 0, 2]>(rows)
        second = DequantizeLinear(turned, scale, zero)
        moved = Transpose<perm = [1, 0, 2]>(first)
        y = Add(moved, second)
    }"""
    table = rng.integers(0, 256, (7, 4), np.uint8)
    old = bytes(from_text(text, table=table, scale=np.float32(0.1), zero=np.uint8(120)).data)
    new, _ = refitted_with_larger_weights(old, tmp_path)
    x = np.arange(6).reshape(2, 3)
    assert_close(run(new.read_bytes(), x), 3 * run(old, x), 1e-2)

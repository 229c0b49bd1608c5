"""Quantised weights come back as the floats that were quantised, to within a step."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization as ort

import converter
from converter.errors import ConversionError
from tests.layers.graphs import Graph, arrays, assert_close, plan, run, session


class Samples(ort.CalibrationDataReader):
    def __init__(self, x):
        self.left = iter([{"x": x}])

    def get_next(self):
        return next(self.left, None)


def network():
    graph = Graph(2, 2, 4, 5, opset=21)
    y = graph.node("Flatten", graph.node("Relu", graph.conv("x", "conv", 3, 2, 2, 2)))
    y = graph.node("MatMul", graph.gemm(y, "fc", 8, 36), graph.weight("out.weight", 8, 8))
    graph.node("Add", y, graph.weight("out.bias", 8))
    return graph


def static(**options):
    return lambda graph, path: ort.quantize_static(graph.proto(), path, Samples(graph.x), **options)


def dynamic(**options):
    return lambda graph, path: ort.quantize_dynamic(graph.proto(), path, **options)


def optimised(quantise):
    def both(graph, path):
        quantise(graph, path)
        session(path.read_bytes(), optimise_into=path)

    return both


OPERATORS, UNSIGNED = ort.QuantFormat.QOperator, ort.QuantType.QUInt8
QUANTISERS = {
    "qdq": static(),
    "qdq per channel": static(per_channel=True),
    "qdq 16-bit": static(weight_type=ort.QuantType.QUInt16, activation_type=ort.QuantType.QUInt16),
    "qdq with float weights": static(extra_options={"AddQDQPairToWeight": True}),
    "qdq optimised": optimised(static(activation_type=UNSIGNED)),
    "operators": static(quant_format=OPERATORS, activation_type=UNSIGNED, weight_type=UNSIGNED),
    "operators per channel": static(quant_format=OPERATORS, activation_type=UNSIGNED, per_channel=True),
    "dynamic": dynamic(weight_type=UNSIGNED),
    "dynamic per channel": dynamic(per_channel=True),
    "dynamic optimised": optimised(dynamic(weight_type=UNSIGNED)),
}


def assert_same_weights(path, graph, layout, tolerance=0.01):
    found, expected = arrays(plan(path, layout)), arrays(graph.plan(layout))
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], tolerance * (3 if "bias" in name else 1))


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_onnxruntimes_quantisers(quantiser, tmp_path):
    graph, path = network(), tmp_path / "q.onnx"
    QUANTISERS[quantiser](graph, path)
    assert_same_weights(path, graph, "pytorch")
    assert_same_weights(path, graph, "keras")
    plain = arrays(plan(path, None, dequantize=True))
    for name in ("conv.weight", "out.weight"):
        (found,) = (array for key, array in plain.items() if key.startswith(name) and array.ndim > 1)
        assert_close(found, graph.arrays[name], 0.01)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_lstm_and_embedding(per_channel, tmp_path):
    graph = Graph(3, 2)
    y = graph.node("Gather", graph.weight("table.weight", 7, 5), "x")
    weights = graph.weight("rnn.W", 2, 16, 5), graph.weight("R", 2, 16, 4), graph.weight("B", 2, 32)
    graph.node("LSTM", y, *weights, hidden_size=4, direction="bidirectional")
    graph.x = np.zeros((3, 2), "int64")
    dynamic(per_channel=per_channel)(graph, tmp_path / "q.onnx")
    assert "DynamicQuantizeLSTM" in converter.load(tmp_path / "q.onnx").op_counts
    assert_same_weights(tmp_path / "q.onnx", graph, "pytorch")


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("bits", "form"), [(2, "QOperator"), (4, "QOperator"), (8, "QOperator"), (4, "QDQ")])
def test_blocks(bits, form, symmetric):
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    graph = Graph(40, 40, opset=21)
    graph.node("MatMul", "x", graph.weight("m.weight", 40, 6))
    config = nbits.DefaultWeightOnlyQuantConfig(16, symmetric, quant_format=ort.QuantFormat[form], bits=bits)
    quantiser = nbits.MatMulNBitsQuantizer(graph.proto(), bits=bits, algo_config=config)
    quantiser.process()
    model = quantiser.model.model.SerializeToString()
    expected = run(model, np.eye(40, dtype="float32"))
    assert_close(arrays(plan(model))["m.weight"], expected.T)
    assert_close(arrays(plan(model, "flax"))["m.kernel"], expected)
    (plain,) = arrays(plan(model, None, dequantize=True)).values()
    assert_close(plain, expected if form == "QDQ" else expected.T)


@pytest.mark.parametrize("symmetric", [False, True])
def test_block_quantised_embedding(symmetric):
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    graph = Graph(5, opset=21)
    graph.x = np.arange(5)
    graph.node("Gather", graph.weight("m.weight", 5, 48), "x")
    quantiser = nbits.MatMulNBitsQuantizer(graph.proto(), 4, 16, symmetric, op_types_to_quantize=("Gather",))
    quantiser.process()
    model = quantiser.model.model.SerializeToString()
    assert_close(arrays(plan(model))["m.weight"], run(model, graph.x))


@pytest.mark.parametrize(
    ("codes", "scale_shape", "attributes"),
    [
        (TensorProto.INT8, (6,), {}),
        (TensorProto.UINT8, (5,), {"axis": -2}),
        (TensorProto.INT4, (3, 6), {"axis": 0, "block_size": 2}),
        (TensorProto.UINT4, (5, 2), {"axis": 1, "block_size": 4}),
        (TensorProto.INT8, (1, 6), {"axis": 0, "block_size": 8}),
        (TensorProto.FLOAT8E4M3FN, (), {}),
    ],
)
def test_dequantize_linear(codes, scale_shape, attributes):
    graph, dtype = Graph(5, 5, opset=21), helper.tensor_dtype_to_np_dtype(codes)
    graph.x = np.eye(5, dtype="float32")
    stored = graph.constant(graph.random.integers(0, 8, (5, 6)).astype(dtype), "m.weight")
    zero = graph.random.integers(0, 8 if scale_shape else 1, scale_shape).astype(dtype)
    weight = graph.node("DequantizeLinear", stored, graph.weight("s", *scale_shape), zero, **attributes)
    graph.node("MatMul", "x", weight)
    assert_close(arrays(graph.plan())["m.weight"], graph.run().T)
    assert_close(arrays(graph.plan(None, dequantize=True))["m.weight"], graph.run())


def test_a_weight_that_is_rearranged_before_it_is_dequantised():
    graph = Graph(2, 3)
    codes = graph.constant(np.arange(12, dtype="int8").reshape(4, 3), "m.weight")
    graph.node("MatMul", "x", graph.node("DequantizeLinear", graph.node("Transpose", codes), np.float32(0.5)))
    for layout in ("pytorch", None):
        assert_close(arrays(graph.plan(layout, dequantize=True))["m.weight"], graph.arrays[codes] / 2)


@pytest.mark.parametrize("layout", ["pytorch", None])
def test_what_cannot_be_dequantised_is_refused(layout):
    graph = Graph(2, 3)
    codes = graph.constant(np.ones((3, 4), "int8"), "m.weight")
    graph.node("MatMul", "x", graph.node("DequantizeLinear", codes, graph.weight("s", 5)))
    graph.node("MatMulBnb4", "x", codes, "s", domain="com.microsoft")
    with pytest.raises(ConversionError, match=r"(?s)DequantizeLinear.*'m.weight'.*MatMulBnb4"):
        graph.plan(layout, dequantize=True)


@pytest.mark.parametrize("layout", ["pytorch", "flax"])
@pytest.mark.parametrize("packed", [False, True])
def test_memory_is_bounded(layout, packed, tmp_path):
    size, graph = 4096, Graph(1, 4096)
    if packed:
        codes = graph.random.integers(0, 256, (size, size // 64, 32), "uint8")
        scales = graph.weight("s", size, size // 64)
        graph.node("MatMulNBits", "x", codes, scales, K=size, N=size, block_size=64, domain="com.microsoft")
    else:
        codes = graph.random.integers(0, 256, (size, size), "uint8")
        graph.node("MatMul", "x", graph.node("DequantizeLinear", codes, graph.weight("s", size)))
    onnx.save(graph.proto(), tmp_path / "q.onnx")
    (tensor,) = plan(tmp_path / "q.onnx", layout).tensors.values()
    tracemalloc.start()
    written = sum(map(len, tensor.blocks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert written == 4 * size * size
    assert peak < written / 3
    assert_close(graph.x @ (tensor.numpy().T if layout == "pytorch" else tensor.numpy()), graph.run(), 1e-4)

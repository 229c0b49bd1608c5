"""Quantised operators become float ones, and a code never leaves as a weight."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest

import converter
from converter.errors import ConversionError
from converter.graph import tied_copies
from converter.tensor import quantised, steps
from converter.tensor.quantised import quantisation_step
from tests.graph.running import (
    Fed,
    assert_rewritten,
    before,
    codes,
    fed,
    graph_of,
    noise,
    one_op,
    types_in,
)
from tests.layers.graphs import Graph, arrays, assert_close, plan, session
from tests.layers.test_quantised import QUANTISERS, UNSIGNED, dynamic, network, static

IN, OUT = (np.float32(0.02), np.uint8(120)), (np.float32(0.1), np.uint8(128))
SMALL = np.float32(0.005), np.uint8(130)
MAP = Fed(codes(1, 4, 4, 3))
ON_CODES = {
    "conv": one_op(
        "QLinearConv", MAP, *IN, codes(2, 4, 2, 2), *SMALL, *OUT, np.int32([900, -500]), domain=""
    ),
    "conv with its channels last": one_op(
        "QLinearConv", MAP, *IN, codes(2, 3, 2, 2), *SMALL, *OUT, channels_last=1
    ),
    "weight first": one_op("QLinearMatMul", codes(5, 4), *SMALL, Fed(codes(4, 3)), *IN, *OUT, domain=""),
    "gemm": one_op(
        "QGemm",
        Fed(codes(2, 4)),
        *IN,
        codes(3, 4),
        *SMALL,
        np.int32([900, 0, -500]),
        *OUT,
        transB=1,
        alpha=0.5,
    ),
    "add": one_op("QLinearAdd", codes(3), *SMALL, MAP, *IN, *OUT),
    "multiply": one_op("QLinearMul", MAP, *IN, MAP, *IN, *OUT),
    "concat": one_op("QLinearConcat", *OUT, codes(1, 1, 4, 3), *SMALL, MAP, *IN, axis=1),
    "where": one_op("QLinearWhere", Fed(codes(3) > 128), MAP, *IN, codes(3), *SMALL, *OUT),
    "pool": one_op("QLinearAveragePool", MAP, *IN, *IN, kernel_shape=[2, 2], channels_last=1),
    "global pool": one_op("QLinearGlobalAveragePool", MAP, *IN, *IN, channels_last=1),
    "max pool": one_op("NhwcMaxPool", MAP, kernel_shape=[2, 2]),
    "leaky relu": one_op("QLinearLeakyRelu", MAP, *IN, *IN, alpha=0.3),
    "sigmoid": one_op("QLinearSigmoid", MAP, *IN, *SMALL),
    "softmax": one_op("QLinearSoftmax", MAP, *IN, np.float32(1 / 256), np.uint8(0), axis=2, opset=13),
    "old softmax": one_op("QLinearSoftmax", MAP, *IN, np.float32(1 / 256), np.uint8(0), axis=2, opset=11),
}


@pytest.mark.parametrize("name", ON_CODES)
def test_operators_between_codes(name):
    model, feed = ON_CODES[name]
    if "softmax" in name:
        proto = onnx.load_from_string(model)
        proto.graph.node[0].attribute.append(
            onnx.helper.make_attribute("opset", proto.opset_import[0].version)
        )
        model = proto.SerializeToString()
    assert_rewritten(model, feed, tolerance=2.5 / before(model, feed)[0].max())
    assert not any(value.holds_codes for op in graph_of(model).ops for value in op.inputs)


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_onnxruntimes_quantisers(quantiser, tmp_path):
    graph, path = network(), tmp_path / "q.onnx"
    QUANTISERS[quantiser](graph, path)
    assert_rewritten(path, {"x": graph.x}, tolerance=0.05)
    assert not graph_of(path).is_exact
    assert graph_of(graph.bytes()).is_exact
    assert types_in(path).count("Relu") == 1
    assert not [name for name in types_in(path) if "uantize" in name]


@pytest.mark.parametrize("activation", [("Relu",), ("Clip", np.float32(0), np.float32(6))])
def test_a_clamp_that_stands_for_an_activation(activation, tmp_path):
    graph, path = Graph(4, 2, 5, 5), tmp_path / "q.onnx"
    graph.x = abs(graph.x) * 5
    y = graph.node(activation[0], graph.conv("x", "conv", 3, 2, 2, 2), *activation[1:])
    graph.batch_norm(y, "norm", 3)
    static(activation_type=UNSIGNED)(graph, path)
    assert activation[0] not in converter.load(path).op_counts
    assert types_in(path)[:3] == ["Conv", activation[0], "BatchNormalization"]
    assert_rewritten(path, {"x": graph.x}, tolerance=0.05)
    assert "norm.running_mean" in plan(path, fold_batchnorm=True).entries


def test_the_layer_after_a_channels_last_conv(tmp_path):
    graph, path = Graph(1, 16, 5, 5), tmp_path / "q.onnx"
    graph.gemm(graph.node("Flatten", graph.node("Relu", graph.conv("x", "conv", 16, 16, 2, 2))), "fc", 3, 256)
    static(activation_type=UNSIGNED)(graph, path)
    session(path.read_bytes(), path, "ALL")
    if not any(node.attributes.get("channels_last") for node in converter.load(path).nodes):
        pytest.skip("onnxruntime keeps the channels first on this CPU")
    for layout, key in (("pytorch", "fc.weight"), ("keras", "fc/kernel")):
        assert_close(arrays(plan(path, layout))[key], arrays(graph.plan(layout))[key], 0.01)


def lookup():
    graph = Graph(2, 3)
    graph.x = np.int64([[0, 6, 2], [5, 5, 1]])
    return graph, graph.constant(codes(7, 4), "table.weight")


MOVES = {
    "transpose": lambda g, y: g.node("Transpose", y, perm=[0, 2, 1]),
    "reshape and slice": lambda g, y: g.node("Slice", g.node("Reshape", y, [6, 4]), [1], [5]),
    "concat with itself": lambda g, y: g.node("Concat", y, y, axis=1),
    "pad": lambda g, y: g.node("Pad", y, [0, 1, 0, 0, 0, 0]),
    "reshape to its own shape": lambda g, y: g.node("Reshape", y, g.node("Shape", y)),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_table_that_is_dequantised_far_behind_its_lookup(move):
    graph, table = lookup()
    graph.node("DequantizeLinear", MOVES[move](graph, graph.node("Gather", table, "x")), *IN)
    assert_rewritten(graph.bytes(), {"x": graph.x})
    assert graph_of(graph.bytes()).is_exact
    for layout in ("pytorch", None):
        (found,) = (a for a in arrays(graph.plan(layout, dequantize=True)).values() if a.ndim == 2)
        assert_close(found, (graph.arrays[table] - 120.0) * 0.02)


def test_a_table_with_a_scale_for_each_column():
    graph, table = lookup()
    graph.node("DequantizeLinear", graph.node("Gather", table, "x"), graph.weight("s", 4), axis=2)
    assert_rewritten(graph.bytes(), {"x": graph.x})
    assert_close(*arrays(graph.plan()).values(), graph.arrays[table] * graph.arrays["s"])


def test_a_table_that_is_dequantised_by_arithmetic():
    graph, table = lookup()
    rows = graph.node("Cast", graph.node("Gather", table, "x"), to=1)
    graph.node(
        "Mul", graph.node("Sub", rows, np.float32(120)), graph.node("Gather", graph.weight("s", 7, 1), "x")
    )
    assert_rewritten(graph.bytes(), {"x": graph.x})
    assert_close(*arrays(graph.plan()).values(), (graph.arrays[table] - 120.0) * graph.arrays["s"])


def test_a_matrix_that_is_scaled_after_its_product():
    graph = Graph(2, 4)
    weight = graph.node("Cast", graph.constant(codes(4, 3, dtype="int8"), "m.weight"), to=1)
    graph.node("Mul", graph.node("MatMul", "x", weight), graph.weight("s", 3))
    assert_rewritten(graph.bytes(), {"x": graph.x})
    assert_close(graph.x @ arrays(graph.plan())["m.weight"].T, graph.run())


def test_codes_whose_scale_is_out_of_reach_are_refused():
    graph, table = lookup()
    rows = graph.node("Gather", table, "x")
    graph.node("DequantizeLinear", rows, graph.weight("s", 3), axis=1)
    with pytest.raises(ConversionError, match=r"'table\.weight' cannot be dequantised"):
        graph.plan()
    graph.nodes.pop()
    graph.node("Tanh", graph.node("Cast", rows, to=1))
    with pytest.raises(ConversionError, match=r"'table\.weight' holds quantised codes"):
        graph.plan()
    assert graph.plan(config={"layers": {table: "mine"}}).tensors["mine"].dtype == "uint8"


def test_a_mask_of_bytes_is_no_code():
    graph = Graph(3, 3)
    graph.node("Mul", "x", graph.node("Cast", graph.constant(np.tri(3, dtype="uint8"), "mask"), to=1))
    assert list(graph.plan().entries) == ["mask"]


@pytest.mark.parametrize("op_type", ["MatMulPacked", "GatherPacked", "MatMulFpQ4", "QMoE"])
def test_other_packed_operators_are_refused(op_type):
    model, _ = one_op(op_type, fed(2, 32), codes(4, 18))
    for layout in ("pytorch", None):
        with pytest.raises(ConversionError, match=rf"\({op_type}\): 'in1' cannot be dequantised"):
            plan(model, layout, dequantize=True)


def test_an_integer_product_with_its_weight_first():
    graph = Graph(4, 3)
    graph.nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]))
    weight = graph.constant(codes(5, 4), "m.weight")
    product = graph.node("Cast", graph.node("MatMulInteger", weight, "q", SMALL[1], "zero"), to=1)
    graph.node("Mul", product, graph.node("Mul", "scale", SMALL[0]))
    assert_rewritten(graph.bytes(), {"x": graph.x}, tolerance=0.02)
    assert_close(arrays(graph.plan())["m.weight"], (graph.arrays[weight] - 130.0) * 0.005)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("between", ["Tanh", None])
def test_a_tied_weight_that_was_quantised_twice(is_tied, between, tmp_path):
    graph, path = lookup()[0], tmp_path / "q.onnx"
    rows = graph.node("Gather", graph.weight("table.weight", 7, 4), "x")
    head = graph.constant(graph.arrays["table.weight"].T.copy() if is_tied else noise(4, 7), "head.weight")
    graph.node("MatMul", graph.node(between, rows) if between else rows, head)
    dynamic()(graph, path)
    assert_rewritten(path, {"x": graph.x}, tolerance=0.02)
    for name, array in arrays(plan(path)).items():
        assert_close(array, arrays(graph.plan())[name], 0.01)
    ties = tied_copies(graph_of(path))
    assert len(ties) == is_tied
    for value, entry in ties:
        assert (value.alias, entry.sources[0]) == ("head.weight_quantized", "table.weight_quantized")
        assert abs(entry.tensor.numpy() - graph.arrays[head]).max() <= quantisation_step(entry) * 0.51


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("rows", "columns"), [(4, 16), (3, 11)])
def test_bitsandbytes(kind, rows, columns):
    inputs = (
        Fed(np.eye(columns, dtype="float32")),
        codes((rows * columns + 1) // 2),
        abs(noise(-(-rows * columns // 16))),
    )
    model, feed = one_op("MatMulBnb4", *inputs, K=columns, N=rows, block_size=16, quant_type=kind)
    assert_rewritten(model, feed)
    assert_close(arrays(plan(model))["node.weight"], before(model, feed)[0].T)


def test_three_packed_projections():
    x, gain, sizes = fed(1, 2, 32), noise(32), (6, 3, 3)
    parts = [(codes(rows, 1, 16), noise(rows), noise(rows)) for rows in sizes]
    (normed,) = before(*one_op("SimplifiedLayerNormalization", x, gain, epsilon=1e-6, domain=""))
    expected = [
        before(
            *one_op(
                "MatMulNBits", Fed(normed), weight, scale, None, None, bias, K=32, N=len(bias), block_size=32
            )
        )[0]
        for weight, scale, bias in parts
    ]
    flat = [item for part in parts for item in part]
    model, feed = one_op("MatMulNBitsQkv", x, None, gain, *flat, K=32, Nq=6, Nkv=3, block_size=32, outputs=3)
    assert_rewritten(model, feed, expected)
    assert [tensor.shape for tensor in plan(model).tensors.values() if tensor.ndim > 1] == [
        (n, 32) for n in sizes
    ]


def test_four_bit_floats():
    x, packed, scales = fed(2, 32), codes(3, 16), codes(3, 2) % 100
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(3, 32).view(ml_dtypes.float4_e2m1fn)
    weight = (
        nibbles.astype("float32") * scales.view(ml_dtypes.float8_e4m3fn).astype("float32").repeat(16, 1) * 0.5
    )
    model, feed = one_op("MatMulBlockQuantizedFp4Weight", x, packed, scales, np.float32(0.5))
    assert_rewritten(model, feed, [x.array @ weight.T])
    assert_close(arrays(plan(model))["node.weight"], weight)


@pytest.mark.parametrize(
    "case",
    [
        one_op("MatMulNBits", fed(1, 40), codes(3, 3, 8), noise(9), codes(6), K=40, N=3, block_size=16),
        one_op("MatMulBnb4", fed(1, 16), codes(16), noise(2), K=16, N=2, block_size=16, quant_type=1),
        ON_CODES["conv"],
    ],
)
def test_a_config_repeats_the_steps(case):
    entries = plan(case[0]).entries
    described = json.loads(json.dumps({name: steps.as_data(entry) for name, entry in entries.items()}))
    again = plan(case[0], None, config={"tensors": described})
    for name, entry in entries.items():
        np.testing.assert_array_equal(again.tensors[name].numpy(), entry.tensor.numpy())


@pytest.mark.parametrize(
    ("op", "argument"),
    [
        ("dequantize", {}),
        ("dequantize", {"scale": 2}),
        ("unpack", {"bits": 3, "columns": 1}),
        ("decode", {"levels": "ab"}),
    ],
)
def test_a_wrong_argument(op, argument):
    with pytest.raises(ValueError, match=r"needs|cannot be|does not hold"):
        quantised.STEPS[op](steps.from_array(codes(2, 2)), argument)


def conv_with_late_bias(bias_scale):
    text = f"""g (float[1, 3, 6, 6] x) => (float[1, 4, 4, 4] y) {{
        q, scale, zero = DynamicQuantizeLinear(x)
        unit = Mul(scale, {bias_scale})
        quotient = Div(bias, unit)
        rounded = Floor(quotient)
        whole = Cast<to = 6>(rounded)
        sums = ConvInteger(q, w, zero, w_zero)
        spread = Reshape(whole, channels)
        biased = Add(sums, spread)
        cast = Cast<to = 1>(biased)
        both = Mul(scale, w_scale)
        y = Mul(cast, both)
    }}"""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 12]> {text}')
    constants = {"w": codes(4, 3, 3, 3), "w_scale": SMALL[0], "w_zero": SMALL[1], "other": IN[0]}
    constants |= {"bias": np.float32([3, -2, 1, 5]), "channels": np.int64([1, -1, 1, 1])}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in constants.items()
    )
    return model.SerializeToString()


def test_a_bias_that_is_quantised_as_the_model_runs_goes_back_to_its_conv():
    model = conv_with_late_bias("w_scale")
    assert set(types_in(model)) <= {"Conv", "Identity"}
    assert_rewritten(model, {"x": np.float32(noise(1, 3, 6, 6))}, tolerance=2e-2)
    assert "not a bias in the units" in graph_of(conv_with_late_bias("other")).problems[0]

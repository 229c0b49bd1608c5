"""Old opsets run, and mean what they meant."""

import numpy as np
import pytest

from tests.graph.running import assert_rewritten, fed, noise, one_op
from tests.layers.graphs import arrays, assert_close, plan

X = fed(2, 3, 4, 3)
STATISTICS = [noise(3), noise(3), noise(3), np.float32([1, 2, 3])]


def old(op_type, opset, *inputs, **attributes):
    return one_op(op_type, X, *inputs, domain="", opset=opset, **attributes)


RUNNABLE = {
    "softmax": old("Softmax", 11, axis=2),
    "log softmax": old("LogSoftmax", 7),
    "upsample": old("Upsample", 7, scales=[1.0, 1.0, 2.0, 1.5]),
    "linear upsample": old("Upsample", 9, np.float32([1, 1, 2, 2]), mode="linear"),
    "resize": old("Resize", 10, np.float32([1, 1, 0.6, 0.7])),
    "pad": old("Pad", 7, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5),
    "clip": old("Clip", 7, max=0.2),
    "slice": old("Slice", 7, starts=[1], ends=[3], axes=[2]),
    "split": old("Split", 11, split=[1, 3], axis=2, outputs=2),
    "top k": old("TopK", 7, k=2, outputs=2),
    "sum": old("ReduceSum", 11, axes=[1]),
    "unsqueeze": old("Unsqueeze", 11, axes=[0, 2]),
    "dropout": old("Dropout", 7, ratio=0.5),
    "image scaler": old("ImageScaler", 7, scale=2.0, bias=[1.0, 2.0, 3.0]),
    "affine": old("Affine", 7, alpha=2.0, beta=1.0),
    "scaled tanh": old("ScaledTanh", 7, alpha=2.0, beta=0.5),
    "crop": old("Crop", 7, border=[1, 0, 0, 1]),
    "batch norm": old("BatchNormalization", 7, *STATISTICS, spatial=1),
    "batch norm at each position": old(
        "BatchNormalization", 7, *(abs(noise(3, 4, 3)) for _ in range(4)), spatial=0
    ),
}


@pytest.mark.parametrize("name", RUNNABLE)
def test_what_onnxruntime_runs(name):
    assert_rewritten(*RUNNABLE[name])


def test_an_operand_starts_at_its_axis():
    vector = noise(3)
    assert_rewritten(*old("Add", 6, vector, broadcast=1, axis=1), [X.array + vector[:, None, None]])
    assert_rewritten(*old("Mul", 6, vector, broadcast=1), [X.array * vector])


def test_a_slope_is_for_the_channels():
    slope = noise(3)
    assert_rewritten(
        *old("PRelu", 6, slope), [np.where(X.array < 0, X.array * slope[:, None, None], X.array)]
    )


@pytest.mark.parametrize(
    ("opset", "stated"), [(8, {}), (6, {"is_test": 1}), (1, {"consumed_inputs": [0] * 5})]
)
def test_statistics_for_each_channel_that_claim_to_be_for_each_position(opset, stated):
    scale, bias, mean, variance = (vector[:, None, None] for vector in STATISTICS)
    model, feed = old("BatchNormalization", opset, *STATISTICS, spatial=0, **stated)
    assert_rewritten(model, feed, [(X.array - mean) / np.sqrt(variance + 1e-5) * scale + bias])
    assert_close(arrays(plan(model))["node.running_var"], STATISTICS[3], 0)


def test_statistics_for_each_position_follow_the_channels():
    variance = abs(noise(3, 4, 5))
    model, _ = one_op("BatchNormalization", fed(2, 3, 4, 5), *[variance] * 4, spatial=0, domain="", opset=7)
    assert_close(arrays(plan(model))["node.running_var"], variance.ravel(), 0)
    assert_close(arrays(plan(model, "flax"))["node.var"], variance.transpose(1, 2, 0).ravel(), 0)

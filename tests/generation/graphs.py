"""Builds ONNX models for `generate`: by hand, or at random. onnxruntime says what they compute."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Graph:
    """`graph.Conv(x, weight, pads=...)` adds a node. An array among its inputs becomes an initializer."""

    def __init__(self, prefix="v"):
        self.nodes, self.tensors, self.inputs, self.prefix = [], [], [], prefix

    def input(self, name, shape, dtype="float32"):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = name or f"{self.prefix}c{len(self.tensors)}"
        self.tensors.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            results = [f"{self.prefix}{len(self.nodes)}_{at}" for at in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def proto(self, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, self.prefix, self.inputs, declared, self.tensors)

    def model(self, *outputs, opset=19):
        imports = [helper.make_opsetid("", opset)]
        return helper.make_model(self.proto(*outputs), opset_imports=imports, ir_version=10)


def truth(model, arrays):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {value.name: array for value, array in zip(session.get_inputs(), arrays)})


def assert_close(got, wanted, tolerance=1e-4):
    assert [array.shape for array in got] == [array.shape for array in wanted]
    for one, other in zip(got, wanted):
        np.testing.assert_allclose(one, other, tolerance, tolerance * np.abs(other).max(initial=0))


def _ints(rng, low, high, count):
    return rng.integers(low, high, count).tolist()


def _window(rng, rank, dilates=True):
    kernel = _ints(rng, 1, 4, rank)
    stated = {"kernel_shape": kernel, "strides": _ints(rng, 1, 3, rank)}
    if rng.random() < 0.25:
        return stated | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    pads = [int(rng.integers(size)) for size in kernel * 2]
    stated["pads"] = pads if rng.random() < 0.5 else pads[:rank] * 2
    return stated | ({"dilations": _ints(rng, 1, 3, rank)} if dilates and rng.random() < 0.3 else {})


def _conv(g, rng, x, shape, _):
    window, groups = _window(rng, len(shape) - 2), int(rng.choice([1, 1, 2, shape[1]]))
    count = groups * int(rng.integers(1, 4))
    bias = [rng.normal(size=count)] * int(rng.integers(2))
    if rng.random() < 0.7:
        weight = rng.normal(size=(count, shape[1] // groups, *window["kernel_shape"]))
        return g.Conv(x, weight / 2, *bias, group=groups, **window)
    weight = rng.normal(size=(shape[1], count // groups, *window["kernel_shape"]))
    extra = [int(rng.integers(stride)) for stride in window["strides"]]
    return g.ConvTranspose(x, weight / 2, *bias, group=groups, output_padding=extra, **window)


def _pool(g, rng, x, shape, _):
    window = _window(rng, len(shape) - 2)
    window |= {} if {"auto_pad", "dilations"} & window.keys() else {"ceil_mode": int(rng.integers(2))}
    assert min(shape[2:]) > 4
    if rng.random() < 0.5:
        return g.MaxPool(x, **window)
    return g.AveragePool(x, count_include_pad=int(rng.integers(2)), **window)


def _resize(g, rng, x, shape, _):
    scales = [1.0, 1.0, *rng.choice([0.5, 1, 1.5, 2, 2, 4], len(shape) - 2)]
    return g.Resize(
        *(x, "", scales),
        mode=str(rng.choice(["nearest", "linear"])),
        coordinate_transformation_mode=str(rng.choice(["half_pixel", "asymmetric", "pytorch_half_pixel"])),
        nearest_mode=str(rng.choice(["floor", "round_prefer_floor"])),
    )


def _norm(g, rng, x, shape, _):
    assert np.prod(shape[2:]) > 1
    scale, bias, mean = rng.normal(size=(3, shape[1]))
    return [
        lambda: g.BatchNormalization(x, scale, bias, mean, rng.uniform(0.5, 2, shape[1])),
        lambda: g.InstanceNormalization(x, scale, bias, epsilon=0.1),
        lambda: g.LayerNormalization(x, *rng.normal(size=(2, shape[-1])), epsilon=0.1),
        lambda: g.PRelu(x, scale.reshape(-1, *[1] * (len(shape) - 2))),
    ][rng.integers(4)]()


def _recurrent(g, rng, x, shape, _):
    kind, gates = [("LSTM", 4), ("GRU", 3), ("RNN", 1)][rng.integers(3)]
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    count = 1 + (direction == "bidirectional")
    weights = [
        rng.normal(size=(count, *size)) / 2 for size in ((gates * 3, shape[2]), (gates * 3, 3), (gates * 6,))
    ]
    stated = {"linear_before_reset": int(rng.integers(2))} if kind == "GRU" else {}
    steps = g.Transpose(x, perm=[1, 0, 2])
    results = getattr(g, kind)(
        steps, *weights[: rng.integers(2, 4)], outputs=2, hidden_size=3, direction=direction, **stated
    )
    return (
        g.Transpose(results[0], perm=[2, 0, 1, 3])
        if rng.random() < 0.7
        else g.Transpose(results[1], perm=[1, 0, 2])
    )


def _reshape(g, rng, x, shape, _):
    axis = int(rng.integers(len(shape)))
    lengths = g.Shape(x)
    return [
        lambda: g.Reshape(x, [*[0] * axis, -1, *shape[axis + 2 :]]),
        lambda: g.Reshape(x, [*[0] * axis, 2, -1, *shape[axis + 1 :]]),
        lambda: g.Reshape(
            x, g.Concat(g.Slice(lengths, [0], [axis]), [-1], g.Slice(lengths, [-1], [9]), axis=0)
        ),
        lambda: g.Unsqueeze(x, [axis]),
        lambda: g.Squeeze(x, [axis]),
        lambda: g.Flatten(x, axis=axis),
    ][rng.integers(6)]()


def _along_an_axis(g, rng, x, shape, _):
    axis = int(rng.integers(len(shape)))
    pads = [int(rng.integers(-1, 3)) * (at % len(shape) == axis) for at in range(2 * len(shape))]
    return [
        lambda: g.Softmax(x, axis=axis),
        lambda: g.ReduceMean(x, [axis], keepdims=int(rng.integers(2))),
        lambda: g.ReduceMax(x, [axis, -1], keepdims=int(rng.integers(2))),
        lambda: g.Slice(x, *[[n] for n in _ints(rng, -4, 5, 2)], [axis], [int(rng.choice([1, 1, 2, -1]))]),
        lambda: g.Gather(x, rng.integers(-1, 1, _ints(rng, 1, 3, rng.integers(3))), axis=axis),
        lambda: g.Pad(x, pads, mode=str(rng.choice(["constant", "reflect", "edge"]))),
        lambda: g.Split(x, outputs=2, axis=axis, num_outputs=2)[1],
        lambda: g.CumSum(x, axis),
        lambda: g.Tile(x, [1 + (at == axis) for at in range(len(shape))]),
    ][rng.integers(9)]()


def _joining(g, rng, x, shape, earlier):
    other = earlier[rng.integers(len(earlier))]
    vector = rng.normal(
        size=[size if rng.random() < 0.4 else 1 for size in shape[rng.integers(len(shape)) :]]
    )
    return [
        lambda: g.Add(x, other),
        lambda: g.Concat(x, other, axis=int(rng.integers(len(shape)))),
        lambda: g.Mul(x, vector),
        lambda: g.Add(g.MatMul(x, rng.normal(size=(shape[-1], 4)) / 2), rng.normal(size=4)),
        lambda: g.MatMul(
            x, g.Transpose(g.Tanh(x), perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        ),
        lambda: g.Mul(x, g.Sigmoid(x)),
    ][rng.integers(6)]()


def _transpose(g, rng, x, shape, _):
    return g.Transpose(
        x,
        perm=rng.permutation(len(shape)).tolist()
        if rng.random() < 0.3
        else [0, *(1 + rng.permutation(len(shape) - 1)).tolist()],
    )


_STEPS = (
    _conv,
    _conv,
    _pool,
    _resize,
    _norm,
    _recurrent,
    _reshape,
    _along_an_axis,
    _joining,
    _joining,
    _transpose,
)


def random_model(rng, steps=7):
    """A model, and an input for it. Half of them leave their sizes open."""
    shape = [1, 4, *_ints(rng, 6, 11, rng.integers(1, 3))]
    g, sample = Graph(), rng.normal(size=shape).astype(np.float32)
    values = [g.input("x", ["batch", 4, *"hw"[: len(shape) - 2]] if rng.random() < 0.5 else shape)]
    while len(values) <= steps:
        nodes, tensors = len(g.nodes), len(g.tensors)
        try:
            value = _STEPS[rng.integers(len(_STEPS))](g, rng, values[-1], shape, values)
            (result,) = truth(g.model(value), [sample])
            assert 1 < result.size < 5000 and 1 < result.ndim < 6 and np.abs(result).max() < 1e4
        except Exception:  # It does not fit these shapes.
            del g.nodes[nodes:], g.tensors[tensors:]
        else:
            values, shape = [*values, value], list(result.shape)
    return g.model(values[-1], values[steps // 2]), sample

"""Small ONNX models with random weights, and their outputs according to onnxruntime."""

import io
import logging
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import converter
from converter.layers import find_layers


class Graph:
    """Builds a model with the one input `x`. The last node's first output is the model's."""

    def __init__(self, *shape, opset=17, declared=None):
        self.random = np.random.default_rng(0)
        self.x = self.random.standard_normal(shape).astype("float32")
        self.declared = shape if declared is None else declared
        self.opset = opset
        self.nodes, self.functions, self.arrays = [], [], {}

    def constant(self, array, name=None):
        name = name or f"c{len(self.arrays)}"
        self.arrays[name] = np.asarray(array)
        return name

    def weight(self, name, *shape):
        return self.constant(self.random.normal(0, 0.5, shape).astype("float32"), name)

    def node(self, op, *inputs, **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output], f"n{len(self.nodes)}", **attributes))
        return output

    def conv(self, x, name, outputs, inputs, *kernel, **attributes):
        weights = (
            self.weight(f"{name}.weight", outputs, inputs, *kernel),
            self.weight(f"{name}.bias", outputs),
        )
        return self.node("Conv", x, *weights, **attributes)

    def gemm(self, x, name, outputs, inputs):
        weights = self.weight(f"{name}.weight", outputs, inputs), self.weight(f"{name}.bias", outputs)
        return self.node("Gemm", x, *weights, transB=1)

    def batch_norm(self, x, name, channels, variance=None, **attributes):
        variance = self.random.uniform(0.2, 2, channels) if variance is None else variance
        weights = [self.weight(f"{name}.{role}", channels) for role in ("weight", "bias", "running_mean")]
        weights.append(self.constant(np.float32(variance), f"{name}.running_var"))
        return self.node("BatchNormalization", x, *weights, **attributes)

    def proto(self):
        kind = helper.np_dtype_to_tensor_dtype(self.x.dtype)
        graph = helper.make_graph(
            self.nodes,
            "test",
            [helper.make_tensor_value_info("x", kind, self.declared)],
            [helper.make_tensor_value_info(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)],
            [numpy_helper.from_array(array, name) for name, array in self.arrays.items()],
        )
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(name, 1) for name in domains)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets, functions=self.functions)

    def bytes(self):
        return self.proto().SerializeToString()

    def run(self):
        return run(self.bytes(), self.x)

    def plan(self, layout="pytorch", **options):
        return plan(self.bytes(), layout, **options)

    def layers(self):
        return find_layers(converter.load(self.bytes())).layers


def session(model, optimise_into=None, level="EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimise_into:
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath = str(optimise_into)
    return onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model), options)


def run(model, x):
    running = session(model)
    return running.run(None, {running.get_inputs()[0].name: x})[0]


def plan(model, layout="pytorch", **options):
    return converter.convert(model, layout=layout, dry_run=True, **options).plan


def arrays(plan):
    return {name: np.array(tensor.numpy()) for name, tensor in plan.tensors.items()}


def load_into_torch(module, plan):
    import torch

    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays(plan).items()})
    return module.eval()


def export(module, *inputs, dynamo=False, **options):
    import torch

    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            if dynamo:
                program = torch.onnx.export(module.eval(), inputs, dynamo=True, verbose=False, **options)
                return program.model_proto.SerializeToString()
            file = io.BytesIO()
            torch.onnx.export(module.eval(), inputs, file, dynamo=False, **options)
            return file.getvalue()
    finally:
        logging.disable(previous)


def randomised(module):
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("running_var") else -1, 1, generator=generator)
    return module.eval()


def assert_close(found, expected, tolerance=1e-5):
    """Within a share of the largest expected value."""
    assert np.shape(found) == np.shape(expected)
    assert np.abs(np.asarray(found) - expected).max() <= tolerance * np.abs(expected).max()

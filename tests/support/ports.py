"""PyTorch models small enough to read, and a way to port one from a template and check the result."""

import contextlib
import io

import onnx
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import converter

VECTORS, TOKENS, IMAGES = (2, 6), (2, 5, 6), (1, 3, 8, 8)


class Net(nn.Module):
    """`Net(forward, **layers)`: the layers are defined in the order given."""

    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.compute(self, x)


def square(**options):
    return nn.Linear(6, 6, **options)


def chain(*names, defined=None):
    def compute(self, x):
        for name in names:
            x = getattr(self, name)(x).tanh()
        return x

    return Net(compute, **{name: square() for name in defined or names})


def without_names(proto):
    graph, numbers = proto.graph, {"": ""}
    for value in (*graph.initializer, *graph.input, *graph.output, *graph.value_info):
        value.name = numbers.setdefault(value.name, str(len(numbers)))
    for at, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{at}"
        for names in (node.input, node.output):
            names[:] = [numbers.setdefault(name, str(len(numbers))) for name in names]
    return proto


class Port:
    def __init__(self, folder):
        self.folder = folder
        self.path, self.template = folder / "model.onnx", folder / "like.safetensors"
        self.output = folder / "out.safetensors"

    def export(self, source, shape, stripped=False, dynamo=False):
        torch.manual_seed(0)
        with torch.no_grad():
            for name, value in (*source.named_parameters(), *source.named_buffers()):
                if value.is_floating_point():
                    value.uniform_(0.5, 1.5) if "var" in name else value.normal_(std=0.5)
            self.x = torch.randn(shape) if isinstance(shape, tuple) else shape
            self.expected = source.eval()(self.x)
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(source, (self.x,), self.path, dynamo=dynamo, external_data=False)
        if stripped:
            onnx.save(without_names(onnx.load(self.path)), self.path)
        return self

    def save(self, state):
        save_file({key: value.detach().clone() for key, value in state.items()}, self.template)
        return self.template

    def like(self, target, state=None, **options):
        """`state` is what the template holds, if not the whole state dict."""
        self.save(state or target.state_dict())
        options = {"layout": "pytorch", "force": True} | options
        result = converter.convert(self.path, self.output, like=self.template, **options)
        target.load_state_dict(load_file(self.output), strict=state is None)
        self.check(target)
        return result

    def check(self, target):
        torch.testing.assert_close(target.eval()(self.x), self.expected, atol=2e-5, rtol=1e-4)

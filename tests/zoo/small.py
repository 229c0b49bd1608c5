"""Models small enough to read, and a way to port one and check the result."""

import copy

import onnx
import torch
from safetensors.torch import load_file
from torch import nn

import converter

from .export import strip_names
from .score import save_template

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


def chain(*order, defined=None):
    def compute(self, x):
        for name in order:
            x = getattr(self, name)(x).tanh()
        return x

    return Net(compute, **{name: square() for name in defined or order})


class Port:
    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "model.onnx"

    def export(self, source, shape, stripped=True):
        torch.manual_seed(0)
        with torch.no_grad():
            for name, value in (*source.named_parameters(), *source.named_buffers()):
                if value.is_floating_point():
                    value.uniform_(0.5, 1.5) if "var" in name else value.normal_(std=0.5)
            self.x = torch.randn(shape) if isinstance(shape, tuple) else shape
            self.expected = source.eval()(self.x)
        torch.onnx.export(source, (self.x,), self.path, dynamo=False)
        if stripped:
            onnx.save(strip_names(onnx.load(self.path)), self.path)
        return self

    def live(self, target, **options):
        converter.load_into(target, self.path, **options)
        self.check(target)

    def like(self, target, **options):
        template = save_template(target, self.folder / "like.safetensors")
        converter.convert(self.path, self.folder / "out.safetensors", like=template, force=True, **options)
        target.load_state_dict(load_file(self.folder / "out.safetensors"))
        self.check(target)

    def both(self, target, **options):
        self.live(copy.deepcopy(target), **options)
        self.like(target, **options)

    def check(self, target):
        torch.testing.assert_close(target.eval()(self.x), self.expected, atol=2e-5, rtol=1e-4)

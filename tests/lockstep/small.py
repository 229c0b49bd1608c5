"""Models small enough to read, and a way to port one and check the result."""

import copy
import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import converter
from tests.zoo.export import strip_names

IDS = torch.tensor([[1, 4, 8, 0, 3]])


def vector(*shape):
    return nn.Parameter(torch.ones(shape))


class Export:
    """Gives `source` random weights, and exports it. By default no name is left in the file."""

    def __init__(self, source, shape, stripped=True, **options):
        torch.manual_seed(0)
        with torch.no_grad():
            for name, value in source.state_dict().items():
                if value.is_floating_point():
                    value.uniform_(0.5, 1.5) if "var" in name or "std" in name else value.normal_(std=0.5)
            self.x = torch.randn(shape) if isinstance(shape, tuple) else shape
            self.source, self.expected = source.eval(), source.eval()(self.x)
        self.write(source, stripped, **options)

    def write(self, model, stripped=True, **options):
        """Export a model that computes the same."""
        file = io.BytesIO()
        torch.onnx.export(model, (self.x,), file, dynamo=False, input_names=["x"], **options)
        proto = onnx.load_from_string(file.getvalue())
        self.data = (strip_names(proto) if stripped else proto).SerializeToString()

    def into(self, target, **options):
        """Also checks that the config repeats the port, bit for bit."""
        match = converter.load_into(target, self.data, **options)
        self.check(target)
        state, again = target.state_dict(), converter.convert(self.data, config=match.data, dry_run=True)
        for key, tensor in again.plan.tensors.items():
            assert key in match.unread or np.array_equal(tensor.numpy(), state[key]), key
        return match

    def exactly_into(self, target, **options):
        """For the source's own class: every trained value must survive."""
        match = self.into(target, **options)
        torch.testing.assert_close(target.state_dict(), self.source.state_dict(), atol=0, rtol=0)
        return match

    def check(self, target):
        torch.testing.assert_close(target.eval()(self.x), self.expected, atol=5e-5, rtol=1e-4)

    def refuses(self, target, message, **options):
        before = copy.deepcopy(target.state_dict())
        with pytest.raises(converter.MatchError, match=message) as caught:
            converter.load_into(target, self.data, **options)
        torch.testing.assert_close(target.state_dict(), before, atol=0, rtol=0)
        return caught.value

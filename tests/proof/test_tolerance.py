"""Each element may be off by what rounding can have done to it, and by no more."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from converter import verify
from tests.proof.ports import Function, exported, from_text

MATRIX = np.array([[160, 0.005]] * 4, "f4")


def linear(matrix, dtype=torch.float32):
    model = nn.Linear(*matrix.shape, bias=False)
    model.weight.data = torch.tensor(matrix.T, dtype=dtype)
    return model


def network(seed, width=64, depth=4):
    torch.manual_seed(seed)
    blocks = ([nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()] for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, width))


@pytest.mark.parametrize("in_file", ["f4", "f2"])
@pytest.mark.parametrize("in_port", [torch.float32, torch.float16])
def test_a_small_element_does_not_hide_behind_a_large_one(in_file, in_port):
    source = from_text(
        "g (float[1, 4] x) => (float[1, 2] y) { m = Cast<to=1>(w) y = MatMul(x, m) }",
        w=MATRIX.astype(in_file),
    )
    ones = np.ones((1, 4), "f4")
    assert verify(source, linear(MATRIX, in_port), inputs=ones)
    for wrong in (0.99, 0.021):
        result = verify(source, linear(np.array([[160, wrong / 4]] * 4), in_port), inputs=ones)
        assert not result and not result.unstable


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_one_element_off_by_a_ten_thousandth_of_the_largest_fails(seed, scale, tmp_path):
    model = network(seed)
    model[-1].weight.data *= scale
    model[-1].bias.data *= scale
    path = exported(tmp_path / "m.onnx", model, torch.ones(3, 64))
    assert verify(path, model, seed=seed)

    def nudge(_module, _inputs, result):
        result.view(-1)[result.argmax() if seed % 2 else seed] += 1e-4 * result.abs().max()

    model.register_forward_hook(nudge)
    result = verify(path, model, seed=seed)
    assert not result and not result.unstable


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_passes_on_many_elements_and_still_shows_a_fault(dtype, tmp_path):
    path = exported(tmp_path / "m.onnx", network(0), torch.ones(2000, 64))
    port = network(0).to(dtype)
    assert verify(path, port)
    port[5] = nn.ReLU()
    assert not verify(path, port)


def test_half_arithmetic_with_float32_weights_is_noticed(tmp_path):
    model = network(0)
    path = exported(tmp_path / "m.onnx", model, torch.ones(4, 64))
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert verify(path, model)


def test_a_float32_port_of_a_float16_file_passes(tmp_path):
    path = exported(tmp_path / "m.onnx", network(0).half(), torch.ones(4, 64).half())
    assert verify(path, network(0))
    assert verify(path, network(0).half().float())
    assert not verify(path, network(1))


def test_cancellation_widens_the_allowance_but_an_explicit_rtol_does_not(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64))
    model[0].bias.data += 1000
    path = exported(tmp_path / "m.onnx", model, torch.ones(8, 64), opset_version=14)
    result = verify(path, copy.deepcopy(model).double())
    assert result and result.outputs[0].relative_error > 2e-5
    strict = verify(path, model.double(), inputs=torch.randn(8, 64).numpy(), rtol=1e-5)
    assert (bool(strict), strict.unstable) == (False, True)


def test_an_explicit_rtol_is_a_share_of_the_largest_output():
    source = from_text("g (float[1, 4] x) => (float[1, 2] y) { y = MatMul(x, w) }", w=MATRIX)
    port, ones = linear(MATRIX + np.float32([0, 0.25])), np.ones((1, 4), "f4")
    assert [bool(verify(source, port, inputs=ones, rtol=rtol)) for rtol in (1.5e-3, 1.6e-3)] == [False, True]
    assert [bool(verify(source, port, inputs=ones, atol=atol)) for atol in (0.99, 1.01)] == [False, True]


def test_only_a_near_tie_excuses_an_integer(tmp_path):
    model = nn.Sequential(network(0, depth=1), Function(lambda x: x.argmax(-1)))
    path = exported(tmp_path / "m.onnx", model, torch.ones(3000, 64))
    port = copy.deepcopy(model).half()
    result = verify(path, port)
    assert result and result.outputs[0].error > 0
    port[0][-1].bias.data[5] += 0.05
    assert not verify(path, port)


def test_quantised_activations_are_compared_without_their_rounding():
    weight = np.random.default_rng(0).integers(-127, 127, (16, 4), "i1")
    source = from_text(
        """g (float[2, 16] x) => (float[2, 4] y) {
            q, step, zero = DynamicQuantizeLinear(x)
            n = MatMulInteger(q, w, zero) f = Cast<to=1>(n) both = Mul(step, scale) y = Mul(f, both)
        }""",
        w=weight,
        scale=np.float32(0.01),
    )
    assert verify(source, linear(weight * 0.01))
    assert not verify(source, linear(weight * 0.01001))

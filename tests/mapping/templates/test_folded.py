"""Batch norms that the exporter folded, and those that it did not."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import converter
from tests.support.ports import IMAGES, VECTORS, square


def blocks(*widths, bias=False, eps=1e-5):
    pairs = zip((3, *widths), widths)
    return nn.Sequential(
        *(
            part
            for i, o in pairs
            for part in (nn.Conv2d(i, o, 1, bias=bias), nn.BatchNorm2d(o, eps), nn.Tanh())
        )
    )


def test_the_only_one_of_its_size(port):
    port.export(blocks(4, 5), IMAGES, stripped=True).like(blocks(4, 5))


def test_two_of_one_size_need_the_config(port):
    with pytest.raises(converter.MatchError, match="nothing shows which batch norm"):
        port.export(blocks(4, 4), IMAGES).like(blocks(4, 4))
    port.like(blocks(4, 4), config={"layers": {"Conv#1": {"batchnorm": "4"}}})


def test_torch_exports_metadata_tells(port):
    port.export(blocks(4, 4, 4), IMAGES, dynamo=True).like(blocks(4, 4, 4))


def test_with_no_bias_to_place_any_will_do(port):
    port.export(blocks(4, 4, bias=True), IMAGES).like(blocks(4, 4, bias=True))


def test_a_batch_norm_that_nothing_could_hide_is_not_made_up(port):
    with pytest.raises(converter.MatchError, match=r"nothing fills '0\.running_mean'"):
        port.export(nn.Sequential(nn.Conv2d(3, 4, 1)), IMAGES).like(
            nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 1))
        )


@pytest.mark.parametrize("eps", [1e-8, 1e-5, 1e-3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_restored_batch_norm_holds_for_any_epsilon(port, eps, dtype):
    port.export(blocks(4), IMAGES)
    config = {"layout": "pytorch", "layers": {"Conv#0": {"name": "0", "batchnorm": "1", "bias": True}}}
    converter.convert(port.path, port.output, config=config, dtype=str(dtype))
    target = blocks(4, bias=True, eps=eps).to(dtype).eval()
    target.load_state_dict(load_file(port.output))
    x = (torch.randn(9, 4, 5, 5) * 100).to(dtype)
    torch.testing.assert_close(target[1](x), x, atol=0, rtol=torch.finfo(dtype).eps)


def test_a_stated_epsilon_gives_the_plain_form(port):
    result = port.export(blocks(4), IMAGES).like(blocks(4, eps=0.1), batchnorm_epsilon=0.1)
    tensors = result.plan.tensors
    assert (tensors["1.weight"].numpy()[0], tensors["1.running_var"].numpy()[0]) == (1, pytest.approx(0.9))


def test_another_epsilon_is_compensated(port):
    def net(eps):
        return nn.Sequential(nn.BatchNorm2d(3, eps), nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, eps))

    port.export(net(1e-5), IMAGES).like(net(0.1), batchnorm_epsilon=0.1)
    converter.load_into(target := net(0.2), port.path, proof=False)
    port.check(target)


def test_a_target_without_its_batch_norms(port):
    port.export(nn.Sequential(square(), nn.BatchNorm1d(6)), VECTORS)
    port.like(nn.Sequential(square()), fold_batchnorm=True)


def test_a_bias_moves_into_a_real_batch_norm(port):
    port.export(nn.Sequential(square(), nn.BatchNorm1d(6)), VECTORS)
    port.like(nn.Sequential(square(bias=False), nn.BatchNorm1d(6)))


class Frozen(nn.BatchNorm2d):
    def forward(self, x):
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return x * scale[:, None, None] + (self.bias - self.running_mean * scale)[:, None, None]


def test_a_batch_norm_that_is_spelled_out_holds_for_any_epsilon(port):
    def net(norm):
        return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), norm)

    source = net(Frozen(4))
    port.export(source, IMAGES, stripped=True).like(net(nn.BatchNorm2d(4, 1e-3)))
    port.export(source, IMAGES).like(net(Frozen(4)))

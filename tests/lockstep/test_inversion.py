"""Parameters that the model, or the exporter, computes with before they meet the data."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.lockstep.small import Export, vector
from tests.support.ports import IMAGES, TOKENS, VECTORS, Net, square

FUNCTIONS = {
    "one more": lambda p: 1 + p,
    "scaled": lambda p: p * 0.37,
    "negated": lambda p: (-p).exp(),
    "decay": lambda p: -p.exp(),
    "sigmoid": lambda p: 16 * p.sigmoid(),
    "softplus": functional.softplus,
    "tanh": torch.tanh,
    "reciprocal": lambda p: 1 / (p + 4),
    "root": lambda p: (p + 4).rsqrt(),
    "clamped": lambda p: p.clamp(max=4.6).exp(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_undone_or_its_argument_is_taken(name):
    def net(function):
        return Net(lambda m, x: m.fc(x).tanh() * function(m.gate), fc=square(), gate=vector(6))

    source = Export(net(FUNCTIONS[name]), VECTORS, do_constant_folding=False)
    source.exactly_into(net(FUNCTIONS[name]))
    source.into(folded := net(lambda p: p))
    source.write(folded)
    match = source.into(target := net(FUNCTIONS[name]))
    torch.testing.assert_close(target.gate, source.source.gate, atol=2e-5, rtol=0)
    assert "Worked out" in str(match)


def weight_normed(wrap):
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(wrap(nn.Conv1d(5, 4, 3)), nn.Tanh(), wrap(nn.ConvTranspose1d(4, 3, 4, 2)))


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm(wrap):
    in_graph = Export(weight_normed(wrap), TOKENS, do_constant_folding=False)
    in_graph.exactly_into(weight_normed(wrap))
    in_graph.into(weight_normed(lambda layer: layer))
    Export(weight_normed(lambda layer: layer), TOKENS).into(weight_normed(wrap))


def test_a_standardised_kernel_with_a_gain():
    def compute(m, x):
        centred = m.kernel - m.kernel.mean((1, 2, 3), keepdim=True)
        spread = (centred.square().mean((1, 2, 3), keepdim=True) + 1e-3).rsqrt()
        return functional.conv2d(x, centred * spread * (m.gain * 0.2))

    def net():
        return Net(compute, kernel=nn.Parameter(torch.randn(4, 3, 3, 3)), gain=vector(4, 1, 1, 1))

    source = Export(net(), IMAGES, do_constant_folding=False)
    source.exactly_into(net())
    plain = nn.Conv2d(3, 4, 3, bias=False)
    source.into(plain)
    source.write(plain)
    source.into(net())


def batch_normed(eps=1e-5, bias=False, **options):
    return nn.Sequential(
        nn.BatchNorm2d(3, eps), nn.Conv2d(3, 4, 3, bias=bias), nn.BatchNorm2d(4, eps, **options)
    )


def test_an_unfolded_batch_norm_survives():
    Export(batch_normed(bias=True), IMAGES, do_constant_folding=False).exactly_into(batch_normed(bias=True))


def test_a_folded_batch_norm_is_restored_and_reported():
    match = Export(batch_normed(), IMAGES).into(target := batch_normed())
    norm = target[2]
    assert (norm.weight == 1).all() and (norm.running_mean == 0).all() and norm.bias.all()
    assert "Restored 1 folded batch norm" in str(match) and "2.running_var" not in str(match)
    assert "Kept: 2 integer counters (such as 0.num_batches_tracked)" in str(match)


def test_a_batch_norm_without_a_shift_takes_the_bias_as_its_mean():
    Export(batch_normed(), IMAGES).into(batch_normed(affine=False))


def test_another_epsilon_changes_only_the_variance():
    source = Export(batch_normed(), IMAGES)
    source.into(target := batch_normed(0.1))
    assert torch.equal(target[0].weight, source.source[0].weight)


def test_a_model_without_the_files_batch_norm_gets_it_folded_in():
    source = nn.Sequential(square(bias=False), nn.BatchNorm1d(6), nn.Tanh(), square())
    Export(source, VECTORS).into(nn.Sequential(square(), nn.Tanh(), square()))


def test_a_frozen_batch_norm_in_buffers():
    def compute(m, x):
        scale = m.weight * (m.running_var + 1e-5).rsqrt()
        return m.fc(x.tanh() * scale + (m.bias - m.running_mean * scale))

    def frozen():
        model = Net(compute, fc=square())
        for name in ("weight", "bias", "running_mean", "running_var"):
            model.register_buffer(name, torch.ones(6))
        return model

    def stock():
        return nn.Sequential(nn.Tanh(), nn.BatchNorm1d(6), square())

    source = Export(stock(), VECTORS)
    source.into(target := frozen())
    assert torch.equal(target.running_var, source.source[1].running_var)
    Export(frozen(), VECTORS).into(stock())
    Export(frozen(), VECTORS, do_constant_folding=False).exactly_into(frozen())


def test_input_statistics_in_buffers():
    def net(compute):
        model = Net(compute, fc=square())
        model.register_buffer("mean", torch.zeros(6))
        model.register_buffer("std", torch.ones(6))
        return model

    Export(net(lambda m, x: m.fc((x + m.mean) * m.std)), VECTORS).into(
        net(lambda m, x: m.fc((x - m.mean) / m.std))
    )


@pytest.mark.parametrize("folding", [True, False])
def test_a_bias_table_behind_an_index(folding):
    index = torch.arange(5)[:, None] - torch.arange(5) + 4

    def net():
        return Net(
            lambda m, x: (m.fc(x) @ x.transpose(1, 2) + m.table[index].permute(2, 0, 1)).softmax(-1) @ x,
            fc=square(),
            table=vector(9, 2),
        )

    Export(net(), TOKENS, do_constant_folding=folding).exactly_into(net())


def test_a_bias_that_is_joined_from_several_parameters():
    def net():
        def compute(m, x):
            return functional.linear(x, m.weight, torch.cat([m.first, torch.zeros(2), m.last]))

        return Net(compute, weight=vector(6, 6), first=vector(2), last=vector(2))

    Export(net(), VECTORS).exactly_into(net())


def test_a_missing_bias_is_zero_and_a_real_one_is_never_dropped():
    match = Export(nn.Sequential(square(bias=False)), VECTORS).into(nn.Sequential(square()))
    assert "such as a zero bias, 1 tensor:\n  0.bias" in str(match)
    Export(nn.Sequential(square()), VECTORS).refuses(
        nn.Sequential(square(bias=False)), r"ONNX model applies Add \(a bias\)"
    )


@pytest.mark.parametrize("wrong", [lambda: nn.GRU(6, 5), lambda: nn.LSTM(6, 7)])
def test_a_refusal_describes_the_recurrent_layer_that_differs(wrong):
    def net(cell):
        return Net(lambda self, x: self.cell(x)[0][..., :5], cell=cell)

    Export(net(nn.LSTM(6, 5)), (4, 1, 6)).refuses(net(wrong()), r"LSTM \(hidden_size=5.*kind of cell")


def test_a_refusal_gives_the_window_of_the_pool_that_differs():
    def net(padding):
        return nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, padding), nn.Conv2d(4, 4, 1))

    Export(net(1), IMAGES).refuses(net(0), r"MaxPool \(kernel_shape=\[3, 3\].*pads=\[1, 1, 1, 1\]")


@pytest.mark.parametrize("activation", [nn.GELU, nn.SiLU, nn.Softplus])
def test_a_huge_scale_never_makes_another_activation_pass_for_a_relu(activation):
    def net(activation):
        layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), activation(), nn.Conv2d(8, 4, 1)
        return nn.Sequential(*layers).eval()

    export = Export(net(nn.ReLU), IMAGES)
    export.write(net(nn.ReLU))  # Untrained, so that the folded bias is zero.
    export.refuses(net(activation), "the layer '3' has no counterpart.*applies Relu")

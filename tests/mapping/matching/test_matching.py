"""What matching accepts and what it refuses, on models small enough to read."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import converter
from tests.support.command import run
from tests.zoo.score import save_template
from tests.zoo.small import IMAGES, TOKENS, VECTORS, Net, chain, square


def test_calls_count_and_definition_order_does_not(port):
    port.export(chain("a", "b", "c"), VECTORS).live(chain("z", "x", "y", defined="xyz"))


def test_calls_outweigh_equal_names(port):
    port.export(chain("fc1", "fc2"), VECTORS, stripped=False).live(
        chain("fc2", "fc1", defined=["fc1", "fc2"])
    )


def test_a_model_that_cannot_run_goes_by_definition_order(port):
    target = chain("z", "x", "y")
    compute, target.compute = target.compute, None
    converter.load_into(target, port.export(chain("a", "b", "c"), VECTORS).path)
    target.compute = compute
    port.check(target)


def test_the_alphabet_is_no_evidence(port):
    port.export(chain("a", "b"), VECTORS)
    with pytest.raises(converter.MatchError, match=r"(?s)more than one way.*layers:.*Gemm#0.*Gemm#1"):
        port.like(chain("beta", "alpha"))
    assert not (port.folder / "out.safetensors").exists()
    port.like(chain("beta", "alpha"), config={"layers": {"Gemm#0": "beta"}})


def test_many_unordered_layers_are_refused_and_not_searched(port):
    names = [first + second for first in "bcdfg" for second in "jlmnpr"]
    with pytest.raises(converter.MatchError, match="more than one way"):
        port.export(chain(*names), VECTORS).like(chain(*(f"x{name}" for name in names)))


def test_numbers_count_as_numbers(port):
    names = [f"fc{number}" for number in range(1, 13)]
    port.export(chain(*names), VECTORS).like(chain(*names))


def test_names_that_only_coincide_lose_to_the_numbering(port):
    port.export(chain("fc1", "fc2", "fc3"), VECTORS, stripped=False).like(chain("fc0", "fc1", "fc2"))


def test_the_config_overrides_the_numbering(port):
    port.export(chain("a", "b", "c"), VECTORS)
    with pytest.raises(converter.MatchError, match="more than one way"):
        port.like(chain("fc3", "fc1", "fc2"), config={"layers": {"Gemm#0": "fc3"}})
    port.like(chain("fc3", "fc1", "fc2"), config={"layers": {"Gemm#0": "fc3", "Gemm#1": "fc1"}})


def test_equal_names_outweigh_the_numbering(port):
    port.export(chain("up3", "up2", "up1", "head"), VECTORS, stripped=False).like(
        chain("up3", "up2", "up1", "last")
    )


@pytest.mark.parametrize("way", ["live", "like"])
def test_the_order_of_parallel_branches_is_no_evidence(port, way):
    def heads():
        return Net(lambda m, x: torch.cat([m.head1(x), m.head2(x).tanh()], 1), head1=square(), head2=square())

    with pytest.raises(converter.MatchError, match="more than one way"):
        getattr(port.export(heads(), VECTORS), way)(heads())
    getattr(port.export(heads(), VECTORS, stripped=False), way)(heads())


@pytest.mark.parametrize("way", ["live", "like"])
def test_both_sides_leftovers_are_listed(port, way):
    port.export(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3)), VECTORS)
    with pytest.raises(converter.MatchError, match=r"(?s)no place.*Gemm#1.*\[3, 4\].*fills.*1 \[5, 4\]"):
        getattr(port, way)(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 5)))


def test_a_bias_is_never_dropped(port):
    with pytest.raises(converter.MatchError, match="the bias of Gemm#0"):
        port.export(nn.Sequential(square()), VECTORS).live(nn.Sequential(square(bias=False)))


def test_a_missing_bias_is_zero(port):
    port.export(nn.Sequential(square(bias=False)), VECTORS).both(nn.Sequential(square()))


def test_a_model_that_is_one_layer(port):
    port.export(square(), VECTORS).both(square())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"stride": 2}, r"stride is \[1, 1\] in the ONNX model but \[2, 2\]"),
        ({"padding": 0}, r"padding is \[1, 1, 1, 1\] in the ONNX model but \[0, 0, 0, 0\]"),
        ({"dilation": 2}, r"dilation is \[1, 1\] in the ONNX model but \[2, 2\]"),
        ({"groups": 3}, r"group count is 1 in the ONNX model but 3 in"),
    ],
)
def test_a_conv_that_differs_is_refused_and_the_model_is_untouched(port, setting, message):
    def net(**changes):
        return Net(
            lambda m, x: m.last(m.stem(x)),
            stem=nn.Conv2d(3, 3, 1),
            last=nn.Conv2d(3, 6, 3, **{"padding": 1} | changes),
        )

    target = net(**setting)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(converter.MatchError, match=f"'last'.*{message}|{message} 'last'"):
        port.export(net(), IMAGES).live(target)
    torch.testing.assert_close(target.state_dict(), before, atol=0, rtol=0)


def test_another_epsilon_is_compensated(port):
    def net(eps):
        return nn.Sequential(nn.BatchNorm2d(3, eps), nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, eps))

    port.export(net(1e-5), IMAGES).live(net(0.1))
    port.like(net(0.1), batchnorm_epsilon=0.1)


def test_a_target_without_its_batch_norms(port):
    source = nn.Sequential(square(), nn.BatchNorm1d(6))
    port.export(source, VECTORS).like(nn.Sequential(square()), fold_batchnorm=True)


def test_norms_without_a_scale(port):
    def net():
        norms = nn.InstanceNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4, affine=False)
        return nn.Sequential(nn.Conv2d(3, 4, 3), *norms)

    port.export(net(), IMAGES).both(net())


def test_a_layer_that_is_called_twice(port):
    port.export(chain("a", "b", "a"), VECTORS).live(chain("y", "x", "y", defined="xy"))


@pytest.mark.parametrize("stripped", [True, False])
def test_tied_embeddings(port, stripped):
    def net():
        model = nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 9, bias=False))
        model[2].weight = model[0].weight
        return model

    port.export(net(), torch.tensor([[1, 4, 8]]), stripped).both(net())


def test_plain_parameters(port):
    def block():
        return Net(lambda m, x: x + m.gamma * m.fc(x), fc=square(), gamma=nn.Parameter(torch.ones(6)))

    def net():
        return Net(
            lambda m, x: m.blocks(x + m.position) @ m.projection * m.temperature,
            blocks=nn.Sequential(block(), block(), block()),
            position=nn.Parameter(torch.ones(1, 5, 6)),
            projection=nn.Parameter(torch.ones(6, 4)),
            temperature=nn.Parameter(torch.ones(())),
        )

    port.export(net(), TOKENS, stripped=False).both(net())


def test_layer_scales_go_with_their_blocks(port):
    def net():
        gain = nn.Parameter
        return nn.Sequential(
            *(Net(lambda m, x: x + m.gain * m.fc(x), fc=square(), gain=gain(torch.ones(6))) for _ in range(3))
        )

    port.export(net(), TOKENS).both(net())


def test_linear_layers_that_store_their_weight_as_in_by_out(port):
    def linear(inputs, outputs):
        weight, bias = nn.Parameter(torch.ones(inputs, outputs)), nn.Parameter(torch.ones(outputs))
        return Net(lambda m, x: torch.addmm(m.bias, x, m.weight), weight=weight, bias=bias)

    def net(make):
        return nn.Sequential(make(6, 6), nn.Tanh(), make(6, 4))

    port.export(net(linear), VECTORS, stripped=False).both(net(linear))
    port.both(net(nn.Linear))


def attend(query, key, value):
    return (query @ key.transpose(-1, -2)).softmax(-1) @ value


def fused(name, *order):
    def compute(self, x):
        parts = dict(zip(order, getattr(self, name)(x).chunk(3, -1)))
        return attend(parts["q"], parts["k"], parts["v"])

    return Net(compute, **{name: nn.Linear(6, 18)})


def separate():
    return Net(
        lambda m, x: attend(value=m.v(x), key=m.k(x), query=m.q(x)), k=square(), v=square(), q=square()
    )


def test_fused_rows_are_traced_and_not_assumed(port):
    port.export(fused("proj", "v", "q", "k"), TOKENS).both(separate())
    port.both(fused("vqk", "v", "q", "k"))
    with pytest.raises(converter.MatchError, match="in the order value, query, key"):
        port.like(fused("qkv", "q", "k", "v"))


def test_a_fused_target_is_filled_in_the_order_of_its_name(port):
    port.export(separate(), TOKENS).both(fused("kvq", "k", "v", "q"))
    port.both(fused("c_attn", "q", "k", "v"))


def test_an_unused_weight_stops_the_run_until_it_is_dropped(port):
    table = torch.arange(30.0).sin().reshape(5, 6)
    source = Net(lambda m, x: m.fc(x + m.table), fc=square(), table=nn.Parameter(table.clone()))
    port.export(source, TOKENS, stripped=False)
    target = Net(lambda m, x: m.fc(x + source.table), fc=square())
    with pytest.raises(converter.MatchError, match=r"(?s)no place.*table \[5, 6\].*drop"):
        port.like(target)
    port.like(target, config={"rules": [{"drop": "table"}]})


def test_a_template_that_fits_two_frameworks_needs_the_layout(port):
    port.export(nn.Sequential(nn.Conv2d(3, 4, 3)), IMAGES)
    with pytest.raises(converter.MatchError, match="--layout pytorch or mlx"):
        np.savez(
            port.folder / "like.npz",
            **{"0.weight": np.zeros((4, 3, 3, 3), "f4"), "0.bias": np.zeros(4, "f4")},
        )
        converter.match(port.path, port.folder / "like.npz")
    port.like(nn.Sequential(nn.Conv2d(3, 4, 3)), layout="pytorch")


def test_the_command_writes_a_config_with_its_evidence(port):
    port.export(separate(), TOKENS)
    template = save_template(separate(), port.folder / "like.safetensors")
    arguments = "match", port.path, "--like", template, "-o", port.folder / "port.yaml"
    assert run(*arguments).returncode == 0
    assert (
        "MatMul#2: q  # its place in the module tree; is the query" in (port.folder / "port.yaml").read_text()
    )
    assert "--force" in run(*arguments).stderr

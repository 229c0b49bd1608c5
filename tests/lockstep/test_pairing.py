"""Which weight goes where is settled by values: names, order of definition and storage do not matter."""

from itertools import permutations

import pytest
import torch
from torch import nn

import converter
from tests.lockstep.small import IDS, Export, vector
from tests.support.ports import IMAGES, TOKENS, VECTORS, Net, chain, square
from tests.zoo import ARCHITECTURES
from tests.zoo.export import EXPORTERS, export, randomised_source


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_that_was_written_again_in_another_way(name, exporter, tmp_path):
    target, inputs = ARCHITECTURES[name].target(), ARCHITECTURES[name].inputs()
    assert converter.load_into(target, export(name, exporter, True, tmp_path)).proved
    with torch.no_grad():
        expected = randomised_source(name)(*inputs)
        assert (target(*inputs) - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_misleading_names_change_nothing():
    Export(chain("fc1", "fc2"), VECTORS, stripped=False).into(chain("fc2", "fc1", defined=["fc1", "fc2"]))


@pytest.mark.parametrize("order", list(permutations("abc")))
def test_parallel_branches_are_told_apart_where_they_join(order):
    def net(order):
        def compute(m, x):
            y = {name: getattr(m, name)(x) for name in order}
            return m.last(y["a"].tanh() * y["b"] + y["c"].sigmoid())

        return Net(compute, a=square(), b=square(), c=square(), last=square())

    Export(net("abc"), VECTORS).exactly_into(net(order))


def test_equal_heads_are_told_apart_by_the_outputs():
    def net(first):
        def compute(m, x):
            y = {name: getattr(m, name)(x) for name in (first, "ab".replace(first, ""))}
            return y["a"], y["b"]

        return Net(compute, a=square(), b=square())

    Export(net("a"), VECTORS).exactly_into(net("b"))


def test_a_layer_that_is_called_twice():
    Export(chain("a", "b", "a"), VECTORS).into(chain("y", "x", "y", defined="xy"))


def test_two_equal_towers_share_the_files_weights():
    def towers(second):
        return Net(
            lambda m, x: m.a(x) * getattr(m, second)(x.tanh()),
            a=square(),
            **{second: square()} if second != "a" else {},
        )

    Export(towers("a"), VECTORS).into(towers("b"))


def test_tied_embeddings():
    def net():
        model = nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 9, bias=False))
        model[2].weight = model[0].weight
        return model

    Export(net(), IDS).exactly_into(net())


def test_tokens_tables_and_scales():
    def net():
        def compute(m, x):
            x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.position
            return (x + m.gain * m.fc(x)) @ m.projection * m.temperature

        parts = {"token": vector(1, 1, 6), "position": vector(1, 6, 6), "projection": vector(6, 6)}
        return Net(compute, fc=square(), gain=vector(6), temperature=vector(), **parts)

    Export(net(), TOKENS, do_constant_folding=False).exactly_into(net())


def test_square_matrices_follow_the_models_own_arithmetic():
    own = Net(lambda m, x: torch.addmm(m.bias, x, m.weight), weight=vector(6, 6), bias=vector(6))
    Export(square(), VECTORS).into(own)
    Export(own, VECTORS).into(square())


def attend(query, key, value):
    return (query @ key.transpose(-1, -2)).softmax(-1) @ value


def fused(order, heads=1):
    def compute(m, x):
        parts = m.proj(x).unflatten(-1, (heads, 3, -1)).permute(3, 0, 2, 1, 4)
        return m.out(attend(*(parts[order.index(role)] for role in "qkv")).transpose(1, 2).flatten(2))

    return Net(compute, proj=nn.Linear(6, 18), out=square())


def separate(heads=1, scale=1.0):
    def compute(m, x):
        v, k, q = (layer(x).unflatten(-1, (heads, -1)).transpose(1, 2) for layer in (m.v, m.k, m.q))
        return m.out(attend(q if scale == 1 else q * scale, k, v).transpose(1, 2).flatten(2))

    return Net(compute, k=square(), v=square(), q=square(), out=square())


@pytest.mark.parametrize("heads", [1, 2])
def test_projections_are_cut_joined_and_reordered(heads):
    Export(fused("vqk", heads), TOKENS).into(separate(heads))
    Export(separate(heads), TOKENS).into(fused("kvq", heads))
    Export(fused("vqk", heads), TOKENS).into(fused("qkv", heads))


def test_a_scale_that_only_one_model_has_folded_in():
    Export(separate(), TOKENS).into(separate(scale=0.3))
    Export(separate(scale=0.3), TOKENS).into(separate())


def test_cross_attention_fills_its_packed_matrix_from_parts():
    def net():
        attention = nn.MultiheadAttention(6, 2, batch_first=True)
        return Net(lambda m, x: m.attention(x[:, :2], *[x.tanh()] * 2)[0], attention=attention)

    Export(net(), TOKENS).exactly_into(net())


def test_rotary_embeddings_that_pair_neighbours_or_halves():
    angles = torch.arange(5.0)[:, None] * 0.7 ** torch.arange(4.0)

    def net(neighbours):
        def rotate(x):
            a, b = (x[..., ::2], x[..., 1::2]) if neighbours else x.chunk(2, -1)
            turned = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
            return torch.stack(turned, -1).flatten(-2) if neighbours else torch.cat(turned, -1)

        def compute(m, x):
            q, k, v = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in (m.q, m.k, m.v))
            return m.out(attend(rotate(q), rotate(k), v).transpose(1, 2).flatten(2))

        return Net(compute, **{name: nn.Linear(6, 16) for name in "qkv"}, out=nn.Linear(16, 3))

    Export(net(True), TOKENS).into(net(False))
    Export(net(False), TOKENS).into(net(True))


def test_a_concat_in_the_other_order():
    def net(step):
        layers = {"a": nn.Conv2d(3, 4, 1), "b": nn.Conv2d(3, 5, 3, padding=1), "last": nn.Conv2d(9, 2, 3)}
        return Net(lambda m, x: m.last(torch.cat([m.a(x), m.b(x)][::step], 1).relu()), **layers)

    Export(net(1), IMAGES).into(net(-1))


def test_a_depthwise_conv_as_shifted_products():
    def shifted(m, x):
        return m.last(sum(x[..., at : at + 4] * m.taps[at, :, None] for at in range(3)).transpose(1, 2))

    conv = Net(
        lambda m, x: m.last(m.conv(x).transpose(1, 2)),
        conv=nn.Conv1d(5, 5, 3, groups=5, bias=False),
        last=nn.Linear(5, 2),
    )
    Export(conv, TOKENS).into(Net(shifted, taps=vector(3, 5), last=nn.Linear(5, 2)))


def test_a_position_table_that_starts_at_another_row():
    def net(offset):
        return Net(
            lambda m, x: m.fc(x + m.table(torch.arange(x.shape[1]) + offset)),
            table=nn.Embedding(20 + offset, 6),
            fc=square(),
        )

    source = Export(net(2), TOKENS, dynamic_axes={"x": {1: "length"}})
    source.into(target := net(0))
    assert torch.equal(target.table.weight, source.source.table.weight[2:])


def test_writes_through_views_are_followed():
    def net():
        def compute(m, x):
            y = torch.zeros(2, 12)
            y[:, :6] = m.a(x)
            y[:, 6:] += m.b(x).relu_()
            y[0].mul_(m.gain)
            return m.last(y)

        return Net(compute, a=square(), b=square(), gain=vector(12), last=nn.Linear(12, 3))

    Export(net(), VECTORS).exactly_into(net())


def test_a_scripted_model_and_one_in_inference_mode():
    def net():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.BatchNorm2d(4), nn.Linear(6, 2))

    source = Export(net(), IMAGES)
    source.exactly_into(torch.jit.script(net()))
    source.into(Net(torch.inference_mode()(lambda m, x: m.inner(x)), inner=net()))


def test_a_table_of_whole_numbers_is_taken_from_the_file():
    def net(order):
        model = Net(lambda m, x: m.fc(x) + x[:, m.order], fc=square())
        model.register_buffer("order", torch.tensor(order))
        return model

    Export(net([3, 1, 0, 5, 2, 4]), VECTORS).exactly_into(net([0, 1, 2, 3, 4, 5]))


def test_a_learned_number_that_the_search_looked_ahead_to():
    def net(factor):
        return Net(
            lambda m, x: m.out(factor(m.a(x) * m.gain).tanh()), a=square(), gain=vector(), out=square()
        )

    assert Export(net(lambda y: y * 0.5), VECTORS).into(net(lambda y: y)).proved


def test_indices_that_the_search_looked_ahead_to():
    def net(pair, **layers):
        def compute(m, x):
            both = pair(m, x).reshape(-1, 6)
            chosen = m.router(x).tanh().argmax(-1).flatten() + 2 * torch.arange(len(both) // 2)
            return both[chosen]

        return Net(compute, router=nn.Linear(6, 2), **layers)

    source = net(lambda m, x: torch.cat([m.a(x), m.b(x)], -1), a=square(), b=square())
    target, stops = net(lambda m, x: m.wide(x), wide=nn.Linear(6, 12)), []
    Export(source, TOKENS).into(target, progress=lambda done, total: stops.append(done))
    assert torch.equal(target.router.weight, source.router.weight)
    assert len(stops) == len(set(stops)), "the search had to go back"

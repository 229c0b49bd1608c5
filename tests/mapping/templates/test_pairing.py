"""What a template pairs and what it refuses."""

import random
import time
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import converter
from tests.support.models import model_bytes
from tests.support.ports import IMAGES, TOKENS, VECTORS, Net, chain, square


def refused(pattern="has no certain place"):
    return pytest.raises(converter.MatchError, match=f"(?s){pattern}")


def inside(name, module):
    return Net(lambda m, x: getattr(m, name)(x), **{name: module})


@pytest.mark.parametrize(("own", "theirs"), [("", ""), ("model", ""), ("", "net"), ("model", "net")])
def test_names_are_equal_up_to_a_prefix(port, own, theirs):
    def net(prefix):
        return inside(prefix, chain("up3", "up1", "up2")) if prefix else chain("up3", "up1", "up2")

    port.export(net(own), TOKENS).like(net(theirs))


def test_neither_order_nor_numbers_nor_words_are_evidence(port):
    port.export(chain("a", "b"), VECTORS, stripped=True)
    for names in [("fc1", "fc2"), ("stem", "head"), ("0", "1")]:
        with refused():
            port.like(chain(*names))
    assert not port.output.exists()


def test_names_that_only_coincide_settle_nothing(port):
    with refused():
        port.export(chain("fc1", "fc2", "fc3"), VECTORS).like(chain("fc0", "fc1", "fc2"))


def test_two_lists_have_only_their_numbers_in_common(port):
    with refused():
        port.export(inside("up", chain("0", "1")), VECTORS).like(inside("down", chain("1", "0")))


def test_the_config_settles_what_is_open(port):
    port.export(chain("a", "b", "c"), VECTORS, stripped=True)
    with refused():
        port.like(chain("z", "x", "y"), config={"layers": {"Gemm#0": "z"}})
    port.like(chain("z", "x", "y"), config={"layers": {"Gemm#0": "z", "Gemm#1": "x"}})


def test_the_config_overrides_equal_names(port):
    port.export(chain("a", "b"), VECTORS).like(chain("b", "a"), config={"layers": {"a": "b"}})


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"a": "bb"}, "no layer 'bb'; did you mean 'b'"),
        ({"a": "a", "b": "a"}, "more than one layer"),
        ({"a": {"name": "a", "batchnorm": "b"}}, "no free batch norm"),
        ({"a.query": "a"}, "only a run shows"),
    ],
)
def test_a_pin_that_cannot_hold_is_the_configs_fault(port, layers, message):
    with pytest.raises(converter.ConfigError, match=message):
        port.export(chain("a", "b"), VECTORS).like(chain("a", "b"), config={"layers": layers})


def test_a_refusal_lists_everything_and_ends_with_the_way_out(port):
    port.export(chain(*(f"a{n}" for n in range(40))), VECTORS, stripped=True)
    with refused() as caught:
        port.like(chain(*(f"b{n}" for n in range(40))))
    problems = caught.value.problems
    assert sum("has no certain place" in problem for problem in problems) == 40
    assert "nothing fills 'b{0..39}.weight' [6, 6] for certain" in problems
    assert "--like package.module:factory" in problems[-1]
    assert "layers:" not in str(caught.value)


def test_both_sides_leftovers_are_listed(port):
    port.export(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3)), VECTORS)
    with refused(r"Gemm#1.*\[3, 4\].*namesake.*fills '1.weight' \[5, 4\]"):
        port.like(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 5)))


def test_shapes_that_occur_once_need_no_names(port):
    def net(a, b, c):
        layers = {a: nn.Linear(6, 4), b: nn.LayerNorm(4), c: nn.Linear(4, 6)}
        return Net(lambda m, x: getattr(m, c)(getattr(m, b)(getattr(m, a)(x))), **layers)

    port.export(net(*"abc"), TOKENS, stripped=True).like(net(*"zyx"))
    port.export(net(*"abc"), TOKENS).like(net(*"cba"))


def test_a_port_by_shapes_is_right_or_refused(port):
    verdicts = set()
    for seed in range(12):
        rng = random.Random(seed)
        widths = [6, *rng.choices([4, 5, 6], k=3)]

        def net(names, widths=widths):
            layers = dict(zip(names, map(nn.Linear, widths, widths[1:])))
            return Net(lambda m, x: nn.Sequential(*layers.values())(x), **layers)

        port.export(net(rng.sample("abc", 3)), VECTORS, stripped=True)
        is_certain = len(set(pairwise(widths))) == 3
        verdicts.add(is_certain)
        if is_certain:
            port.like(net(rng.sample("abc", 3)))
        else:
            with refused():
                port.like(net(rng.sample("abc", 3)))
    assert verdicts == {True, False}


def test_a_bias_is_never_dropped_and_a_missing_one_is_zero(port):
    with refused("the bias of Gemm#0"):
        port.export(nn.Sequential(square()), VECTORS).like(nn.Sequential(square(bias=False)))
    port.export(nn.Sequential(square(bias=False)), VECTORS).like(nn.Sequential(square()))


@pytest.mark.parametrize("stripped", [False, True])
def test_a_model_that_is_one_layer(port, stripped):
    port.export(square(), VECTORS, stripped).like(square())


def test_norms_without_a_scale(port):
    def net():
        norms = nn.InstanceNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4, affine=False)
        return nn.Sequential(nn.Conv2d(3, 4, 3), *norms)

    port.export(net(), IMAGES).like(net())


@pytest.mark.parametrize("stripped", [False, True])
def test_layers_that_are_called_twice(port, stripped):
    def net():
        return Net(lambda m, x: m.norm(m.fc(m.norm(m.fc(x)))), norm=nn.LayerNorm(6), fc=square())

    port.export(net(), TOKENS, stripped).like(net())


@pytest.mark.parametrize("stripped", [False, True])
@pytest.mark.parametrize("held", [["0.weight", "2.weight"], ["0.weight"], ["2.weight"]])
def test_tied_embeddings(port, stripped, held):
    def net():
        model = nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 9, bias=False))
        model[2].weight = model[0].weight
        return model

    target = net()
    port.export(net(), torch.tensor([[1, 4, 8]]), stripped).like(
        target, dict.fromkeys(held, target[0].weight)
    )


def test_a_tied_head_with_a_bias_of_its_own(port):
    def net():
        head = Net(lambda m, x: m.decoder(m.fc(x)), fc=square(), decoder=nn.Linear(6, 9))
        model = nn.Sequential(nn.Embedding(9, 6), head)
        head.decoder.weight, head.bias = model[0].weight, head.decoder.bias
        return model

    target = net()
    port.export(net(), torch.tensor([[1, 4, 8]])).like(target, dict(target.named_parameters()))


def plain_parameters():
    def block():
        return Net(lambda m, x: x + m.gamma * m.fc(x), fc=square(), gamma=nn.Parameter(torch.ones(6)))

    return Net(
        lambda m, x: m.blocks(x + m.position) @ m.projection * m.temperature,
        blocks=nn.Sequential(block(), block(), block()),
        position=nn.Parameter(torch.ones(1, 5, 6)),
        projection=nn.Parameter(torch.ones(6, 6)),
        temperature=nn.Parameter(torch.ones(())),
    )


def test_plain_parameters_go_by_the_names_that_they_kept(port):
    port.export(inside("model", plain_parameters()), TOKENS).like(plain_parameters())


def test_a_plain_parameter_does_not_go_by_its_shape(port):
    def net():
        return Net(lambda m, x: x * -m.log.exp(), log=nn.Parameter(torch.ones(5, 6)))

    with refused("has no place.*nothing fills 'log'"):
        port.export(net(), TOKENS, stripped=True).like(net())


def offset_norm():
    def compute(m, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + m.weight)

    return Net(compute, weight=nn.Parameter(torch.ones(6)))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_vector_that_the_exporter_changed_is_not_its_parameter(port, count, dynamo):
    def net():
        return nn.Sequential(*(layer for _ in range(count) for layer in (square(), offset_norm())))

    with refused("changed its weight"):
        port.export(net(), TOKENS, dynamo=dynamo).like(net())


def test_what_the_graph_computes_from_parameters_leaves_them_as_trained(port):
    def net():
        normed = nn.utils.parametrizations.weight_norm
        return nn.Sequential(normed(nn.Conv1d(5, 5, 1)), offset_norm())

    source = net()
    port.export(source, TOKENS)
    torch.onnx.export(source, (port.x,), port.path, dynamo=False, do_constant_folding=False)
    port.like(net())
    torch.testing.assert_close(load_file(port.output), source.state_dict(), atol=0, rtol=0)


def own_linear(inputs, outputs):
    weight, bias = nn.Parameter(torch.ones(inputs, outputs)), nn.Parameter(torch.ones(outputs))
    return Net(lambda m, x: torch.addmm(m.bias, x, m.weight), weight=weight, bias=bias)


def test_a_square_matrix_is_stored_like_its_oblong_neighbours(port):
    def net(make):
        return nn.Sequential(make(6, 6), nn.Tanh(), make(6, 4))

    port.export(net(own_linear), VECTORS).like(net(own_linear))
    port.like(net(nn.Linear))
    with refused("is square"):
        port.export(net(nn.Linear), VECTORS).like(net(own_linear))


def test_a_template_does_not_show_how_a_lone_square_matrix_is_stored(port):
    with refused("is square"):
        port.export(nn.Sequential(own_linear(6, 6)), VECTORS).like(nn.Sequential(own_linear(6, 6)))
    setting = {"name": "0", "variant": "transposed"}
    port.like(nn.Sequential(own_linear(6, 6)), config={"layers": {"0.weight": setting}})
    port.like(nn.Sequential(square()), config={"layers": {"0.weight": "0"}})


@pytest.mark.parametrize("dynamo", [False, True])
def test_stock_attention_and_recurrent_stacks(port, dynamo):
    def net():
        def compute(m, x):
            x = m.own(x, x, x, need_weights=False)[0]
            memory = x.tanh()
            return m.lstm(m.cross(x, memory, memory, need_weights=False)[0])[0]

        own, cross = (nn.MultiheadAttention(6, 2, batch_first=True) for _ in range(2))
        return Net(compute, own=own, cross=cross, lstm=nn.LSTM(6, 3, 3, bidirectional=True))

    port.export(net(), TOKENS, dynamo=dynamo).like(net())


def test_an_unused_weight_stops_the_run_until_it_is_dropped(port):
    source = Net(lambda m, x: m.fc(x + m.table), fc=square(), table=nn.Parameter(torch.ones(5, 6)))
    target = Net(lambda m, x: m.fc(x + source.table), fc=square())
    with refused(r"'table' \[5, 6\] has no place.*drop"):
        port.export(source, TOKENS).like(target)
    result = port.like(target, config={"rules": [{"drop": "table"}]})
    assert result.plan.unwritten()["table"] == "dropped by the config"


def test_a_table_of_angles_needs_no_slot(port):
    source = Net(lambda m, x: m.fc(x) * (m.speeds * x.shape[1]).cos(), fc=square())
    source.register_buffer("speeds", torch.empty(5, 6))
    port.export(source, TOKENS).like(Net(lambda m, x: m.fc(x) * (source.speeds * 5).cos(), fc=square()))


def test_a_buffer_does_not_keep_its_value_while_the_files_may_be_meant_for_it(port):
    def net():
        model = Net(lambda m, x: m.fc((x * m.speeds).sin()), fc=square())
        model.register_buffer("speeds", torch.randn(5, 6))
        return model

    with refused("has no place"):
        converter.load_into(net(), port.export(net(), TOKENS, stripped=True).path, proof=False)
    converter.load_into(target := net(), port.export(net(), TOKENS).path, proof=False)
    port.check(target)


def test_a_slot_that_the_file_lacks_must_be_allowed_to_keep_its_value(port):
    target = chain("a", "b")
    target.pooler = square()
    own = target.pooler.weight.clone()
    with refused("nothing fills 'pooler.weight'"):
        port.export(chain("a", "b"), VECTORS).like(target)
    port.like(target, allow_missing=["pooler"])
    assert torch.equal(target.pooler.weight, own)
    report = str(converter.match(port.path, port.template, allow_missing=["pool*"], layout="pytorch"))
    assert "Kept, 2 tensors (allowed to be missing):\n  pooler.bias\n  pooler.weight" in report


def test_a_template_that_fits_two_frameworks_needs_the_layout(port):
    port.export(nn.Sequential(nn.Conv2d(3, 4, 3)), IMAGES)
    with refused("--layout pytorch or mlx"):
        port.like(nn.Sequential(nn.Conv2d(3, 4, 3)), layout=None)
    port.export(nn.Sequential(nn.Conv2d(3, 4, 2)), IMAGES).like(
        nn.Sequential(nn.Conv2d(3, 4, 2)), layout=None
    )


def test_a_template_gives_its_types(port):
    source = nn.Sequential(square(), nn.Tanh(), nn.BatchNorm1d(6))
    state = {key: value.half() if "weight" in key else value for key, value in source.state_dict().items()}
    converter.convert(port.export(source, VECTORS).path, port.output, like=port.save(state))
    assert {key: x.dtype for key, x in load_file(port.output).items()} == {
        k: x.dtype for k, x in state.items()
    }


def test_minilm_ports_bit_for_bit(tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file, save_file

    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        truth = load_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"the model hub is out of reach: {error}")
    truth = {key: x for key, x in truth.items() if x.dtype.kind == "f" and not key.startswith("pooler")}
    save_file({key: np.zeros_like(x) for key, x in truth.items()}, tmp_path / "like.safetensors")
    ported = converter.convert(path, like=tmp_path / "like.safetensors", dry_run=True).plan.tensors
    assert ported.keys() == truth.keys()
    assert all(np.array_equal(ported[key], x) for key, x in truth.items())


def test_ten_times_the_layers_take_about_ten_times_as_long(tmp_path):
    from onnx.helper import make_node
    from safetensors.numpy import save_file

    def seconds(count, prefix):
        rng = np.random.default_rng(0)
        weights = {f"layers.{n}.weight": rng.random((4, 4), "float32") for n in range(count)}
        nodes = [
            make_node("Gemm", [f"x{n}", name], [f"x{n + 1}"], transB=1) for n, name in enumerate(weights)
        ]
        save_file(
            {key.replace("layers", prefix): x for key, x in weights.items()}, tmp_path / "t.safetensors"
        )
        model, started = model_bytes(weights, nodes), time.process_time()
        with nullcontext() if prefix == "layers" else refused():
            converter.match(model, tmp_path / "t.safetensors", layout="pytorch")
        return time.process_time() - started

    for prefix in ("layers", "blocks"):
        assert seconds(4000, prefix) < 30 * seconds(400, prefix)

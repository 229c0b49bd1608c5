"""Every parameter and every weight is accounted for, and a refusal leaves the model as it was."""

import re
import shlex

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import converter
from converter.lockstep import search
from tests.lockstep.small import Export, vector
from tests.support.ports import IMAGES, TOKENS, VECTORS, Net, chain, square


def test_a_parameter_that_inference_never_reads_keeps_its_value():
    target = Net(lambda m, x: m.fc(x), fc=square(), training_head=nn.Linear(6, 2))
    before = target.training_head.weight.clone()
    match = Export(square(), VECTORS).into(target)
    assert torch.equal(target.training_head.weight, before)
    assert set(match.kept) == {"training_head.weight", "training_head.bias"}
    assert "training_head.weight" in str(match)


def test_a_parameter_that_feeds_only_another_output_needs_the_printed_flag():
    source, target = (
        Export(square(), VECTORS),
        Net(lambda m, x: (m.fc(x), m.pooler(x)), fc=square(), pooler=nn.Linear(6, 2)),
    )
    error = source.refuses(target, "pooler.weight")
    (pattern,) = shlex.split(re.search("--allow-missing (.*)", str(error))[1])
    match = converter.load_into(target, source.data, allow_missing=[pattern])
    assert set(match.kept) == {"pooler.weight", "pooler.bias"}
    torch.testing.assert_close(target(source.x)[0], source.expected)


def test_a_table_of_which_the_file_has_only_some_rows():
    source = Export(Net(lambda m, x: m.fc(x + m.table), fc=square(), table=vector(5, 6)), TOKENS)
    target = Net(lambda m, x: m.fc(x + m.table[: x.shape[1]]), fc=square(), table=vector(50, 6))
    source.refuses(target, r"(?s)only a part.*table.*--allow-missing table")
    source.into(target, allow_missing=["table"])
    assert (target.table[5:] == 1).all()


def test_weights_that_the_exporter_computed_away_are_named():
    def net():
        return Net(lambda m, x: m.fc(x + m.code(torch.eye(6)[:5])), fc=square(), code=square())

    source = Export(Net(lambda m, x: m.fc(x + m.table), fc=square(), table=vector(5, 6)), TOKENS)
    source.refuses(net(), r"computed from code\.weight")
    Export(net(), TOKENS, do_constant_folding=False).exactly_into(net())


def branching_file():
    """y = x @ a if the flag is set, and otherwise x @ b."""
    weights = dict(zip("ab", np.random.default_rng(0).standard_normal((2, 6, 6), np.float32)))

    def value(name, code=TensorProto.FLOAT, shape=(2, 6)):
        return helper.make_tensor_value_info(name, code, shape)

    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node("MatMul", ["x", name], [side])], side, [], [value(side)]
        )
        for side, name in (("then", "a"), ("else", "b"))
    }
    inputs = [value("x"), value("flag", TensorProto.BOOL, ())]
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(
        [helper.make_node("If", ["flag"], ["y"], **branches)], "g", inputs, [value("y")], stored
    )
    return helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
    ).SerializeToString(), weights


class Branching(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.layers = nn.ModuleList(square(bias=False) for _ in names)

    def forward(self, x, flag):
        return self.layers[0 if flag else -1](x)


def test_both_branches_of_an_if_are_filled():
    data, weights = branching_file()
    converter.load_into(target := Branching("ab"), data)
    for layer, array in zip(target.layers, weights.values()):
        assert np.array_equal(layer.weight.detach().T, array)


def test_a_branch_that_the_model_lacks_is_never_passed_over():
    data, _ = branching_file()
    with pytest.raises(converter.MatchError, match=r"(?s)use these weights of the file:\n  b\n"):
        converter.load_into(Branching("a"), data)
    match = converter.load_into(Branching("a"), data, inputs={"flag": np.array(True)})
    assert re.search(r"Not proved.*\n  b", str(match))
    assert converter.load_into(Branching("a"), data, config={"rules": [{"drop": "b"}]}).proved


def test_a_model_whose_code_follows_the_data():
    def net(is_sparse):
        def compute(m, x):
            x = x.flatten(0, 1)
            chosen = m.router(x).argmax(-1)
            y = torch.zeros_like(x)
            for number, expert in enumerate(m.experts):
                if is_sparse and number not in chosen.tolist():
                    continue
                (rows,) = torch.where(chosen == number)
                y = y.index_put((rows,), expert(x[rows]))
            return m.last(y)

        return Net(
            compute, router=nn.Linear(6, 3), experts=nn.ModuleList(square() for _ in range(3)), last=square()
        )

    Export(net(False), (4, 9, 6)).exactly_into(net(True))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"stride": 2, "padding": 5}, r"stride is \[1, 1\] in the ONNX model but \[2, 2\]"),
        ({"padding": 2, "dilation": 2}, r"dilation is \[1, 1\] in the ONNX model but \[2, 2\]"),
        ({"groups": 3}, r"group count is 1 in the ONNX model but 3 in"),
        ({"padding": 0}, r"padding is \[1, 1, 1, 1\] in the ONNX model but \[0, 0, 0, 0\]"),
    ],
)
def test_a_conv_that_differs_is_named_with_its_node(setting, message):
    def net(**changes):
        last = nn.Conv2d(3, 6, 3, **{"padding": 1} | changes)
        return Net(lambda m, x: m.last(m.stem(x)), stem=nn.Conv2d(3, 3, 1), last=last)

    Export(net(), IMAGES, stripped=False).refuses(net(**setting), f"'last'.*'/last/Conv'.*{message}")


def test_a_norm_with_another_epsilon_is_named():
    def net(eps):
        return nn.Sequential(square(), nn.LayerNorm(6, eps), square())

    for eps in (0.1, 1e-3):
        Export(net(1e-5), VECTORS, opset_version=17).refuses(
            net(eps), f"(?s)'?1'?.*epsilon is 1e-05.* but {eps}"
        )


def test_a_layer_of_another_size_is_named():
    source = Export(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3), nn.Linear(3, 2)), VECTORS)
    source.refuses(
        nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 5), nn.Linear(5, 2)), r"'1'.*\[5, 4\].*\[3, 4\]"
    )


def test_a_learned_number_without_a_place_is_refused():
    source = Net(lambda m, x: m.fc(x).tanh() * m.gain, fc=square(), gain=vector(1))
    Export(source, VECTORS).refuses(nn.Sequential(square(), nn.Tanh()), "ONNX model applies Mul")


def test_an_exception_in_the_model_is_shown():
    def compute(m, x):
        raise KeyError("no such setting")

    with pytest.raises(
        converter.WeightportError, match=r"(?s)KeyError.*no such setting.*test_accounts"
    ) as caught:
        converter.load_into(Net(compute, fc=square()), Export(square(), VECTORS).data)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_search_that_goes_nowhere_stops_at_its_bound(monkeypatch):
    def net(join):
        branches = nn.ModuleList(square() for _ in range(9))
        return Net(
            lambda m, x: m.last(join(sum(layer(x).tanh() * n for n, layer in enumerate(m.branches, 1)))),
            branches=branches,
            last=square(),
        )

    monkeypatch.setattr(search, "MOST_TRIES", 20)
    Export(net(torch.sin), VECTORS).refuses(net(torch.cos), "no other pairing .* tries")


def test_a_configs_pairings_hold_and_are_proved():
    def net():
        return Net(lambda m, x: m.a(x) + m.b(x), a=square(bias=False), b=square(bias=False))

    source = Export(net(), VECTORS)
    source.into(target := net(), config={"layers": {"linear#0": "b"}})
    assert torch.equal(target.b.weight, source.source.a.weight)
    wrong = {"layers": {"linear#0": "b", "linear#1": "a"}}
    Export(chain("a", "b"), VECTORS).refuses(chain("a", "b"), "the config pairs it", config=wrong)
    with pytest.raises(converter.ConfigError, match="no layer 'c'"):
        converter.load_into(net(), source.data, config={"layers": {"linear#0": "c"}})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_model_keeps_its_type_and_its_mode(dtype):
    def net():
        return nn.Sequential(square(), nn.LayerNorm(6), nn.Dropout(), square())

    source, target = Export(net(), VECTORS), net().to(dtype).train()
    converter.load_into(target, source.data)
    assert target[2].training
    torch.testing.assert_close(target.state_dict(), source.source.to(dtype).state_dict(), atol=0, rtol=0)


def test_the_search_reports_its_progress():
    seen = []
    Export(chain(*"abc"), VECTORS).into(chain(*"abc"), progress=lambda done, total: seen.append(done / total))
    assert seen == sorted(seen) and seen[0] == 0 and seen[-1] > 0.8


def test_an_output_whose_length_the_weights_decide():
    def net():
        def compute(m, x):
            counts = (4 * m.duration(x).sigmoid()).round().long()[:, 0] + 1
            return m.head(x.repeat_interleave(counts, 0))

        return Net(compute, duration=nn.Linear(6, 1), head=nn.Linear(6, 3))

    export, target = Export(net(), (9, 6)), net()
    nn.init.constant_(target.duration.bias, -9)
    export.exactly_into(target)


def test_an_empty_parameter_is_no_place_for_an_empty_constant():
    def net(**more):
        return Net(
            lambda m, x: nn.functional.interpolate(m.conv(x), scale_factor=2), conv=nn.Conv2d(3, 4, 1), **more
        )

    match = Export(net(), IMAGES, opset_version=11).into(net(marker=vector(0)))
    assert list(match.kept) == ["marker"]

import numpy as np
import pytest
import torch
from torch import nn

import converter
from converter.proof.inputs import Trial, branch_feeds, fresh_feed
from converter.proof.outputs import output_pairings
from tests.proof.ports import Function, exported, feeds, from_text, reference_of, taking

CACHE = ("FLOAT", ["batch", 2, "past", 4])
DECODER = {
    "input_ids": ("INT64", ["batch", "length"]),
    "attention_mask": ("INT64", ["batch", "total"]),
    "position_ids": ("INT64", ["batch", "length"]),
    "past_key_values.0.key": CACHE,
    "past_key_values.0.value": CACHE,
    "use_cache_branch": ("BOOL", [1]),
}


class Decoder(nn.Module):
    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None): ...


def test_caches_start_empty_and_the_port_is_spared_them():
    feed = feeds(taking(**DECODER), Decoder())[0]
    assert feed.onnx["past_key_values.0.key"].shape == (1, 2, 0, 4)
    assert feed.onnx["use_cache_branch"].tolist() == [False]
    assert feed.onnx["attention_mask"].tolist() == [[1] * 8]
    assert list(feed.ported) == ["input_ids", "attention_mask", "position_ids"]


def test_a_given_cache_lengthens_the_mask_and_shifts_the_positions():
    shapes = {"past_key_values.0.key": (3, 2, 5, 4), "input_ids": (3, 2)}
    feed = feeds(taking(**DECODER), Decoder(), shapes=shapes)[0]
    assert feed.ported["past_key_values.0.value"].shape == (3, 2, 5, 4)
    assert feed.onnx["attention_mask"].shape == (3, 7)
    assert feed.onnx["position_ids"].tolist() == [[5, 6]] * 3
    assert feed.onnx["use_cache_branch"].all()


def test_a_port_may_lack_a_mask_that_hides_nothing_but_not_a_given_one():
    class TokensOnly(nn.Module):
        def forward(self, tokens): ...

    source = taking(input_ids=DECODER["input_ids"], attention_mask=DECODER["attention_mask"])
    assert ["input_ids"] in [list(feed.ported) for feed in feeds(source, TokensOnly())]
    given = feeds(source, TokensOnly(), inputs={"attention_mask": [[1, 0]]})
    assert all("attention_mask" in feed.ported for feed in given)


@pytest.mark.parametrize("seed", range(8))
def test_indices_are_distinct_and_reach_both_rows_of_a_small_table(seed):
    source = from_text(
        "g (int64[1, n] a, int64[1, n] b) => (float[1, n] y)"
        "{ p = Gather(words, a) q = Gather(types, b) y = Add(p, q) }",
        words=np.ones(50, "f4"),
        types=np.ones(2, "f4"),
    )
    feed = feeds(source, seed=seed)[0].onnx
    assert len(set(feed["a"].flat)) == 8
    assert feed["a"].min() > 3 and feed["a"].max() < 50
    assert set(feed["b"].flat) == {0, 1}


def test_an_export_that_runs_only_at_its_traced_length_is_verified(tmp_path):
    model = Function(lambda x: x.reshape(1, 37, 2, 3).sum(-1))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {1: "length"}}}
    result = converter.verify(exported(tmp_path / "m.onnx", model, torch.ones(1, 37, 6), **axes), model)
    assert (bool(result), result.inputs) == (True, {"x": (1, 37, 6)})


def test_a_table_of_positions_tells_the_length_before_a_strided_conv(tmp_path):
    table = torch.randn(150, 4)
    model = nn.Sequential(nn.Conv1d(2, 4, 3, 2, 1), Function(lambda x: x.transpose(1, 2) + table))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {2: "frames"}}}
    result = converter.verify(exported(tmp_path / "m.onnx", model, torch.ones(1, 2, 300), **axes), model)
    assert (bool(result), result.inputs) == (True, {"x": (1, 2, 300)})


def test_a_waveform_is_long_enough_for_its_convs(tmp_path):
    model = nn.Sequential(nn.Unflatten(0, (1, 1)), nn.Conv1d(1, 2, 10, 5), nn.Conv1d(2, 2, 3, 4))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {1: "samples"}}}
    feed = feeds(exported(tmp_path / "m.onnx", model, torch.ones(1, 400), **axes))[0]
    assert model(torch.tensor(feed.onnx["x"])).shape == (1, 2, 8)


def test_a_keras_model_states_its_own_size(tmp_path):
    keras = pytest.importorskip("keras")
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    path = exported(tmp_path / "m.onnx", nn.Conv2d(2, 2, 1), torch.ones(1, 2, 4, 4), **axes)
    feed = feeds(path, keras.Sequential([keras.Input((10, 12, 2)), keras.layers.Conv2D(2, 1)]))[0]
    assert (feed.onnx["x"].shape, feed.ported["x"].shape) == ((1, 2, 10, 12), (1, 10, 12, 2))


def test_a_graph_that_gives_nan_on_noise_gets_another_range(tmp_path):
    model = Function(lambda x: (x * 3 + 1).tanh().log())
    assert converter.verify(exported(tmp_path / "m.onnx", model, torch.ones(1, 50)), model)


def test_settings_come_from_comparisons_and_branches_try_the_others():
    source = from_text(
        "g (float[1, n] x, int64 rate, bool flag) => (bool y) { y = Equal(rate, usual) }", usual=16000
    )
    found, reference = feeds(source), reference_of(source)
    assert 1 < len(found) <= 48
    assert found[0].onnx["rate"] == 16000
    others = {(int(f.onnx["rate"]), bool(f.onnx["flag"])) for f in branch_feeds(reference, Trial(), found[0])}
    assert {(8000, True), (16000, False)} <= others


def test_a_setting_is_followed_through_the_choice_of_its_element():
    source = from_text(
        "g (int64[1] rate) => (bool y) { one = Gather(rate, first) y = Equal(one, usual) }",
        first=0,
        usual=16000,
    )
    assert feeds(source)[0].onnx["rate"] == 16000


def test_a_fresh_feed_changes_only_what_was_made_up():
    source, trial = taking(a=("FLOAT", [1, 9]), b=("FLOAT", [1, 9])), Trial({"b": np.ones((1, 9))})
    first = feeds(source, inputs=trial.inputs)[0]
    fresh = [fresh_feed(reference_of(source), trial, first, round) for round in range(2)]
    assert len({feed.onnx["a"].tobytes() for feed in (first, *fresh)}) == 3
    assert all((feed.ported["b"] == 1).all() for feed in fresh)


def test_outputs_pair_by_name_then_by_shape():
    expected = {"logits": (1, 8, 5), "score": (1, 1), "present.0.key": (1, 2, 8, 4)}
    actual = {"hidden": (1, 8, 7), "0": (), "logits": (1, 8, 5), "1": (1,)}
    found = list(output_pairings(expected, actual, Trial(), False))
    assert found == [{"logits": "logits", "score": place} for place in "01"]


def test_an_output_without_a_counterpart_prints_the_flag():
    expected, actual = {"boxes": (1, 4, 6), "masks": (1, 9)}, {"": (1, 6, 4)}
    with pytest.raises(converter.MatchError, match=r"(?s)'masks' \[1, 9\].*--outputs boxes$"):
        output_pairings(expected, actual, Trial(), True)
    assert next(output_pairings(expected, actual, Trial(outputs=["boxes"]), True)) == {"boxes": ""}


@pytest.mark.parametrize(
    ("shape", "steps", "axis"),
    [
        ("[1, c, 8, 8]", "m = Sigmoid(x)", 1),
        ("[1, 8, 8, c]", "t = Transpose<perm = [0, 1, 3, 2]>(x) m = Transpose<perm = [0, 2, 1, 3]>(t)", -1),
        ("[1, 8, c, 8]", "m = Transpose<perm = [0, 2, 1, 3]>(x)", None),
    ],
)
def test_an_inputs_channels_are_followed_to_the_first_conv(shape, steps, axis):
    source = from_text(
        f"g (float{shape} x) => (float[1, 2, 8, 8] y) {{ {steps} y = Conv(m, w) }}",
        w=np.ones((2, 5, 1, 1), "f4"),
    )
    role = reference_of(source).roles["x"]
    assert (role.channel_axis, role.widths) == (axis, ((axis, 5),) if axis else ())


def test_a_first_axis_that_is_no_batch_is_also_tried_longer():
    source = taking(nodes=("FLOAT", ["num_nodes", 4]), scale=("FLOAT", ["batch", 1]))
    tried = {(len(feed.onnx["nodes"]), len(feed.onnx["scale"])) for feed in feeds(source)}
    assert tried == {(1, 1), (8, 1)}

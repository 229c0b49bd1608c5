"""If, Loop and Scan become Python's own control flow."""

import numpy as np
import pytest

from tests.generation.generated import LAYOUTS, generated, outputs
from tests.generation.graphs import Graph, assert_close, truth

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def check(model, layout, folder, *feeds):
    result, module = generated(model, folder, layout, inputs=feeds[0])
    loaded = module["load"]()
    for feed in feeds:
        assert_close(outputs(layout, loaded, feed), truth(model, feed))
    return result


def test_a_branch_on_data_with_a_weight_that_both_share(layout, rng, tmp_path):
    g, yes, no = Graph(), Graph("yes"), Graph("no")
    x, rate = g.input("x", ["batch", 3]), g.input("rate", [], "int64")
    shared = g.constant(rng.normal(size=(3, 3)))
    arms = (
        yes.proto(yes.Relu(yes.MatMul(x, shared))),
        no.proto(no.MatMul(no.MatMul(x, shared), rng.normal(size=(3, 5)))),
    )
    model = g.model(g.Tanh(g.If(g.Equal(rate, 8), then_branch=arms[0], else_branch=arms[1])))
    sample = rng.normal(size=(2, 3)).astype("f4")
    result = check(model, layout, tmp_path, [sample, np.array(8)], [sample, np.array(9)])
    assert "else:" in result.source and len(result.plan.entries) == 2


def test_a_branch_on_a_shape_that_decides_the_rank(layout, rng, tmp_path):
    """PyTorch exports `squeeze(axis)` so. Here the file itself works only where the axis goes."""
    g, yes, no = Graph(), Graph("yes"), Graph("no")
    x = g.input("x", ["batch", 3, "length"])
    is_one = g.Equal(g.Gather(g.Shape(x), 2), 1)
    flat = g.If(is_one, then_branch=yes.proto(yes.Squeeze(x, [2])), else_branch=no.proto(no.Identity(x)))
    model = g.model(g.Transpose(flat, perm=[1, 0]))
    assert "else:" not in check(model, layout, tmp_path, [rng.normal(size=(2, 3, 1)).astype("f4")]).source
    with pytest.raises(ValueError, match="takes a branch whose shapes do not fit"):
        outputs(
            layout, generated(model, tmp_path, layout, proof=False)[1]["load"](), [np.ones((2, 3, 2), "f4")]
        )


@pytest.mark.parametrize("place", ["then", "else", "nested", "only its shape is read"])
def test_an_arm_that_cannot_be_written_raises_an_error(layout, place, rng, tmp_path):
    """onnxruntime accepts a pool window that is larger than its input."""
    g, pools, plain, outer, other = map(Graph, ["v", "pools", "plain", "outer", "other"])
    x, flag = g.input("x", [2, 3, 4]), g.input("flag", [], "bool")
    arms = [pools.proto(pools.MaxPool(x, kernel_shape=[5], strides=[2])), plain.proto(plain.Tanh(x))]
    arms = dict(zip(["then_branch", "else_branch"], arms[:: -1 if place == "else" else 1]))
    if place in ("then", "else"):
        y = g.If(flag, **arms)
    else:
        arms = {"then_branch": outer.proto(outer.If(flag, **arms)), "else_branch": other.proto(other.Neg(x))}
        y = g.If(g.Greater(g.ReduceMax(x, keepdims=0), 0.0), **arms)
    model = g.model(g.Mul(x, g.Cast(g.Size(y), to=1)) if "shape" in place else y)
    sample = rng.uniform(1, 2, (2, 3, 4)).astype("f4")
    good, bad = ([sample, np.array(each)] for each in (place == "else", place != "else"))
    loaded = generated(model, tmp_path, layout, inputs=good)[1]["load"]()
    assert_close(outputs(layout, loaded, good), truth(model, good))
    assert not np.array_equal(truth(model, bad)[0], truth(model, good)[0])
    with pytest.raises(ValueError, match="takes a branch whose shapes do not fit"):
        outputs(layout, loaded, bad)


def test_a_loop_that_stops_on_its_data_and_grows(layout, rng, tmp_path):
    g, body = Graph(), Graph("body")
    x = g.input("x", [2, 3])
    step, _, state, grown = (
        body.input(*each) for each in [("i", [], "int64"), ("go", [], "bool"), ("s", [2, 3]), ("all", None)]
    )
    after = body.Add(body.Mul(state, rng.uniform(1.5, 2, 3)), body.Cast(step, to=1))
    goes_on = body.Less(body.ReduceMax(after, keepdims=0), 50.0)
    proto = body.proto(goes_on, after, body.Concat(grown, state, axis=0), body.Neg(after))
    model = g.model(*g.Loop(20, True, x, x, outputs=3, body=proto))
    feeds = [[rng.uniform(low, 2 * low, (2, 3)).astype("f4")] for low in (0.1, 20)]
    assert "break" in check(model, layout, tmp_path, *feeds).source


def test_branches_that_end_in_a_loop_and_in_a_list_of_blocks(layout, rng, tmp_path):
    g, yes, no, body = Graph(), Graph("yes"), Graph("no"), Graph("body")
    x, flag = g.input("x", [2, 3]), g.input("flag", [], "bool")
    _, go, state = (body.input(*each) for each in [("i", [], "int64"), ("go", [], "bool"), ("s", [2, 3])])
    looped = yes.Loop(3, True, x, body=body.proto(body.Identity(go), body.Add(body.Sin(state), x)))
    y = x
    for _ in range(6):
        y = no.Add(y, no.MatMul(no.Tanh(no.MatMul(y, rng.normal(size=(3, 4)))), rng.normal(size=(4, 3)) / 4))
    model = g.model(g.Mul(g.If(flag, then_branch=yes.proto(looped), else_branch=no.proto(y)), x))
    sample = rng.normal(size=(2, 3)).astype("f4")
    result = check(model, layout, tmp_path, [sample, np.array(True)], [sample, np.array(False)])
    assert "in range(3):" in result.source and "in self.blocks:" in result.source


def test_a_loop_that_appends_to_a_sequence(layout, rng, tmp_path):
    from onnx import helper

    g, body = Graph(), Graph("body")
    x = g.input("x", ["length", 3])
    step, go = body.input("i", [], "int64"), body.input("go", [], "bool")
    body.inputs.append(helper.make_tensor_sequence_value_info("rows", 1, None))
    proto = body.proto(body.Identity(go), body.SequenceInsert("rows", body.Exp(body.Gather(x, step))))
    rows = g.Loop(g.Gather(g.Shape(x), 0), True, g.SequenceEmpty(), body=proto)
    model = g.model(g.ConcatFromSequence(rows, axis=1, new_axis=1))
    check(model, layout, tmp_path, *([rng.normal(size=(length, 3)).astype("f4")] for length in (2, 4)))


def test_a_scan_backwards_over_a_batch_that_was_fixed(layout, rng, tmp_path):
    g, body = Graph(), Graph("body")
    x = g.input("x", [1, "length", 3])
    state, row = body.input("h", [1, 3]), body.input("row", [1, 3])
    after = body.Tanh(body.Add(body.MatMul(state, rng.normal(size=(3, 3))), row))
    directions = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [1]}
    proto = body.proto(after, body.Identity(after))
    model = g.model(*g.Scan(np.zeros((1, 3)), x, outputs=2, body=proto, num_scan_inputs=1, **directions))
    result = check(
        model, layout, tmp_path, *([rng.normal(size=(1, length, 3)).astype("f4")] for length in (2, 5))
    )
    assert "for step in range(" in result.source and not result.batch_is_fixed

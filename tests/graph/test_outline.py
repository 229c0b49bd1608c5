"""`inspect --outline`."""

import numpy as np
import pytest
from onnx import numpy_helper

import converter
from converter.cli import main
from converter.graph.repeats import runs
from tests.graph.running import graph_of
from tests.layers.graphs import Graph


def tower(blocks, skip=lambda outputs: outputs[-1]):
    graph, outputs = Graph(2, 8), ["x"]
    for number in range(blocks):
        y = graph.node("Mul", graph.gemm(outputs[-1], f"blocks.{number}", 8, 8), np.float32(0.25))
        outputs.append(graph.node("Add", graph.node("Tanh", y), skip(outputs)))
    graph.node("Neg", outputs[-1])
    return graph


def test_a_repeated_block_is_shown_once(tmp_path, capsys):
    (path := tmp_path / "m.onnx").write_bytes(tower(12).bytes())
    assert main(["inspect", str(path), "--outline"]) == 0
    shown = capsys.readouterr().out.splitlines()
    assert shown == converter.inspect(path).outline.splitlines()
    assert [line.partition("  #")[0] for line in shown[:-1]] == [
        "input x: float32[2, 8]",
        "repeat 12 times:",
        "  %1 = Gemm(x then %4, <blocks.{0..11}.weight float32[8, 8]>, "
        "<blocks.{0..11}.bias float32[8]>, transB=1)",
        "  %2 = Mul(%1, 0.25)",
        "  %3 = Tanh(%2)",
        "  %4 = Add(%3, x then %4)",
        "%5 = Neg(%4@12)",
    ]


def test_blocks_with_other_wiring_or_settings_are_no_repeats():
    crossed = tower(3, lambda outputs: outputs[min(1, len(outputs) - 1)])
    assert "repeat 3" not in converter.inspect(crossed.bytes()).outline
    graph = tower(2)
    graph.arrays[graph.nodes[1].input[1]] = np.float32(0.5)
    assert "repeat" not in converter.inspect(graph.bytes()).outline


def test_lengths_are_shown_in_place():
    graph = Graph(2, 8, declared=["n", 8])
    rows = graph.node("Unsqueeze", graph.node("Gather", graph.node("Shape", "x"), np.int64(0)), [0])
    graph.node("Reshape", "x", graph.node("Concat", rows, [2, 4], axis=0))
    assert "Reshape(x, [x.shape[0],2,4])  # [?,2,4]" in converter.inspect(graph.bytes()).outline


def test_a_fill_value_is_shown():
    graph = Graph(2, 8)
    value = numpy_helper.from_array(np.float32([0.5]))
    graph.node("ConstantOfShape", graph.node("NonZero", "x"), value=value)
    assert "value=float32([0.5])" in converter.inspect(graph.bytes()).outline


@pytest.mark.parametrize(("indices", "shown"), [([0, 1, 2, 3], "{0..3}"), ([0, 2, 1, 3], "{0,2,1,3}")])
def test_the_steps_of_an_unrolled_loop_are_shown_once(indices, shown):
    graph = Graph(4, 8)
    state = graph.node("Neg", "x")
    for index in indices:
        state = graph.node("Tanh", graph.node("Add", graph.node("Gather", "x", np.int64(index)), state))
    outline = converter.inspect(graph.bytes()).outline
    assert "repeat 4 times" in outline
    assert f"Gather(x, {shown})" in outline


def test_names_stay_text():
    graph = Graph(2, 8)
    graph.gemm("x", "a\x1b[2J\nb", 8, 8)
    outline = converter.inspect(graph.bytes()).outline
    assert "\x1b" not in outline
    assert len(outline.splitlines()) == 3


@pytest.mark.parametrize("seed", range(20))
def test_runs_cover_every_operation_with_its_like(seed):
    graph, random, y = Graph(2), np.random.default_rng(seed), "x"
    for _ in range(6):
        for op_type in list(random.choice(["Neg", "Abs", "Tanh"], random.integers(1, 6))) * random.integers(
            1, 5
        ):
            y = graph.node(str(op_type), y)
    ops = graph_of(graph.bytes()).ops
    found = list(runs(ops, lambda op: op.type))
    assert [op.type for run in found for op in ops[run.start :][: run.length] * run.times] == [
        op.type for op in ops
    ]
    assert any(run.times > 1 for run in found)

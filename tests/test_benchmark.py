"""The benchmark's checks and verdicts. Nothing here depends on how long anything takes."""

import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import checks, commands, inputs, table
from benchmarks.commands import Command, Setup
from benchmarks.measuring import execute, measure
from benchmarks.peers.__main__ import save
from benchmarks.rows import ROWS, Row

needs_wait4 = pytest.mark.skipif(sys.platform == "win32", reason="the benchmark runs on Linux and macOS")

MATRIX = np.arange(9, dtype=np.float32).reshape(3, 3)
RIGHT = {"a": MATRIX, "b": MATRIX + 1}
WRONG = {
    "last bit": RIGHT | {"b": np.nextafter(MATRIX + 1, np.float32(100))},
    "transposed": RIGHT | {"a": MATRIX.T.copy()},
    "shape": RIGHT | {"a": MATRIX.ravel()},
    "type": RIGHT | {"a": MATRIX.view(np.int32)},
    "swapped": {"a": RIGHT["b"], "b": RIGHT["a"]},
    "missing": {"a": MATRIX},
    "extra": RIGHT | {"c": MATRIX},
}


def written(weights, folder, suffix=".npz", keep_values=False):
    save(weights, str(folder / f"model{suffix}"))
    return checks.snapshot(folder, keep_values)


@pytest.fixture
def bench(tmp_path):
    pytest.importorskip("onnx_ir")
    return Setup(tmp_path, Path(sys.executable), scale=0.001, runs=1)


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_file_is_caught(tmp_path, suffix, fault):
    expected = written(RIGHT, tmp_path, suffix)
    checks.compare(expected, written(dict(reversed(RIGHT.items())), tmp_path, suffix))
    with pytest.raises(checks.Failure):
        checks.compare(expected, written(WRONG[fault], tmp_path, suffix))


def test_a_tolerance_allows_only_rounding(tmp_path):
    expected = written(RIGHT, tmp_path, keep_values=True)
    checks.compare(expected, written(WRONG["last bit"], tmp_path, keep_values=True), 1e-5)
    with pytest.raises(checks.Failure, match="other values"):
        checks.compare(expected, written(WRONG["swapped"], tmp_path, keep_values=True), 1e-5)


def test_no_output_and_a_wrong_answer_are_caught():
    with pytest.raises(checks.Failure):
        checks.compare({}, {})
    for expected in "", "1,000":
        with pytest.raises(checks.Failure):
            checks.compare_text(expected, "21,000 parameters")


def test_the_slower_interface_is_judged_against_the_faster_peer():
    row = Row("row", "1GB", goal=4, bounded=True, cp_goal=1.25)
    result = {"cp": 1, "onnx": 9, "onnx_ir": 6, "cli": 1, "api": 1.2, "peak": 50e6}
    assert table.line(row, result).endswith("| 5.0× | 4×, ≤ 1.25× cp, 256 MB | met |")
    assert table.line(row, result | {"api": 2}).endswith("**MISSED** 4×, ≤ 1.25× cp |")
    assert table.line(row, result | {"peak": 300e6}).endswith("**MISSED** 256 MB |")


def test_a_row_that_edits_may_meet_either_of_two_goals():
    row, result = Row("row", "1GB", goal=3, or_cp=True), {"cp": 1, "onnx": 3, "cli": 1.2, "peak": 1}
    assert table.judge(row, result).met
    assert table.judge(row, result | {"cp": 0.1, "onnx": 4}).met
    assert not table.judge(row, result | {"cp": 0.1}).met


def test_a_cost_is_judged_as_a_multiple_of_the_peers():
    row = Row("row", "arcface", job="forward", goal=1.1, cost=True)
    assert table.line(row, {"by hand": 0.1, "api": 0.105}).endswith(
        "| 1.05× as long | ≤ 1.1× as long | met |"
    )
    assert not table.judge(row, {"by hand": 0.1, "api": 0.12}).met
    assert not table.judge(row, {"by hand": 1, "api": 1, "peak": 2, "peer_peak": 1}).met


def test_the_notes_name_the_peer_and_those_left_out():
    result = {"onnx2fx": 3, "onnx2torch": 2, "cli": 1, "left_out": ["pnnx"]}
    (note,) = table.notes([(Row("row", "minilm"), result), (Row("other", "1GB"), {"onnx": 1})])
    assert note == "- row: the peer is onnx2torch. Left out, as failing or wrong on this file: pnnx."


@needs_wait4
def test_a_tiny_row_runs(bench):
    result = measure(Row("row", "100MB", "float16", {"dtype": "float16"}), bench)
    assert set(result) == {"cp", "onnx", "onnx_ir", "cli", "api", "peak"}
    assert not bench.output.exists()


@needs_wait4
@pytest.mark.parametrize("row", [row for row in ROWS if row.job == "refit"], ids=lambda row: row.edit)
def test_a_refit_gives_the_peers_own_bytes(bench, row):
    result = measure(row, bench)
    assert set(result) == {"cp", "onnx", "cli", "api", "peak"}


@needs_wait4
def test_a_row_fails_when_the_outputs_differ(bench):
    with pytest.raises(checks.Failure, match="CLI's output is wrong"):
        measure(Row("row", "100MB", "flip"), bench)


@needs_wait4
def test_a_generated_model_with_other_weights_is_caught(bench):
    pytest.importorskip("torch")
    model = inputs.prepare("100MB", bench) / "model.onnx"
    row = Row("row", "100MB", options={"layout": "pytorch", "proof": False}, job="generate")
    execute(commands.weightport(row, model, bench)["cli"], bench)
    execute(commands.run_generated(model, bench), bench)
    (weights,) = bench.output.glob("*.safetensors")
    save_file({name: array * 1.01 for name, array in load_file(weights).items()}, weights)
    with pytest.raises(checks.Failure, match="differs from onnxruntime"):
        execute(commands.run_generated(model, bench), bench)


@needs_wait4
def test_peak_memory_is_the_childs_own(bench):
    ballast = np.ones(200_000_000, np.uint8)
    run = execute(Command([sys.executable, "-c", "b'x' * 50_000_000"]), bench)
    assert 50e6 < run.peak < ballast.nbytes

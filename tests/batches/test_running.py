import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

from converter import ConfigError, MissingExtraError
from converter.batches.api import batch
from converter.cli import main
from tests.batches.samples import assert_holds, held_workers, install_gate, save_model, statuses, tree

SCRIPTS = Path(__file__).parents[2] / "scripts"
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


@pytest.fixture
def gate(tmp_path, monkeypatch):
    yield (folder := install_gate(tmp_path / "gate", monkeypatch))
    (folder / "open").touch()


def make_zoo(tmp_path, *names):
    return [save_model(tmp_path / f"zoo/{name}.onnx", seed) for seed, name in enumerate(names)]


def start(tmp_path, *flags):
    command = [sys.executable, "-m", "converter", "batch", tmp_path / "zoo", "-o", tmp_path / "out", *flags]
    # A shell starts a job in the background with Ctrl-C ignored, which a child would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def test_a_bad_model_fails_alone(tmp_path, capsys):
    [weights] = make_zoo(tmp_path, "good")
    (tmp_path / "zoo/bad.onnx").write_bytes(b"")
    arguments = ["batch", str(tmp_path / "zoo"), "-o", str(tmp_path / "out")]
    assert main(arguments) == 1
    table, errors = capsys.readouterr()
    assert "1 converted, 1 failed" in table and "bad.onnx: the file is empty" in errors
    assert tree(tmp_path / "out") == ["good.safetensors"]
    assert_holds(tmp_path / "out/good.safetensors", weights)
    assert main([*arguments, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["counts"] == {"failed": 1, "skipped": 1}


def test_progress_runs_from_nothing_to_all(tmp_path):
    make_zoo(tmp_path, "a", "b")
    size, calls = os.path.getsize(tmp_path / "zoo/a.onnx"), []
    batch(tmp_path / "zoo", tmp_path / "out", progress=lambda *call: calls.append(call))
    assert calls == [(n * size, 2 * size) for n in range(3)]


def test_a_model_that_kills_its_worker_fails_alone(tmp_path, gate):
    make_zoo(tmp_path, "a", "fatal", "z")
    result = batch(tmp_path / "zoo", tmp_path / "out", format="gated", jobs=1)
    assert statuses(result) == ["converted", "failed", "converted"]
    assert "exit status 7" in result.failed[0].error
    assert tree(tmp_path / "out") == ["a.safetensors", "z.safetensors"]


@pytest.mark.parametrize("engine", ["local", "dask"])
def test_a_killed_workers_job_is_run_again(tmp_path, gate, engine, request):
    names = ["a", "b", "held", "x", "y", "z"]
    weights = make_zoo(tmp_path, *names)
    flags = ["--jobs", "2"]
    if engine == "dask":
        cluster = pytest.importorskip("distributed").LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path / "dask",
        )
        request.addfinalizer(cluster.close)
        flags = ["--scheduler", cluster.scheduler_address]
    process = start(tmp_path, "--format", "gated", "--json", *flags)
    os.kill(held_workers(gate)[0], KILL)
    held_workers(gate, 2)
    (gate / "open").touch()
    assert json.loads(process.communicate(timeout=60)[0])["counts"] == {"converted": 6}
    assert tree(tmp_path / "out") == [f"{name}.safetensors" for name in names]
    for name, expected in zip(names, weights):
        assert_holds(tmp_path / f"out/{name}.safetensors", expected)


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interrupted_batch_leaves_nothing_and_resumes(tmp_path, gate, name):
    make_zoo(tmp_path, "a", "held1", "held2", "z")
    process = start(tmp_path, "--format", "gated", "--jobs", "2")
    held_workers(gate, 2)
    os.killpg(process.pid, getattr(signal, name))
    # The workers share stderr, so its end is also theirs.
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == {"SIGINT": 130, "SIGTERM": 143, "SIGKILL": -9}[name]
    assert tree(tmp_path / "out") == ["a.safetensors"]
    (gate / "open").touch()
    result = batch(tmp_path / "zoo", tmp_path / "out", format="gated")
    assert statuses(result) == ["skipped", "converted", "converted", "converted"]


def test_two_batches_at_once_convert_each_model_once(tmp_path):
    weights = make_zoo(tmp_path, *(f"m{n:02}" for n in range(30)))
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: batch(tmp_path / "zoo", tmp_path / "out", jobs=2), range(2))
    assert first.counts + second.counts == {"converted": 30, "skipped": 30}
    for job, expected in zip(first.jobs, weights):
        assert_holds(job.files, expected)
    assert len(tree(tmp_path / "out")) == 30


def test_an_executor_that_breaks_gives_results_and_not_an_exception(tmp_path, gate):
    weights = make_zoo(tmp_path, "a", "fatal")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        result = batch(tmp_path / "zoo", tmp_path / "out", format="gated", executor=executor)
    assert_holds(result.jobs[0].files, weights[0])
    assert "BrokenProcessPool" in result.jobs[1].error
    assert tree(tmp_path / "out") == ["a.safetensors"]


def test_wrong_arguments_are_refused(tmp_path, monkeypatch):
    make_zoo(tmp_path, "a")
    for options in ({"jobs": 0}, {"jobs": 2, "scheduler": "x"}, {"dtype": "int8"}, {"like": tmp_path / "no"}):
        with pytest.raises(ConfigError):
            batch(tmp_path / "zoo", tmp_path / "out", **options)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(MissingExtraError, match=r"weightport\[dask\]"):
        batch(tmp_path / "zoo", tmp_path / "out", scheduler="unused")


def test_the_example_script_runs_without_a_main_guard(tmp_path):
    [weights] = make_zoo(tmp_path, "a")
    command = [sys.executable, SCRIPTS / "batch_example.py", tmp_path / "zoo", tmp_path / "out"]
    assert subprocess.check_output(command, text=True).count("converted") == 1
    assert_holds(tmp_path / "out/a.safetensors", {name: a.astype(np.float16) for name, a in weights.items()})


def test_the_example_job_list_runs(tmp_path):
    result = batch(SCRIPTS / "jobs.yaml", tmp_path)
    assert statuses(result) == ["converted"] * 3
    assert len(result.jobs[2].files) > 2

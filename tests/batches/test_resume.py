import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from converter.batches.api import batch
from converter.batches.job import Job
from converter.batches.recipe import Recipe
from tests.batches.samples import assert_holds, save_model, tree


@pytest.fixture
def run(tmp_path):
    with ThreadPoolExecutor(1) as executor:
        yield lambda **options: batch(
            tmp_path / "m.onnx", tmp_path / "out", executor=executor, **options
        ).jobs[0]


@pytest.mark.parametrize("change", ["model", "data", "config", "option", "shard", "index", "force"])
def test_a_change_converts_again(tmp_path, run, change):
    weights = save_model(tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (config := tmp_path / "config.yaml").write_text("max_shard_size: 1024")
    options = {"config": config}
    files = run(**options).files
    config.write_text("max_shard_size: 1024")
    assert run(**options).status == "skipped"
    if change == "model":
        weights = save_model(tmp_path / "m.onnx", 1)
    elif change == "data":
        before = os.stat(tmp_path / "m.data")
        weights = {name: -array for name, array in weights.items()}
        (tmp_path / "m.data").write_bytes(b"".join(array.tobytes() for array in weights.values()))
        os.utime(tmp_path / "m.data", ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "config":
        config.write_text("max_shard_size: 2048")
    elif change in ("option", "force"):
        options |= {"max_shard_size": "1GB"} if change == "option" else {"force": True}
    else:
        os.unlink(files[1 if change == "shard" else -1])
    job = run(**options)
    assert job.status == "converted"
    assert_holds(job.files, weights)
    assert tree(tmp_path / "out") == sorted(map(os.path.basename, job.files))
    assert run(**options | {"force": False}).status == "skipped"


def test_a_changed_template_converts_again(tmp_path, run):
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        g (float[1, 2] x) => (float[1, 3] y) <float[2, 3] w = {0, 1, 2, 3, 4, 5}> { y = MatMul(x, w) }"""
    )
    onnx.save(model, tmp_path / "m.onnx")
    options = {"like": tmp_path / "t.safetensors", "layout": "pytorch"}
    for name in ("fc.weight", "head.weight"):
        save_file({name: np.zeros((3, 2), np.float32)}, options["like"])
        assert_holds(run(**options).files, {name: weight.T})
        assert run(**options).status == "skipped"


def test_a_templates_shards_are_part_of_the_recipe(tmp_path):
    (index := tmp_path / "t.safetensors.index.json").write_text('{"weight_map": {"a": "shard"}}')
    job = Job("m.onnx", "out", "m.npz", False, {"like": str(index)}, False, False, "")
    (tmp_path / "shard").write_text("old")
    before = Recipe(job).digest([])
    assert Recipe(job).digest([]) == before
    (tmp_path / "shard").write_text("newer")
    assert Recipe(job).digest([]) != before


@pytest.mark.parametrize(
    "name", ["m-00002-of-00003.safetensors", "m.safetensors.index.json", "m.safetensors"]
)
@pytest.mark.parametrize("after_a_run", [False, True])
def test_the_users_file_is_replaced_only_by_force(tmp_path, run, name, after_a_run):
    weights = save_model(tmp_path / "m.onnx")
    (tmp_path / "out").mkdir()
    if after_a_run:
        run(max_shard_size=1024)
    (mine := tmp_path / "out" / name).write_text("mine")
    for dry_run in (True, False, False):
        error = run(max_shard_size=1024, dry_run=dry_run).error
        assert name in error and "--force" in error
    assert mine.read_text() == "mine"
    assert_holds(run(max_shard_size=1024, force=True).files, weights)
    assert len(tree(tmp_path / "out")) == 4


def test_a_failure_keeps_the_old_output_and_our_claim_to_it(tmp_path, run):
    weights = save_model(tmp_path / "m.onnx")
    files = run().files
    (tmp_path / "m.onnx").write_bytes(b"")
    assert run().status == "failed"
    assert_holds(files, weights)
    weights = save_model(tmp_path / "m.onnx", 1)
    assert_holds(run().files, weights)


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 2}', "another release"), ("{", "no batch wrote")]
)
def test_a_record_that_cannot_be_read_claims_nothing(tmp_path, run, text, message):
    save_model(tmp_path / "m.onnx")
    run()
    [record] = (tmp_path / "out/.weightport").iterdir()
    assert json.loads(record.read_text())["version"] == 1
    assert tmp_path.name not in record.read_text()
    record.write_text(text)
    assert message in run().error
    assert run(force=True).status == "converted"


def test_a_dry_run_writes_nothing(tmp_path, run):
    save_model(tmp_path / "m.onnx")
    job = run(dry_run=True)
    assert (job.status, job.tensors, job.nbytes) == ("planned", 3, 3072)
    assert not (tmp_path / "out").exists()


DIES_AT_A_STEP = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from converter.batches.api import batch

model, out, size, step = sys.argv[1:]
left = [int(step)]

def count_down(event, arguments):
    if event in ("os.rename", "os.remove", "os.link"):
        left[0] -= 1
        if left[0] < 0:
            os._exit(9)

sys.dont_write_bytecode = True
sys.addaudithook(count_down)
batch(model, out, executor=ThreadPoolExecutor(1), max_shard_size=size)
"""


@pytest.mark.parametrize(
    ("old", "new"), [(None, 2048), (2048, 2048), (2048, 9999), (9999, 2048), (2048, 1024)]
)
def test_a_kill_at_any_step_is_resumed_without_force(tmp_path, run, old, new):
    for step in count():
        if old:
            save_model(tmp_path / "m.onnx", 100 + step)
            assert run(max_shard_size=old).status == "converted"
        weights = save_model(tmp_path / "m.onnx", step)
        arguments = map(str, [tmp_path / "m.onnx", tmp_path / "out", new, step])
        status = subprocess.run([sys.executable, "-c", DIES_AT_A_STEP, *arguments]).returncode
        job = run(max_shard_size=new)
        assert job.error is None
        assert_holds(job.files, weights)
        assert tree(tmp_path / "out") == sorted(map(os.path.basename, job.files))
        if status != 9:
            break
        for path in () if old else job.files:
            os.unlink(path)
    assert (status, job.status) == (0, "skipped") and step > 2

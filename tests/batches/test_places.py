import os

import pytest

from converter import ConfigError
from converter.batches.api import batch
from tests.batches.samples import assert_holds, save_model, statuses, tree


def test_the_tree_is_mirrored(tmp_path):
    names = ["a/model", "b/model", "b/é x/v1.2"]
    weights = [save_model(tmp_path / f"zoo/{name}.onnx", seed) for seed, name in enumerate(names)]
    (tmp_path / "zoo/a/._model.onnx").write_bytes(b"resource fork")
    batch(tmp_path / "zoo", tmp_path / "out")
    assert tree(tmp_path / "out") == [f"{name}.safetensors" for name in names]
    for name, expected in zip(names, weights):
        assert_holds(tmp_path / f"out/{name}.safetensors", expected)


@pytest.mark.parametrize(
    ("names", "inputs"),
    [
        (["x/zoo/m.onnx", "y/zoo/m.onnx"], ["x/zoo", "y/zoo"]),
        (["x/m.onnx", "y/m.onnx"], ["x/m.onnx", "y/m.onnx", "x/m.onnx"]),
        (["z/a.ONNX", "z/a.onnx", "z/A.onnx"], ["z"]),
        (["z/m.onnx", "z/m-00001-of-00003.onnx"], ["z"]),
    ],
)
def test_outputs_never_collide(tmp_path, names, inputs):
    weights = {str(tmp_path / name): save_model(tmp_path / name, seed) for seed, name in enumerate(names)}
    if len(list(tmp_path.rglob("*.[oO]*"))) < len(names):
        pytest.skip("the file system ignores case")
    arguments = [tmp_path / name for name in inputs], tmp_path / "out"
    result = batch(*arguments, max_shard_size=1024)
    assert len({path.lower() for job in result.jobs for path in job.files}) == 4 * len(names)
    for job in result.jobs:
        assert_holds(job.files, weights[job.model])
    assert statuses(batch(*arguments, max_shard_size=1024)) == ["skipped"] * len(names)


@pytest.mark.parametrize("pattern", ["zoo/*/model.onnx", "zoo/*"])
@pytest.mark.parametrize("by_shell", [False, True])
def test_a_place_stays_when_a_glob_matches_more_or_fewer(tmp_path, pattern, by_shell):
    def run():
        result = batch(sorted(tmp_path.glob(pattern)) if by_shell else tmp_path / pattern, tmp_path / "out")
        return [(job.output, job.status) for job in result.jobs]

    first = save_model(tmp_path / "zoo/b/model.onnx", 1)
    [(place, _)] = run()
    second = save_model(tmp_path / "zoo/a/model.onnx", 2)
    (other, _), again = run()
    assert again == (place, "skipped")
    os.unlink(tmp_path / "zoo/b/model.onnx")
    os.rmdir(tmp_path / "zoo/b")
    assert run() == [(other, "skipped")]
    assert_holds(place, first)
    assert_holds(other, second)


def test_a_later_batch_leaves_another_models_output(tmp_path):
    first, second = save_model(tmp_path / "a/m.onnx", 1), save_model(tmp_path / "b/m.onnx", 2)
    batch(tmp_path / "a", tmp_path / "out")
    batch(tmp_path / "b", tmp_path / "out")
    assert_holds(tmp_path / "out/m.safetensors", first)
    assert_holds(tmp_path / "out/b/m.safetensors", second)


def test_a_glob_that_climbs_stays_in_the_output_folder(tmp_path):
    save_model(tmp_path / "m.onnx")
    (tmp_path / "zoo/sub").mkdir(parents=True)
    batch(f"{tmp_path}/zoo/*/../../*.onnx", tmp_path / "out")
    assert tree(tmp_path / "out") == ["m.safetensors"]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_link_does_not_lead_an_output_away(tmp_path):
    save_model(tmp_path / "zoo/sub/m.onnx")
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/sub").symlink_to(tmp_path / "elsewhere")
    assert "out of the output folder" in batch(tmp_path / "zoo", tmp_path / "out").jobs[0].error
    assert not os.listdir(tmp_path / "elsewhere")


@pytest.mark.parametrize("name", ["", "*.onnx"])
def test_finding_nothing_is_an_error(tmp_path, name):
    with pytest.raises(ConfigError, match="no ONNX models"):
        batch(tmp_path / name, tmp_path / "out")

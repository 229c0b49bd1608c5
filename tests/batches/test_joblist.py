import h5py
import numpy as np
import pytest

from converter import ConfigError
from converter.batches.api import batch
from tests.batches.samples import assert_holds, save_model, statuses, tree


def test_each_job_has_its_own_options_and_paths_follow_the_list(tmp_path, monkeypatch):
    weights = save_model(tmp_path / "lists/models/m.onnx")
    (tmp_path / "lists/drop.yaml").write_text("rules: [{drop: a}]\nformat: npz")
    (tmp_path / "lists/jobs.yaml").write_text("""
defaults: {dtype: float64}
jobs:
  - models
  - {model: models/m.onnx, config: drop.yaml}
  - {model: "models/*.onnx", output: deep/0123.h5, dtype: fp16, config: {rules: [{from: a, to: z}]}}
""")
    monkeypatch.chdir(tmp_path)
    assert statuses(batch("lists/jobs.yaml", "out", dtype="float32")) == ["converted"] * 3
    assert tree(tmp_path / "out") == ["deep/0123.h5", "m.npz", "m.safetensors"]
    assert_holds("out/m.safetensors", weights)
    with np.load("out/m.npz") as arrays:
        assert {name: arrays[name].dtype for name in arrays} == {"b": np.float32, "c": np.float32}
    with h5py.File("out/deep/0123.h5") as file:
        np.testing.assert_array_equal(file["z"], weights["a"].astype(np.float16), strict=True)
    assert statuses(batch("lists/jobs.yaml", "out", dtype="fp32")) == ["skipped"] * 3


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("{model: m.onnx, layuot: mlx}", "did you mean 'layout'"),
        ("{model: m.onnx, layout: caffe}", "not a layout"),
        ("{model: m.onnx, format: zip}", "unknown format"),
        ("{model: m.onnx, config: absent.yaml}", "no such config"),
        ("{model: m.onnx, config: {rulez: []}}", "unknown key"),
        ("{model: m.onnx, output: ../x.npz}", "inside the output folder"),
        ("{model: m.onnx, output: /x.npz}", "inside the output folder"),
        ("{model: m.onnx, output: FIRST.npz}", "also writes"),
        ("{model: m.onnx, dtype: float16}", "its own `output`"),
        ("{model: '*.onnx', output: x.npz}", "has 2 models"),
        ("{layout: mlx}", "needs a `model`"),
    ],
)
def test_a_mistake_names_its_line_before_anything_runs(tmp_path, job, message):
    save_model(tmp_path / "m.onnx")
    save_model(tmp_path / "n.onnx")
    (tmp_path / "jobs.yaml").write_text(f"- m.onnx\n- {{model: n.onnx, output: first.npz}}\n- {job}\n")
    with pytest.raises(ConfigError, match=f"jobs.yaml:3: .*{message}"):
        batch(tmp_path / "jobs.yaml", tmp_path / "out")
    assert not (tmp_path / "out").exists()

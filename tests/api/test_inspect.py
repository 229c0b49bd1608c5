import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from converter import ConfigError, convert
from converter.api.inspect import inspect

SHARED_MODELS = sorted((Path(__file__).parents[3] / "shared/models").rglob("*.onnx"))


def model_of(nodes=(), **arrays):
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    return helper.make_model(helper.make_graph(nodes, "g", [], [], tensors)).SerializeToString()


def conv_model():
    nodes = [helper.make_node("Conv", ["x", "c.w", "c.b"], ["y"], "c", strides=[2, 2])]
    return model_of(nodes, **{"c.w": np.ones((4, 3, 5, 5), "f4"), "c.b": np.ones(4, "f4"), "n": np.arange(3)})


def test_totals_convs_and_layers():
    found = inspect(conv_model()).to_dict()
    assert (found["weight_count"], found["parameter_count"], found["op_counts"]) == (3, 307, {"Conv": 1})
    assert found["bytes_by_dtype"] == {"float32": 1216, "int64": 24}
    (conv,), (layer,) = found["convs"], found["layers"]
    assert (conv["kernel_shape"], conv["strides"], conv["pads"]) == ([5, 5], [2, 2], [0] * 4)
    assert (layer["kind"], layer["attributes"]["strides"]) == ("conv", [2, 2])


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".h5"])
def test_a_conversion_shows_the_same_tensors_and_convs(tmp_path, suffix):
    convert(conv_model(), tmp_path / f"out{suffix}")
    before, after = (inspect(source).to_dict(True) for source in (conv_model(), tmp_path / f"out{suffix}"))
    assert after["convs"] == before["convs"]
    assert {t["name"]: t for t in after["tensors"]} == {t["name"]: t for t in before["tensors"]}


def test_pattern():
    assert list(inspect(conv_model(), "c.{role}").tensors) == ["c.w", "c.b"]
    with pytest.raises(ConfigError, match=r"no tensor matches 'c\.\*'.*whole names"):
        inspect(conv_model(), "c.*")
    with pytest.raises(ConfigError, match="malformed"):
        inspect(conv_model(), "c.{")


def test_statistics():
    finite = np.random.default_rng(0).normal(3, size=1_500_000).astype("float32")
    model = model_of(
        long=np.concatenate([np.float32([np.nan, np.inf]), finite, np.float32([-np.inf])]),
        half=np.array([60000, 60000], "float16"),
        huge=[1e308, 1e308],
        small=np.array([-2, 1], ml_dtypes.bfloat16),
        exact=[2**62 + 1],
        mask=[True, False],
        empty=np.ones(0),
        words=np.array(["a"], object),
    )
    found = inspect(model).statistics
    assert found["long"] == (finite.min(), finite.max(), pytest.approx(finite.mean(dtype=float)), 1, 2)
    assert (found["half"].mean, found["huge"].mean, found["exact"].max) == (60000, 1e308, 2**62 + 1)
    assert (found["small"], found["mask"]) == ((-2, 1, -0.5, 0, 0), (0, 1, 0.5, 0, 0))
    assert found["empty"] == found["words"] == (None, None, None, 0, 0)


def test_json_is_strict():
    node = helper.make_node("Custom", [], ["y"], low=-np.inf, list=[np.nan, 1.0], blob=b"\xff")
    found = json.loads(json.dumps(inspect(model_of([node])).to_dict(), allow_nan=False))
    expected = {"low": "-Infinity", "list": ["NaN", 1.0], "blob": {"hex": "ff"}}
    assert found["graph"]["nodes"][0]["attributes"] == expected


@pytest.mark.parametrize("path", SHARED_MODELS, ids=lambda path: path.name)
def test_real_models_as_json(path):
    found = json.loads(json.dumps(inspect(path).to_dict(statistics=True), allow_nan=False))
    assert [node["op_type"] for node in found["graph"]["nodes"]] == [
        node.op_type for node in onnx.load(path).graph.node
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
def test_a_3_gb_model_is_inspected_without_reading_its_weights(tmp_path):
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[750_000, 1000])
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [], [], [weight])
    (tmp_path / "m.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    with open(tmp_path / "w.bin", "wb") as file:
        file.truncate(3_000_000_000)
    # Reading through a mapping shows as page faults, and any other reading as rchar.
    script = """if True:
        import resource, sys
        from converter.api.inspect import inspect
        from converter.layers import find_layers
        def used():
            usage = resource.getrusage(resource.RUSAGE_SELF)
            return usage.ru_minflt + usage.ru_majflt, int(open("/proc/self/io").read().split()[1])
        inspect(sys.stdin.buffer.read()).to_dict()
        before = used()
        print(inspect(sys.argv[1]).to_dict()["bytes_by_dtype"]["float32"])
        print(*(now - then for now, then in zip(used(), before)))
    """
    command = [sys.executable, "-c", script, tmp_path / "m.onnx"]
    output = subprocess.run(command, input=conv_model(), capture_output=True, check=True).stdout
    nbytes, faults, read = map(int, output.split())
    assert nbytes == 3_000_000_000
    assert faults < 700
    assert read < 5_000_000

"""Peak memory on tensors that would pass the limit if they were held whole. Their files are sparse."""

import json
from math import prod

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support import command
from tests.support.models import external_tensor, model_of, save_model

pytestmark = command.linux_only

_MANY_CORES = "import converter.pipeline.stream as stream; stream._THREADS = 3"


def zeros(folder, name, shape, dtype="float16"):
    tensor = external_tensor(np.zeros(1, dtype), name, name)
    tensor.dims[:] = shape
    with open(folder / name, "wb") as file:
        file.truncate(prod(shape) * np.dtype(dtype).itemsize)
    return tensor


def assert_within_limit(source, *flags):
    output = source.with_name("out.safetensors")
    status = "print(open('/proc/self/status').read())"
    result = command.run("convert", source, "-o", output, *flags, before=_MANY_CORES, after=status)
    output.unlink(missing_ok=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.partition("VmHWM:")[2].split()[0]) * 1024 <= 256e6


@pytest.mark.parametrize(
    ("dtype", "shape", "steps"),
    [
        ("float32", [8192, 10_000], ""),
        ("float32", [8192, 10_000], "{cast: float16}"),
        ("float32", [8192, 10_000], "transpose"),
        ("float16", [32_000, 4096], "transpose, {cast: bfloat16}"),
        ("float32", [8192, 4096], "{add: 1}, sqrt, transpose"),
        ("float32", [8192, 4096], "{norm: [0]}"),
    ],
)
def test_ops_stream(dtype, shape, steps, tmp_path):
    source = save_model(tmp_path / "m.onnx", [zeros(tmp_path, "w", shape, dtype)])
    (config := tmp_path / "c.yaml").write_text(f"rules: [{{from: w, ops: [{steps}]}}]")
    assert_within_limit(source, "-c", config)


@pytest.mark.parametrize("layout", ["pytorch", "flax"])
def test_a_scaled_gemm_with_a_batch_norm_to_fold(layout, tmp_path):
    vectors = [numpy_helper.from_array(np.ones(2048, "float16"), name) for name in "bgemv"]
    nodes = [
        helper.make_node("Gemm", ["x", "w", "b"], ["h"], alpha=0.5, transB=1),
        helper.make_node("BatchNormalization", ["h", *"gemv"], ["y"]),
    ]
    source = save_model(tmp_path / "m.onnx", [zeros(tmp_path, "w", [2048, 25_088]), *vectors], nodes)
    assert_within_limit(source, "--layout", layout, "--fold-batchnorm")


def test_two_copies_of_a_tied_embedding_are_compared_in_blocks(tmp_path):
    shape = [32_000, 2048]
    tensors = [zeros(tmp_path, "table.weight", shape), zeros(tmp_path, "123", shape[::-1])]
    nodes = [
        helper.make_node("Gather", ["table.weight", "x"], ["h"]),
        helper.make_node("MatMul", ["h", "123"], ["y"]),
    ]
    model = model_of(tensors, nodes)
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.INT64, [1, 4]))
    (source := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    size = 2 * prod(shape)
    slot = {"dtype": "F16", "shape": shape, "data_offsets": [0, size]}
    header = json.dumps({"table.weight": slot}).encode()
    with open(template := tmp_path / "t.safetensors", "wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + size)
    assert_within_limit(source, "--like", template, "--layout", "pytorch", "--dry-run")

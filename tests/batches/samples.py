"""Small models, and a writer plugin that can hold a job still or kill its worker."""

import os
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

_PLUGIN = """
import os, pathlib, time
from converter.writers.safetensors import SafetensorsWriter

class Gated(SafetensorsWriter):
    def write(self, path, contents):
        time.sleep(0.2 * os.path.basename(path).startswith("slow"))
        super().write(path, contents)
        gate, name = pathlib.Path(__file__).parent, os.path.basename(path)
        print("a plugin may print")
        if name.startswith("fatal"):
            os._exit(7)
        if name.startswith("held"):
            (gate / f"{os.getpid()}.pid").touch()
            while not (gate / "open").exists():
                time.sleep(0.01)
"""


def save_model(path, seed=0, **options):
    rng = np.random.default_rng(seed)
    weights = {name: rng.standard_normal((16, 16), dtype=np.float32) for name in "abc"}
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [16, 16]) for name in "xy")
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph([helper.make_node("Sum", ["x", *weights], ["y"])], "g", [x], [y], tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph), str(path), "protobuf", **options)
    return weights


def assert_holds(files, weights):
    found = {}
    for path in map(str, files if isinstance(files, list | tuple) else [files]):
        found |= {} if path.endswith(".json") else load_file(path)
    np.testing.assert_equal(found, weights)


def tree(folder):
    """Every file, and every hidden folder, but the resume state."""
    paths = (path for path in folder.rglob("*") if path.is_file() or path.name.startswith("."))
    names = (path.relative_to(folder).as_posix() for path in paths)
    return sorted(name for name in names if not name.startswith(".weightport") or name.endswith("partial"))


def statuses(result):
    return [job.status for job in result.jobs]


def install_gate(folder, monkeypatch):
    """Adds the format `gated`. Models named held* wait for the file `open`, fatal* end their worker,
    and slow* take a moment.
    """
    (info := folder / "gated-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: gated\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[weightport.writers]\ngated = gated:Gated\n")
    (folder / "gated.py").write_text(_PLUGIN)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def held_workers(gate, count=1):
    wait_for(lambda: len(list(gate.glob("*.pid"))) >= count)
    return [int(path.stem) for path in gate.glob("*.pid")]

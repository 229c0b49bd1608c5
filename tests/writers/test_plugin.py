import json
import os
import shutil
import subprocess
import sys
from math import prod
from pathlib import Path

import numpy as np
import pytest

from tests.batches.samples import save_model


@pytest.fixture(scope="module")
def weightport(tmp_path_factory):
    """Runs the command with the example plugin installed."""
    folder = tmp_path_factory.mktemp("plugin")
    # Building writes into the source folder.
    source = shutil.copytree(Path(__file__).parents[2] / "examples/writer_plugin", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    paths = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths}
    return lambda *words: subprocess.run(
        [sys.executable, "-m", "converter", *words], env=environment, check=True
    )


def read_flat(path):
    with open(path, "rb") as file:
        arrays = {
            entry["name"]: np.fromfile(file, entry["dtype"], prod(entry["shape"])).reshape(entry["shape"])
            for entry in json.loads(file.readline())["tensors"]
        }
        assert not file.read()
    return arrays


@pytest.mark.parametrize(("name", "flags"), [("m.bin", ["--format", "flat"]), ("m.flat", [])])
def test_the_plugin_is_found_by_name_or_suffix(weightport, tmp_path, name, flags):
    weights = save_model(tmp_path / "m.onnx")
    weightport("convert", tmp_path / "m.onnx", "-o", tmp_path / name, *flags)
    np.testing.assert_equal(read_flat(tmp_path / name), weights)


def test_the_plugin_gets_shards_and_batches(weightport, tmp_path):
    weights = save_model(tmp_path / "m.onnx")
    weightport("batch", tmp_path / "m.onnx", "-o", tmp_path, "--format", "flat", "--max-shard-size", "2KiB")
    shards = json.loads((tmp_path / "m.flat.index.json").read_text())["weight_map"]
    assert {*shards.values()} == {"m-00001-of-00002.flat", "m-00002-of-00002.flat"}
    np.testing.assert_equal(
        {name: read_flat(tmp_path / shard)[name] for name, shard in shards.items()}, weights
    )

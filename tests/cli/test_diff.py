import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from converter.cli import main

ONE = np.ones(4, "float32")


@pytest.fixture
def compared(tmp_path, capsys):
    def run(a, b, *flags):
        np.savez(tmp_path / "a.npz", **a)
        save_file(b, tmp_path / "b.safetensors")
        status = main(["diff", str(tmp_path / "a.npz"), str(tmp_path / "b.safetensors"), *flags])
        return status, " ".join(capsys.readouterr().out.split())

    return run


def test_equal(compared):
    assert compared({"w": ONE}, {"w": ONE}) == (0, "Equal: 1 tensor")


def test_every_kind_of_difference(compared):
    a = dict.fromkeys(["gone", "shape", "type", "value", "same"], ONE * 2)
    b = {"new\x1b": ONE, "shape": ONE[:2], "type": np.full(4, 2.0), "value": ONE, "same": ONE * 2}
    status, output = compared(a, b)
    assert status == 1
    assert "a.npz: gone" in output
    assert r"b.safetensors: new\x1b" in output
    assert "shape [4] [2]" in output
    assert "type float32 float64" in output
    assert "value 4 of 4 1 0.5" in output
    assert "3 different, 1 only in A, 1 only in B, 1 equal" in output


@pytest.mark.parametrize(
    ("flags", "status"), [([], 1), (["--atol", "0.5"], 0), (["--rtol", "0.25"], 0), (["--rtol", "0.2"], 1)]
)
def test_tolerances(compared, flags, status):
    assert compared({"w": ONE * 2}, {"w": ONE * 2.5}, "-q", *flags) == (status, "")


def test_json(compared):
    status, output = compared({"w": ONE}, {"w": ONE * np.nan}, "--json")
    result = json.loads(output)
    assert (status, result["equal"], result["tensors"][0]["max_absolute_error"]) == (1, False, "Infinity")


def test_a_negative_tolerance_is_a_usage_error(compared):
    with pytest.raises(SystemExit, match="2"):
        compared({"w": ONE}, {"w": ONE}, "--atol=-1")

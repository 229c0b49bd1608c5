import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import converter
from converter.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "arcface"
ARCFACE = str(EXAMPLES / "arcface_r50_narrow.onnx")
FACTORY = f"{EXAMPLES / 'arcface_pytorch.py'}:narrow"


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = str(tmp_path / "w.safetensors")
    converter.convert(ARCFACE, path, config="arcface-r50", layout="pytorch")
    return path


def test_a_module_in_the_current_folder_with_supplied_inputs(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLES)
    np.savez(tmp_path / "x.npz", np.random.default_rng(0).random((2, 3, 112, 112)))
    flags = ["--model", "arcface_pytorch:narrow", "--inputs", str(tmp_path / "x.npz")]
    assert main(["verify", ARCFACE, weights, *flags]) == 0
    assert "[2, 3, 112, 112]" in capsys.readouterr().out


def test_a_mismatch_exits_with_one_and_names_the_layer(weights, tmp_path, capsys):
    tensors = load_file(weights)
    tensors["layer1.1.prelu.weight"] *= 2
    save_file(tensors, tmp_path / "bad.safetensors")
    command = ["verify", ARCFACE, str(tmp_path / "bad.safetensors"), "--model", FACTORY]
    assert main([*command, "--shape", "1,3,112,112"]) == 1
    assert "First layer to diverge: layer1.1.prelu (ONNX node" in capsys.readouterr().out
    assert main([*command, "--atol", "100", "-q"]) == 0
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "no_such_module:build"], "cannot be imported"),
        (["--model", f"{FACTORY}w"], "did you mean 'narrow'"),
        (["--model", "collections:OrderedDict"], "but got OrderedDict"),
        (["--model", FACTORY, "--shape", "1,3,8,8"], "but got shape [1, 3, 8, 8]"),
        (["--model", FACTORY, "--rtol", "nan"], "rtol must be"),
    ],
)
def test_bad_arguments_are_explained(weights, capsys, flags, message):
    assert main(["verify", ARCFACE, weights, *flags]) == 1
    assert message in capsys.readouterr().err

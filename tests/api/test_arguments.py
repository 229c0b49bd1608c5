"""An argument of the wrong kind gets one of our errors, from every public function."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import converter
from tests.proof.ports import exported

FUNCTIONS = [name for name in converter.__all__ if name.islower() and not name.startswith("_")]
WRONG = [object(), 2.5, [object()], {1: object()}, nn.Linear, 1j, "a\0b", np.zeros((2, 2, 2))]
X = np.zeros((1, 3), np.float32)


def build():
    return nn.Sequential(nn.Linear(3, 2))


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """For each function, arguments that are right."""
    monkeypatch.chdir(tmp_path)
    exported(tmp_path / "m.onnx", build(), torch.tensor(X))
    model = {"model": "m.onnx"}
    return {
        "load": {"source": "m.onnx"},
        "inspect": {"source": "m.onnx"},
        "diff": {"a": "m.onnx", "b": "m.onnx"},
        "convert": model | {"output": "w.npz", "like": build(), "force": True},
        "match": model | {"like": build()},
        "load_into": model | {"target": build()},
        "verify": {"onnx": "m.onnx", "model": build()},
        "generate": model | {"output": "made", "layout": "pytorch", "force": True},
        "refit": model | {"weights": build(), "output": "new.onnx", "force": True},
        "batch": {"inputs": "m.onnx", "output": "all", "like": build()},
    }


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_argument_gives_a_bare_exception(name, calls):
    function, right, bare = getattr(converter, name), calls[name], []
    function(**right)
    for keyword in inspect.signature(function).parameters:
        for value in [*WRONG, None]:
            try:
                function(**right | {keyword: value})
            except converter.WeightportError:
                pass
            except Exception as error:
                bare.append((keyword, value, error))
    assert not bare


def test_the_error_names_the_argument_and_what_it_got(calls):
    loaded = converter.load("m.onnx")
    for call, message in [
        (lambda: converter.batch(loaded, "all"), "batch: `inputs` must be a path, .* type Model"),
        (lambda: converter.batch([loaded], "all"), "but got a list of Model"),
        (lambda: converter.load_into("m.onnx", build()), r"the order is load_into\(target, model\)"),
        (lambda: converter.load_into(build, "m.onnx"), "such as the result of build.* the function build"),
        (lambda: converter.refit("m.onnx", build().state_dict(), "n.onnx"), "or the tuned model itself"),
        (lambda: converter.convert("m.onnx", "w.npz", force="no"), "True or False, but got 'no'"),
        (lambda: converter.verify("m.onnx", build(), shapes=(1, 3)), "a dict of shapes by input name"),
        (lambda: converter.load(3), "load: `source` must be an ONNX model"),
    ]:
        with pytest.raises(converter.ConfigError, match=message):
            call()


def test_iterators_and_numpy_numbers_are_taken(calls):
    assert not converter.batch(Path().glob("*.onnx"), "all", jobs=np.int64(1)).failed
    assert Path("all/m.safetensors").exists()
    assert converter.diff("m.onnx", "all/m.safetensors", atol=np.float32(0), ignore_dtype=np.True_).equal

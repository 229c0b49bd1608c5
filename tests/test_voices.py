"""The manual's page on voices. Each is skipped without its authors' package or without the Hub."""

import importlib.util
import runpy
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.numpy_helper import to_array
from safetensors.torch import load_file

from converter.cli import main
from tests.support.downloads import downloaded

pytestmark = pytest.mark.filterwarnings("ignore")
PAGE = (Path(__file__).parents[1] / "docs/voices.md").read_text(encoding="utf-8")


def follow_the_page(package):
    """Gives the ported weights, the graph, its tensors by name, and what the factory file defines."""
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    name = f"{package}_voice.py"
    Path(name).write_text(PAGE[PAGE.index(f"# {name}") :].partition("```")[0])
    (line,) = (line for line in PAGE.splitlines() if line.startswith("weightport") and name in line)
    _, *arguments = shlex.split(line)
    graph = onnx.load(downloaded(arguments[1])).graph
    assert main(arguments) == 0
    stored = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    return load_file(arguments[-1]), graph, stored, runpy.run_path(name)


def count_equal(ported, stored):
    """Among the tensors that have a parameter's name. Each of those must be the same."""
    shared = ported.keys() & stored.keys()
    assert [key for key in shared if not np.array_equal(ported[key], stored[key])] == []
    return len(shared)


def test_piper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ported, graph, stored, factory = follow_the_page("piper")
    factory["medium"]().load_state_dict(ported)
    assert count_equal(ported, stored) > 250
    (negated,) = (stored[n.input[0]] for n in graph.node if n.op_type == "Exp" and n.input[0] in stored)
    assert negated.all() and np.array_equal(ported["dp.flows.0.logs"], -negated)


def test_kokoro(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ported, _, stored, factory = follow_the_page("kokoro")
    torch.save({}, "empty.pth")
    factory["KModel"]("hexgrad/Kokoro-82M", factory["CONFIG"], "empty.pth").load_state_dict(ported)
    # The export wrapped the model's halves in modules of its own.
    assert count_equal(ported, {name.partition(".")[2]: array for name, array in stored.items()}) > 250

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from converter.cli import main, table

LONG = "a_very_long_scope/" * 6
ESCAPE = "\x1b[31m"


@pytest.fixture
def model(tmp_path):
    arrays = {f"{LONG}weight": np.ones((4, 3, 5, 5), "f4"), f"odd{ESCAPE}": np.float32([np.nan, -2, 4])}
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("Neg", ["c"], ["y"])], "branch", [], [output])
    nodes = [
        helper.make_node("Conv", ["x", f"{LONG}weight"], ["c"], f"conv{ESCAPE}", strides=[2, 2]),
        helper.make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch),
    ]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [f"n{ESCAPE}", 3, None, 8])]
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    proto = helper.make_model(helper.make_graph(nodes, "g", inputs, [output], tensors), doc_string=ESCAPE)
    onnx.save(proto, tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


@pytest.fixture
def shown(capsys):
    def run(*arguments):
        assert main(["inspect", *arguments]) == 0
        output = capsys.readouterr().out
        assert "\x1b" not in output
        return output

    return run


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ([], ["3, ?, 8]", "4 nodes", "Neg 2, Conv 1, If 1", "2 tensors, 303 parameters", "float32 1.2 kB"]),
        (["--tensors"], [f"{LONG}weight float32 [4, 3, 5, 5] 1.2 kB"]),
        (["--stats"], ["float32 [3] -2 4 1 1 0"]),
        (["--convs"], ["[4,3,5,5]", "strides=[2,2]", "group=1"]),
        (["--layers"], ["(conv)", "strides=[2,2]"]),
        (["--graph"], ["then_branch: graph branch", "y = Neg(c)", "output y: float32[...]"]),
    ],
)
def test_each_view(model, shown, flags, parts):
    output = " ".join(shown(model, *flags).split())
    assert [part for part in parts if part not in output] == []


@pytest.mark.parametrize("flag", ["--layers", "--outline"])
def test_settings_that_switch_nothing_on_are_left_out(model, shown, flag):
    output = shown(model, flag)
    assert "strides=[2,2]" in output
    assert [word for word in ("NOTSET", "group", "dilations") if word in output] == []


def test_filter_and_json(model, shown):
    assert LONG not in shown(model, "--filter", "odd{rest}")
    (tensor,) = json.loads(shown(model, "--json", "--stats", "--filter", "odd{rest}"))["tensors"]
    assert (tensor["name"], tensor["nan_count"]) == (f"odd{ESCAPE}", 1)


@pytest.mark.parametrize("flags", [[], ["--tensors"], ["--convs"], ["--layers"]])
def test_it_fits_a_terminal(model, shown, monkeypatch, flags):
    monkeypatch.setattr(table, "terminal_width", lambda: 80)
    assert max(map(len, shown(model, *flags).splitlines())) <= 80


def test_shortening_never_makes_two_names_alike(tmp_path, shown, monkeypatch):
    monkeypatch.setattr(table, "terminal_width", lambda: 80)
    names = [f"{LONG}{number}{LONG}" for number in range(2)]
    np.savez(tmp_path / "a.npz", **dict.fromkeys(names, np.ones(1)))
    assert set(names) < set(shown(str(tmp_path / "a.npz"), "--tensors").splitlines())


def test_a_weights_file(tmp_path, shown, capsys):
    np.savez(path := str(tmp_path / "a.npz"), w=np.ones(5))
    assert "1 tensor, 5 parameters, 40 B" in shown(path)
    assert main(["inspect", path, "--graph"]) == 1
    assert "no graph" in capsys.readouterr().err


def test_the_summary_imports_nothing_heavy(model):
    script = "import sys; from converter.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "inspect", model], text=True)
    assert "303 parameters" in output
    assert not {"numpy", "yaml", "h5py", "onnx", "converter.layers"} & set(output.splitlines()[-1].split())


def test_the_graph_shows_small_constants_in_place(tmp_path, shown):
    factor = helper.make_node("Constant", [], ["four"], value_float=4.0)
    nodes = [
        factor,
        helper.make_node("Mul", ["x", "four"], ["y"]),
        helper.make_node("Reshape", ["y", "to"], ["z"]),
    ]
    graph = helper.make_graph(nodes, "g", [], [], [numpy_helper.from_array(np.int64([2, -1]), "to")])
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")
    lines = shown(str(tmp_path / "m.onnx"), "--graph").splitlines()
    assert [line.partition("  #")[0].strip() for line in lines[1:]] == [
        "y = Mul(x, 4)",
        "z = Reshape(y, [2,-1])",
    ]


def test_missing_external_data_is_pointed_out(model, shown, tmp_path):
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    assert "is missing" in " ".join(shown(model).split())

"""Code and live models as the target of `convert`, `match`, `batch` and `load_into`."""

import json
import os
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file, save_file
from torch import nn

import converter
from converter.cli import main
from tests.proof.ports import exported

NETS = """
from torch import nn

print("importing")


class Net(nn.Module):
    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4)
        self.activation, self.head = activation(), nn.Linear(4, 3)
        self.alias = self.head

    def forward(self, x):
        return self.head(self.activation(self.norm(self.conv(x))).mean(-1))


def wrong():
    return Net(nn.Tanh)


def broken():
    return 1 / 0
"""
X = np.random.default_rng(0).standard_normal((1, 2, 9), "f4")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """The trained model, exported as m.onnx beside nets.py in the current folder."""
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(NETS)
    torch.manual_seed(0)
    with redirect_stdout(None):
        model = runpy.run_path("nets.py")["Net"]()
    model(torch.randn(8, 2, 9))
    exported("m.onnx", model, torch.tensor(X), input_names=["x"], dynamic_axes={"x": {2: "length"}})
    yield model
    sys.modules.pop("nets", None)


def assert_same(output, source):
    assert np.allclose(output, source(torch.tensor(X)).detach(), atol=1e-5)


def assert_loads(path, source):
    model = type(source)().eval()
    model.load_state_dict(load_file(path))
    assert_same(model(torch.tensor(X)).detach(), source)


@pytest.mark.parametrize("like", ["nets.py:Net", "nets:Net"])
def test_convert_proves_and_writes_what_the_model_loads_strictly(like, source, capsys):
    before = list(sys.path)
    assert main(["convert", "m.onnx", "--like", like, "-o", "w.safetensors", "--shape", "1,2,12"]) == 0
    assert_loads("w.safetensors", source)
    printed = capsys.readouterr()
    assert "Proved: " in printed.out and printed.out.count("batch norm") == 1 and "--calibrate" in printed.out
    assert "running_var" not in printed.out and len(printed.out.splitlines()) <= 5
    assert main(["convert", "m.onnx", "--like", like, "--dry-run", "--shape", "1,2,12"]) == 0
    assert "norm.running_var" in capsys.readouterr().out
    assert "importing" in printed.err and "importing" not in printed.out
    assert sys.path == before


@pytest.mark.parametrize(
    ("like", "advice"),
    [
        ("more.py", "as in more.py:build"),
        ("more", "as in more.py:build"),
        ("more.Wide", "as in more.py:build"),
        ("more.py:Wide()", "as in more.py:build"),
        ("more.py:Wide", r"Wide needs arguments \(width\); add `def build"),
        ("more.py:model", "model is a model object.*return model`"),
        ("more.py:forgetful", "returned None"),
    ],
)
def test_a_misnamed_factory_gets_the_right_spelling(like, advice, source):
    Path("more.py").write_text(
        "from torch import nn\n"
        "class Wide(nn.Module):\n"
        "    def __init__(self, width, depth=2): super().__init__()\n"
        "model = Wide(3)\n"
        "def forgetful(): Wide(3)\n"
    )
    with pytest.raises(converter.ConfigError, match=advice):
        converter.convert("m.onnx", "w.safetensors", like=like)


def test_refit_says_why_no_key_fits(source):
    save_file(
        {f"module.{key}": value.clone() for key, value in source.state_dict().items()}, "tuned.safetensors"
    )
    for like, advice in ("nets.py:Net", "the prefix 'module.'"), (None, "--like FILE.py:build"):
        with pytest.raises(converter.MatchError, match=advice) as raised:
            converter.refit("m.onnx", "tuned.safetensors", "new.onnx", like=like)
        assert "--allow-missing" not in str(raised.value)


def test_a_live_model_is_left_unchanged_and_dtype_applies(source):
    model = type(source)()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    result = converter.convert("m.onnx", "w.safetensors", like=model, dtype="float16", inputs=X)
    assert result.proved and result.to_dict()["proved"]
    assert model.training and all(value.equal(before[key]) for key, value in model.state_dict().items())
    written = load_file("w.safetensors")
    assert {value.dtype for value in written.values()} == {torch.float16, torch.int64}


def test_match_prints_only_a_config_that_repeats_the_port(source, capsys):
    assert main(["match", "m.onnx", "--like", "nets.py:Net"]) == 0
    Path("port.yaml").write_text(capsys.readouterr().out)
    assert main(["convert", "m.onnx", "-c", "port.yaml", "-o", "w.safetensors"]) == 0
    assert "Unproved: " in capsys.readouterr().out
    assert_loads("w.safetensors", source)


def test_without_proof_a_model_is_a_template(source):
    model = type(source)(nn.Tanh)
    assert not converter.load_into(model, "m.onnx", proof=False).proved
    assert model.head.weight.equal(source.head.weight)
    assert not converter.convert("m.onnx", "w.safetensors", like="nets:wrong", proof=False).proved
    assert_loads("w.safetensors", source)


def test_a_refusal_writes_its_report_and_no_output(capsys):
    command = ["convert", "m.onnx", "-o", "w.safetensors", "--report", "r.json", "--like"]
    assert main([*command, "nets.py:wrong"]) == 1
    assert not os.path.exists("w.safetensors")
    problems = json.loads(Path("r.json").read_text())["problems"]
    assert problems[0].split("\n")[0] in capsys.readouterr().err
    assert main([*command, "nets.py:Net"]) == 0
    assert json.loads(Path("r.json").read_text())["proved"]
    os.remove("w.safetensors")
    assert main([*command, "nets.py:Net"]) == 1


def test_every_problem_can_be_seen(capsys):
    Path("c.json").write_text(json.dumps({"rules": [{"from": f"no{i}", "to": f"t{i}"} for i in range(45)]}))
    command = ["convert", "m.onnx", "-c", "c.json", "--dry-run", "--report", "r.json"]
    assert main(command) == 1
    assert "... and 5 more problems; --all-problems prints them, and --report" in capsys.readouterr().err
    assert len(json.loads(Path("r.json").read_text())["problems"]) == 45
    assert main([*command, "--all-problems"]) == 1
    assert capsys.readouterr().err.count("error: ") == 45


@pytest.mark.parametrize("function", [converter.convert, converter.match])
@pytest.mark.parametrize(("output", "message"), [("taken.npz", "exists"), ("x.npz", "one of the inputs")])
def test_the_output_is_checked_before_any_code_runs(function, output, message, capsys):
    Path("taken.npz").touch()
    np.savez("x.npz", x=X)
    with pytest.raises(converter.OutputError, match=message):
        function("m.onnx", output=output, like="nets.py:Net", inputs="x.npz", force=output == "x.npz")
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--like", "nets.py:broken"], "ZeroDivisionError: division by zero\n  at nets.py:23, in broken"),
        (["--like", "nets:Nett"], "did you mean 'Net'"),
        (["--like", "nets:Net", "--layout", "mlx"], "has the pytorch layout"),
        (["--like", "nets:Net", "--outputs", "z"], "there is no output 'z'"),
        (["--like", "nets:Net", "--shape", "1,5,9"], "but got shape [1, 5, 9]"),
        (["--like", "m.onnx", "--shape", "1,2,9"], "a template cannot be run"),
        (["--allow-missing", "head.*"], "add --like"),
    ],
)
def test_mistakes_are_explained(flags, message, capsys):
    assert main(["convert", "m.onnx", "--dry-run", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="no file's name has a colon there")
def test_a_file_and_a_job_list_never_name_code(source, capfd):
    Path("jobs.yaml").write_text("- {model: m.onnx, like: 'nets.py:Net'}")
    with pytest.raises(converter.ConfigError, match="no such template"):
        converter.batch("jobs.yaml", "out")
    with pytest.raises(converter.ModelError):
        converter.convert("m.onnx", "w.safetensors", like=Path("nets.py:Net"))
    save_file({key: value.clone() for key, value in source.state_dict().items()}, "nets.py:Net")
    converter.batch("jobs.yaml", "out")
    main(["convert", "m.onnx", "--like", "nets.py:Net", "--dry-run"])
    assert "importing" not in "".join(capfd.readouterr())


def test_a_batch_notices_a_change_of_the_code(source):
    def status():
        (job,) = converter.batch("m.onnx", "out", like="nets:Net", shapes={"x": (1, 2, 7)}).jobs
        assert job.notes[-1].startswith("Proved"), job
        return job.status

    assert [status(), status()] == ["converted", "skipped"]
    Path("nets.py").write_text(NETS + "\nCHANGED = True\n")
    assert status() == "converted"
    assert_loads("out/m.safetensors", source)


def test_a_batch_runs_a_live_model_here(source):
    for _ in range(2):
        assert converter.batch("m.onnx", "out", like=type(source)(), trial_inputs=X).counts == {
            "converted": 1
        }
    assert_loads("out/m.safetensors", source)
    with pytest.raises(converter.ConfigError, match="cannot go to other processes"):
        converter.batch("m.onnx", "out", like=source, jobs=2)


def test_the_search_reports_its_progress(source):
    calls = []
    assert converter.load_into(type(source)(), "m.onnx", progress=lambda *call: calls.append(call)).proved
    assert calls and all(0 <= done <= total for done, total in calls)


def keras_net():
    keras = pytest.importorskip("keras")
    layers = keras.layers
    inner = keras.Sequential(
        [layers.Conv1D(4, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    )
    return keras.Sequential([keras.Input((None, 2)), inner, layers.GlobalAveragePooling1D(), layers.Dense(3)])


@pytest.mark.parametrize("name", ["w.weights.h5", "w.h5", "by_config.weights.h5"])
def test_keras_loads_the_file(name, source):
    if name.startswith("by_config"):
        converter.convert("m.onnx", name, config=converter.match("m.onnx", keras_net()).config)
    else:
        converter.convert("m.onnx", name, like=keras_net())
    model = keras_net()
    model.load_weights(name)
    assert_same(model(X.transpose(0, 2, 1)), source)


def test_linen_gets_its_variables(source):
    linen, tree = pytest.importorskip("flax.linen"), pytest.importorskip("flax.traverse_util")

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train=True):
            x = linen.BatchNorm(not train)(linen.Conv(4, 3, padding="VALID", use_bias=False)(x))
            return linen.Dense(3)(linen.relu(x).mean(1))

    assert converter.convert("m.onnx", "w.safetensors", like=Net()).proved
    variables = tree.unflatten_dict(load_arrays("w.safetensors"), ".")
    assert_same(Net().apply(variables, X.transpose(0, 2, 1), train=False), source)


def test_the_command_leaves_a_model_its_collector_and_its_threads():
    Path("probe.py").write_text(
        "import gc, os\ndef build(): raise ValueError((gc.isenabled(), os.getenv('OPENBLAS_NUM_THREADS')))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    code = "from converter.cli import script; script()"
    command = [sys.executable, "-c", code, "convert", "m.onnx", "--dry-run", "--like=probe.py:build"]
    assert "(True, None)" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr

"""Restored batch norms that can be trained."""

import importlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import converter
from converter import ConfigError
from converter.cli import main
from scripts.make_arcface import EXAMPLE
from tests.layers.graphs import assert_close, export, randomised, run
from tests.lockstep import frameworks
from tests.refitting.helpers import saved, state_of
from tests.support.models import assert_identical

SAMPLES = np.random.default_rng(3).normal(0.7, 2, (12, 3, 8, 8)).astype("float32")


def both_modes(framework, model):
    x = np.moveaxis(SAMPLES, 1, -1)
    if framework == "keras":
        return [model(x, training=mode) for mode in (False, True)]
    x = torch.from_numpy(SAMPLES) if framework == "pytorch" else x
    results = []
    for enter in (model.eval, model.train):
        enter()
        results.append(model(x).detach() if framework == "pytorch" else model(x))
    return results


@pytest.fixture(scope="module")
def small():
    source, _ = frameworks.exported(frameworks.pytorch(), frameworks.IMAGES)
    return source, np.concatenate([run(source, sample[None]) for sample in SAMPLES])


@pytest.mark.parametrize("framework", ["pytorch", "keras", "flax", "mlx"])
def test_training_mode_agrees_with_inference(framework, small):
    (source, expected), model = small, getattr(frameworks, framework)()
    assert "--calibrate" in str(converter.load_into(model, source))
    assert np.abs(np.asarray(both_modes(framework, model)[1]) - expected).max() > 0.1
    report = str(converter.load_into(model, source, calibrate=SAMPLES))
    assert "Calibrated 1 restored batch norm" in report
    assert "--calibrate" not in report and "inference only" not in report
    for found in both_modes(framework, model):
        assert_close(found, expected, 2e-5)


@pytest.mark.parametrize("route", ["config", "template", "live", "no proof"])
@pytest.mark.parametrize("bias", [False, True])
def test_every_kind_of_conversion(route, bias, tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 3, bias=bias), nn.BatchNorm2d(4), nn.ReLU())

    source, model = export(original := randomised(build()), torch.from_numpy(SAMPLES[:2])), build()
    layers = {"conv#0": {"name": "0", "batchnorm": "1", "bias": bias}}
    options = {
        "config": {"config": {"layout": "pytorch", "layers": layers}},
        "template": {"like": saved(tmp_path, state_of(model)), "layout": "pytorch"},
        "live": {"like": model},
        "no proof": {"like": model, "proof": False},
    }[route]
    np.savez(samples := tmp_path / "x.npz", SAMPLES)
    output = tmp_path / "port.safetensors"
    if route in ("config", "template"):
        with pytest.raises(ConfigError, match="--batchnorm-epsilon"):
            converter.convert(source, output, calibrate=samples, **options)
        options["batchnorm_epsilon"] = 1e-5
    assert "--calibrate" in "".join(converter.convert(source, dry_run=True, **options).summary())
    assert "--calibrate" not in "".join(
        converter.convert(source, output, calibrate=samples, **options).summary()
    )
    model.load_state_dict(load_file(output))
    for found in both_modes("pytorch", model):
        assert_close(found, original(torch.from_numpy(SAMPLES)).detach().numpy())


def test_arcface_from_the_command_line(tmp_path, capsys):
    example = importlib.import_module("examples.arcface.arcface_pytorch")
    images = np.random.default_rng(0).uniform(-1, 1, (9, 3, 112, 112)).astype("float32")
    np.savez(tmp_path / "x.npz", images)
    flags = [
        "-c",
        "arcface-r50",
        "--calibrate",
        str(tmp_path / "x.npz"),
        "-o",
        str(tmp_path / "w.safetensors"),
    ]
    assert main(["convert", str(EXAMPLE), *flags]) == 0
    assert "Calibrated 53 restored batch norms" in capsys.readouterr().out
    model = example.load(example.narrow(), tmp_path / "w.safetensors")
    for name, module in model.named_modules():
        module.training = (name.endswith(("bn2", "bn3", "downsample.1")) and name != "bn2") or name == "bn1"
    assert_close(model(torch.from_numpy(images)).detach().numpy(), run(EXAMPLE, images), 5e-5)


def test_features_follow_a_reordered_layer():
    first, last = nn.Linear(5, 12), nn.Conv2d(3, 2, 1)
    source = export(randomised(nn.Sequential(first, nn.Unflatten(1, (3, 2, 2)), last)), torch.zeros(8, 5))
    x = np.random.default_rng(0).standard_normal((8, 5), np.float32)
    config = {"layout": "mlx", "batchnorm_epsilon": 1e-5, "layers": {"0": {"batchnorm": "bn", "bias": False}}}
    tensors = converter.convert(source, config=config, calibrate=x, dry_run=True).plan.tensors
    seen = x @ tensors["0.weight"].numpy().T
    assert_close(tensors["bn.running_mean"].numpy(), seen.mean(0))
    assert_close(tensors["bn.running_var"].numpy(), seen.var(0))


def test_bad_samples_change_nothing(small):
    before = state_of(model := frameworks.pytorch())
    for samples, message in [
        (SAMPLES[:, :2], "shape"),
        (SAMPLES[:0], "no samples"),
        ({}, "real values"),
        (SAMPLES * np.nan, "not finite"),
    ]:
        with pytest.raises(converter.WeightportError, match=message):
            converter.load_into(model, small[0], calibrate=samples)
    assert_identical(state_of(model), before)
    with pytest.raises(ConfigError, match="--layout"):
        converter.convert(small[0], calibrate=SAMPLES, dry_run=True)

"""Runs every config in configs/examples, against the same change made with numpy."""

import numpy as np
import pytest

import converter
from tests.support.models import assert_identical
from tests.support.outputs import read_arrays
from tests.support.seeds import EXAMPLE_CONFIGS, network_weights, small_network


def rename(w):
    blocks = {name: name.split(".") for name in w if name.startswith("blocks")}
    renamed = {f"layers.{i}.{part}_proj.{p}": w[name] for name, (_, i, part, p) in blocks.items()}
    return renamed | {"patch.weight": w["0123"], "position": w["position"]}


def split_and_concat(w):
    out = {}
    for p in ("weight", "bias"):
        out |= {f"box.{p}": w[f"head.fc.{p}"][:4], f"score.{p}": w[f"head.fc.{p}"][4:]}
        for i in range(2):
            out |= {f"l{i}.{x}.{p}": part for x, part in zip("qkv", np.split(w[f"blocks.{i}.qkv.{p}"], 3))}
            out[f"l{i}.gate_up.weight"] = np.vstack(
                [w[f"blocks.{i}.gate.weight"], w[f"blocks.{i}.up.weight"]]
            )
    return out


def ops(w):
    out = {
        "0123": w["0123"][:, :, ::-1, ::-1].transpose(2, 3, 1, 0).reshape(12, 4),
        "position": w["position"][0, 1:].astype(np.float16),
        "head.fc.weight": w["head.fc.weight"].T[None, None],
    }
    for qkv in ("blocks.0.qkv", "blocks.1.qkv"):
        out[f"{qkv}.weight"] = w[f"{qkv}.weight"].reshape(3, 2, 2, 4).transpose(0, 3, 1, 2)
        out[f"{qkv}.bias"] = w[f"{qkv}.bias"].reshape(3, 2, 2)
    return out


def regex(w):
    return {f"mlp{i}/{part}": w[f"blocks.{i}.{part}.weight"] for i in range(2) for part in ("gate", "up")}


def half_shards(w):
    return {name: array.astype(np.float16) for name, array in w.items()}


EXPECTED = {change.__name__: change for change in (rename, split_and_concat, ops, regex, half_shards)}


@pytest.mark.parametrize("config", sorted(EXAMPLE_CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_example(config, suffix, tmp_path):
    converter.convert(small_network(), path := tmp_path / f"out{suffix}", config=config)
    assert_identical(read_arrays(path), EXPECTED[config.stem.replace("-", "_")](network_weights()))

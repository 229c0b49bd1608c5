"""Configs under a target: those that `match` writes, those that version 0.1 wrote, and hints."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import converter
from converter.mapping.config import load_config
from converter.mapping.templates import pinned_sources
from tests.support.command import run
from tests.support.ports import IMAGES, TOKENS, VECTORS, Net, chain, square

RELEASED = Path(__file__).parent / "released"


def convs():
    blocks = [part for n in (3, 4) for part in (nn.Conv2d(n, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh())]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, 2))


def attention(fused):
    def compute(m, x):
        query, key, value = m.qkv(x).chunk(3, -1) if fused else (m.q(x), m.k(x), m.v(x))
        return m.norm((query @ key.transpose(1, 2)).softmax(-1) @ value + m.position)

    layers = {"qkv": nn.Linear(6, 18)} if fused else {name: square() for name in "qkv"}
    return Net(compute, **layers, norm=nn.LayerNorm(6), position=nn.Parameter(torch.ones(5, 6)))


def recurrent():
    return Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=nn.GRU(6, 3, 2, bidirectional=True), head=square())


# The source, the target and the input of each stored config.
CASES = {
    "convs": (convs, convs, IMAGES),
    "attention": (lambda: attention(False), lambda: attention(True), TOKENS),
    "recurrent": (recurrent, recurrent, TOKENS),
}


@pytest.mark.parametrize("name", CASES)
def test_a_config_of_version_0_1_still_works_with_a_template_or_without(port, name):
    source, target, shape = CASES[name]
    port.export(source(), shape, stripped=True).like(target(), config=RELEASED / f"{name}.yaml")
    converter.convert(port.path, port.folder / "alone.safetensors", config=RELEASED / f"{name}.yaml")
    assert (port.folder / "alone.safetensors").read_bytes() == port.output.read_bytes()


@pytest.mark.parametrize(("name", "dynamo"), [("convs", True), ("recurrent", False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_written_config_gives_the_same_file(port, name, dynamo, dtype):
    build, _, shape = CASES[name]
    port.export(build(), shape, dynamo=dynamo).save(build().to(dtype).state_dict())
    config = port.folder / "port.yaml"
    converter.match(port.path, port.template, config)
    written = set()
    for options in [{"like": port.template}, {"config": config}, {"like": port.template, "config": config}]:
        converter.convert(port.path, port.output, force=True, **options)
        written.add(port.output.read_bytes())
    assert len(written) == 1
    assert {x.dtype for x in load_file(port.output).values()} <= {dtype, torch.int64}


def test_a_written_config_refuses_a_deeper_model_and_another_target(port):
    port.export(chain("a", "b"), VECTORS).save(chain("a", "b").state_dict())
    config = converter.match(port.path, port.template).config
    with pytest.raises(converter.ConfigError, match=r"(?s)has no 'b\.bias'.*nothing fills 'c\.bias'"):
        port.like(chain("a", "c"), config=config)
    with pytest.raises(converter.ConfigError, match="has 6 weights where it expects 4"):
        converter.convert(port.export(chain("a", "b", "c"), VECTORS).path, config=config, dry_run=True)


def test_the_command_writes_a_config_with_its_evidence(port):
    port.export(chain("a", "b"), VECTORS).save(chain("a", "b").state_dict())
    arguments = "match", port.path, "--like", port.template, "-o", port.folder / "port.yaml"
    assert run(*arguments).returncode == 0
    line = "b.bias: {from: b.bias, expect: [6]}  # Gemm#1: the same name, by its weight's name"
    assert line in (port.folder / "port.yaml").read_text()
    assert "--force" in run(*arguments).stderr


def test_only_drop_rules_are_hints(port):
    with pytest.raises(converter.ConfigError, match="only `drop` rules apply"):
        port.export(chain("a"), VECTORS).like(chain("a"), config={"rules": [{"from": "a.bias", "to": "b"}]})


def test_the_stored_tensors_behind_a_configs_names(port):
    layers = {"norm": nn.BatchNorm1d(6), "a": square(), "b": square(), "c": square()}
    source = Net(
        lambda m, x: m.c(m.b(m.a(m.norm(x)))) + m.shift, **layers, shift=nn.Parameter(torch.ones(2, 6))
    )
    pins = {
        "Gemm#0": {"name": "x", "batchnorm_before": "y", "batchnorm": "z"},
        "b": {"drop": True},
        "shift": "s",
    }
    config = load_config({"layers": pins, "rules": [{"drop": "c.weight"}]})
    pinned, dropped = pinned_sources(converter.load(port.export(source, VECTORS).path), config)
    norm = {f"norm.{name}" for name in ("weight", "bias", "running_mean", "running_var")}
    assert pinned == {"x": {"a.weight", "a.bias"}, "z": {"a.weight", "a.bias"}, "y": norm, "s": {"shift"}}
    assert dropped == {"b.weight", "b.bias", "c.weight", "c.bias"}


def test_a_config_written_for_a_live_model_fills_it(port):
    def net():
        model = nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 9, bias=False))
        model[2].weight = model[0].weight
        return model

    found = converter.match(port.export(net(), torch.tensor([[1, 4, 8]])).path, net(), proof=False)
    assert list(found.entries) == ["0.weight", "2.weight"]
    converter.load_into(target := net(), port.path, config=found.config, proof=False)
    port.check(target)


def test_each_live_batch_norm_gets_its_own_epsilon(port):
    def net(first, second):
        return nn.Sequential(nn.BatchNorm2d(3, first), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, second))

    config = {"layers": {"Conv#0": {"name": "1", "batchnorm_before": "0", "batchnorm": "2", "bias": True}}}
    port.export(net(1e-5, 1e-5), IMAGES)
    for target in (net(0.1, 0.1), net(0.1, 0.2)):
        converter.load_into(target, port.path, config=config, proof=False)
        port.check(target)

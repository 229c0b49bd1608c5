"""Runs the manual's commands and snippets, page by page, in a folder that holds the files they name."""

import json
import re
import runpy
import shlex
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import converter
from converter.cli import main
from tests.support import exports

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The page on voices needs other people's packages, and has tests of its own.
RUN_HERE = [page for page in PAGES if page.name != "voices.md"]
COMMANDS = ["convert", "inspect", "diff", "match", "verify", "batch", "refit", "generate"]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These need a cluster, the network or a plugin, and have tests of their own.
ELSEWHERE = ("--scheduler", "hf://", ".flat", "--format flat")


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    (source,) = (code for _, code in blocks(ROOT / "docs/porting.md") if code.startswith("# my_model.py"))
    (folder / "my_model.py").write_text(source)
    build = runpy.run_path(folder / "my_model.py")["build"]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(build().eval(), (torch.randn(1, 3, 16, 16),), folder / "model.onnx", dynamo=False)
    save_file(build().state_dict(), folder / "untrained.safetensors")
    # The narrow ArcFace stands in for the full-size one.
    shutil.copytree(ROOT / "examples/arcface", folder / "examples/arcface")
    shutil.copy(ROOT / "examples/arcface/arcface_r50_narrow.onnx", folder / "w600k_r50.onnx")
    for example in (folder / "examples/arcface").glob("*.py"):
        example.write_text(example.read_text() + "\nr50 = narrow\n")
    for copy in ("zoo/a/model.onnx", "zoo/b/net_fp32.onnx", "detectors/model.onnx"):
        (folder / copy).parent.mkdir(parents=True)
        shutil.copy(folder / "model.onnx", folder / copy)
    return folder


@pytest.fixture
def workspace(samples, tmp_path, monkeypatch):
    shutil.copytree(samples, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    own = [name for name in sys.modules if name.startswith(("examples", "my_model"))]
    for name in own:
        monkeypatch.delitem(sys.modules, name)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith(("examples", "my_model"))]:
        del sys.modules[name]


def prepare(page):
    """The files that a page takes for granted."""
    if page.name == "README.md":
        torch.save(runpy.run_path("my_model.py")["build"]().state_dict(), "tuned.pt")
    if page.name == "inspecting.md":
        converter.convert("model.onnx", "model.safetensors")
        converter.convert("model.onnx", "half.npz", dtype="float16")
    if page.name == "verifying.md":
        converter.convert("model.onnx", "model.safetensors", like="untrained.safetensors")
    if page.name == "refit.md":
        np.savez("images.npz", np.random.default_rng(0).standard_normal((4, 3, 16, 16), np.float32))
        np.savez("faces.npz", np.random.default_rng(0).standard_normal((2, 3, 112, 112), np.float32))
        converter.convert("model.onnx", "tuned.safetensors")
    if page.name == "decoders.md":
        (config,) = (json.loads(code) for language, code in blocks(page) if language == "json")
        model = exports.trained(transformers.LlamaForCausalLM, transformers.LlamaConfig(**config))
        exports.causal(Path(), model)
        Path("config.json").write_text(json.dumps(config))
    if page.name == "several-files.md":
        (source,) = (code for _, code in blocks(page) if code.startswith("# autoencoder.py"))
        Path("autoencoder.py").write_text(source)
        model = runpy.run_path("autoencoder.py")["Autoencoder"]()
        for name, width in (("encoder", 64), ("decoder", 8)):
            torch.onnx.export(getattr(model, name), (torch.randn(1, width),), f"{name}.onnx", dynamo=False)
    for language, code in blocks(page):
        if language == "yaml" and "jobs:" in code:
            Path("jobs.yaml").write_text(code)


@pytest.mark.parametrize("page", [page for page in RUN_HERE if blocks(page)], ids=lambda page: page.name)
def test_the_commands_and_snippets_run(page, workspace):
    prepare(page)
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "yaml" and "jobs:" not in code:
            Path("snippet.yaml").write_text(code)
            assert converter.convert(
                "model.onnx", config="snippet.yaml", layout="pytorch", dry_run=True
            ).plan.entries
        elif language == "sh":
            for line in code.splitlines():
                if line.startswith("weightport ") and not any(word in line for word in ELSEWHERE):
                    assert main(shlex.split(line, comments=True)[1:]) == 0, line


def anchors(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_the_reference_names_every_flag_and_public_name(capsys):
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    words = set(re.findall(r"[\w-]+", (ROOT / "docs/reference.md").read_text(encoding="utf-8")))
    assert {*flags, *COMMANDS, *converter.__all__} - words == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert re.search(rf"examples?:\n  weightport {command} ", capsys.readouterr().out)


def test_the_recipe_for_a_template_takes_tied_weights(tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "my_model", SimpleNamespace(build=lambda: model))
    exec(blocks(ROOT / "docs/templates.md")[0][1], {})
    assert converter.inspect("untrained.safetensors").tensors.keys() == model.state_dict().keys()

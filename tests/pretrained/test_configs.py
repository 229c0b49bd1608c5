"""What a config.json may and may not bring about."""

import json
import socket
import sys

import pytest
import torch
from safetensors.torch import load_file

import converter
from converter import hub
from converter.cli import main
from converter.pretrained.guards import quick_initialisation
from tests.support import exports


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    model, file = exports.bert(folder)
    return model, file, json.loads((folder / "config.json").read_text())


@pytest.fixture
def convert(bert, tmp_path, monkeypatch):
    """Converts with a changed config, beside code that must not run, and with no network."""
    (tmp_path / "planted.py").write_text("raise SystemExit('planted code ran')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    reached = []

    def no_network(*arguments, **_):
        reached.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(socket.socket, "connect", no_network)

    def run(changes, output="out", **options):
        (tmp_path / "config.json").write_text(json.dumps(bert[2] | changes))
        return converter.convert(bert[1], output, like="config.json", **options)

    yield run
    assert reached == []
    assert "planted" not in sys.modules


def test_nothing_that_names_code_or_a_download_is_read_or_passed_on(convert, bert, tmp_path):
    names = ("attn_implementation", "_attn_implementation", "_attn_implementation_internal", "_name_or_path")
    planted = dict.fromkeys(names, "planted/kernel") | {
        "auto_map": {"AutoConfig": "planted.Config", "AutoModel": "planted.Model"},
        "quantization_config": {"quant_method": "planted"},
        "experts_implementation": "planted/kernel",
    }
    convert(planted | {"inner": planted, "architectures": ["planted.Model", "pipeline", "BertForMaskedLM"]})
    assert "planted" not in (tmp_path / "out/config.json").read_text()
    exports.assert_opens_as(tmp_path / "out", bert[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "planted", "auto_map": {"AutoConfig": "planted.C"}}, "own code is never run"),
        ({"model_type": None}, "no model's config"),
        ({"model_type": "detr", "backbone": "owner/backbone"}, "only the config itself is read"),
        ({"model_type": "detr", "backbone": "name", "use_timm_backbone": False}, "cannot be built"),
        ({"model_type": "timm_wrapper", "architecture": "hf-hub:owner/net"}, "only the config itself"),
        ({"num_hidden_layers": 10**9}, "the limit is 10,000"),
        ({"vocab_size": 10**11}, "far larger than the ONNX files"),
        ({"num_attention_heads": 5}, "cannot be built"),
    ],
)
def test_bad_configs_are_refused_by_name(convert, changes, message):
    with pytest.raises(converter.ConfigError, match=f"(?s)^config.json: .*{message}"):
        convert(changes)


@pytest.mark.parametrize(
    ("changes", "library"), [({}, "transformers"), ({"model_type": None, "_class_name": "A"}, "diffusers")]
)
def test_a_missing_library_gives_the_pip_command(convert, monkeypatch, changes, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(converter.MissingExtraError, match=f"pip install {library} torch"):
        convert(changes)


def test_the_config_states_the_type_that_was_written(convert, tmp_path):
    convert({"dtype": "bfloat16"}, dtype="float16")
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float16"
    assert {t.dtype for t in load_file(tmp_path / "out/model.safetensors").values()} == {torch.float16}


def test_an_existing_folder_keeps_its_other_files(convert, bert, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "tokenizer.json").write_text("mine")
    convert({}, max_shard_size=4000)
    with pytest.raises(converter.OutputError, match="use --force"):
        convert({})
    convert({}, force=True)
    assert sorted(path.name for path in out.iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    exports.assert_opens_as(out, bert[0])


def test_the_config_is_an_input(convert):
    with pytest.raises(converter.OutputError, match="one of the inputs"):
        convert({}, ".", force=True)


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_write_changes_nothing(convert, tmp_path, exists):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def fail(done, total):
        if done:
            raise KeyboardInterrupt

    convert({}, dry_run=not exists)
    before = files()
    with pytest.raises(KeyboardInterrupt):
        convert({}, force=True, dtype="float16", progress=fail)
    assert files() == before
    assert (tmp_path / "out").exists() == exists


def test_a_folder_with_weights_is_a_template_only_for_a_file(bert, tmp_path):
    model, file, _ = bert
    type(model)(model.config).save_pretrained(tmp_path / "saved")
    assert converter.convert(file, f"{tmp_path}/out/", like=tmp_path / "saved").proved
    with pytest.raises(converter.ConfigError, match="a template cannot be run"):
        converter.convert(file, tmp_path / "a.safetensors", like=tmp_path / "saved", outputs=["logits"])
    assert converter.convert(file, tmp_path / "a.safetensors", like=tmp_path / "saved/config.json").proved
    type(model)(model.config).load_state_dict(load_file(tmp_path / "a.safetensors"))


@pytest.mark.parametrize(
    ("address", "wanted"),
    [
        ("hf://owner/repo", (None, "config.json")),
        ("hf://owner/repo@v1/vae/", ("v1", "vae/config.json")),
        ("hf://owner/repo/config.json", (None, "config.json")),
    ],
)
def test_only_the_config_comes_from_the_hub(bert, monkeypatch, address, wanted):
    asked = []
    monkeypatch.setattr(
        hub, "download", lambda a: asked.append(a) or bert[1].replace("model.onnx", "config.json")
    )
    assert converter.convert(bert[1], like=address, dry_run=True).proved
    assert [(each.repo, each.revision, each.path) for each in asked] == [("owner/repo", *wanted)]


def test_a_job_list_may_name_a_config(convert, bert, tmp_path):
    convert({"auto_map": {"AutoModel": "planted.Model"}}, dry_run=True)
    (tmp_path / "jobs.yaml").write_text(json.dumps([{"model": bert[1], "like": "config.json"}]))
    assert main(["batch", "jobs.yaml", "-o", "all", "-j", "1"]) == 0
    written = load_file(tmp_path / "all/model.safetensors")
    torch.testing.assert_close(written, dict(bert[0].state_dict()), atol=0, rtol=0)


def test_a_model_is_built_the_same_each_time_and_has_no_undefined_values():
    def built():
        torch.full((300, 300), torch.nan)  # Its memory is likely to be the next tensor's.
        with quick_initialisation(1 << 20):
            return torch.empty(300, 300), torch.nn.Embedding(300, 300).weight.detach()

    state = torch.get_rng_state()
    (empty, table), (_, again) = built(), built()
    assert not empty.any()
    assert torch.equal(table, again)
    assert len(table.unique(dim=0)) == 300
    assert 0.95 < table.std() < 1.05
    assert torch.equal(state, torch.get_rng_state())

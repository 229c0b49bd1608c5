"""From exports and a config to a folder that the library opens."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import converter
from converter.cli import main
from converter.frameworks import adapt
from converter.pretrained.saving import config_text, stored_keys
from tests.support import exports
from tests.support.exports import WIDTHS, assert_opens_as, trained

POOLER = ["pooler.dense.weight", "pooler.dense.bias"]


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    model = trained(transformers.BartForConditionalGeneration, exports.bart_config())
    return model, folder, exports.seq2seq(folder, model)


def test_a_head_with_tied_weights_in_shards(tmp_path):
    model, file = exports.bert(tmp_path)
    done = converter.convert(file, f"{tmp_path}/out/", like=tmp_path / "config.json", max_shard_size=4000)
    assert done.proved
    assert len(done.files) > 3
    assert sorted(done.files) == sorted(map(str, (tmp_path / "out").iterdir()))
    assert_opens_as(tmp_path / "out", model)


def test_the_base_model_is_chosen_and_its_pooler_is_left_out(tmp_path, capsys):
    model, file = exports.bert(tmp_path, outputs=["last_hidden_state"], part=lambda model: model.bert)
    arguments = ["--like", str(tmp_path), "-o", f"{tmp_path}/out", "--report", f"{tmp_path}/report.json"]
    assert main(["convert", file, *arguments]) == 0
    assert "pooler.dense.weight" in capsys.readouterr().out
    assert json.loads((tmp_path / "report.json").read_text())["missing"] == POOLER
    base = transformers.BertModel(model.config)
    base.load_state_dict(model.bert.state_dict(), strict=False)
    assert_opens_as(tmp_path / "out", base, POOLER)


def test_an_output_that_is_only_named_like_a_heads(tmp_path):
    model, _ = exports.bert(tmp_path)
    inputs, axes = {"input_ids": exports.tokens()}, {"input_ids": {1: "n"}}
    file = exports.export(
        model, lambda **x: {"logits": model.bert(**x)[0]}, inputs, tmp_path / "a.onnx", axes
    )
    converter.convert(file, tmp_path / "out", like=tmp_path)
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["BertModel"]


def test_one_file_holds_the_whole_of_a_table_that_another_holds_in_part(tmp_path):
    sizes = exports.bart_config().to_diff_dict()
    sizes = {
        key: sizes[key] for key in sizes if key.startswith(("encoder_", "decoder_", "d_", "vocab", "max_"))
    }
    model = trained(transformers.MarianMTModel, transformers.MarianConfig(**sizes, pad_token_id=1))
    files = exports.seq2seq(tmp_path, model)
    with pytest.raises(converter.MatchError, match=r"decoder\.onnx: the file holds only a part"):
        converter.convert(files[:2], tmp_path / "out", like=tmp_path)
    converter.convert(files, tmp_path / "out", like=tmp_path)
    loaded = transformers.MarianMTModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_match_writes_the_port_of_one_file(tmp_path):
    model, file = exports.bert(tmp_path)
    converter.convert(file, tmp_path / "a.safetensors", config=converter.match(file, tmp_path).data)
    torch.testing.assert_close(
        load_file(tmp_path / "a.safetensors"), dict(model.state_dict()), atol=0, rtol=0
    )


def test_a_pooler_that_the_file_holds_is_written(tmp_path):
    model, file = exports.bert(tmp_path, transformers.BertModel, ["last_hidden_state", "pooler_output"])
    converter.convert(file, tmp_path / "out", like=tmp_path)
    assert_opens_as(tmp_path / "out", model)


def test_the_part_of_a_table_that_a_file_lacks_is_never_random(tmp_path):
    model, _ = exports.bert(tmp_path, transformers.BertModel, ["last_hidden_state"])
    inputs = {"input_ids": exports.tokens()}
    table = model.embeddings.position_embeddings
    rows = table.weight[None, :6].detach()
    table.forward = lambda _: rows
    file = exports.export(model, lambda **x: {"y": model(**x)[0]}, inputs, tmp_path / "fixed.onnx")
    with pytest.raises(converter.MatchError, match="only a part"):
        converter.convert(file, tmp_path / "out", like=tmp_path)
    converter.convert(file, tmp_path / "out", like=tmp_path, allow_missing=["*position_embeddings*"])
    written = load_file(tmp_path / "out/model.safetensors")["embeddings.position_embeddings.weight"]
    assert torch.equal(written[:6], rows[0])
    assert not written[6:].any()


def test_an_encoder_and_both_decoders(bart, tmp_path):
    model, folder, files = bart
    done = converter.convert(files, tmp_path / "out", like=folder, report=tmp_path / "report.json")
    assert_opens_as(tmp_path / "out", model)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["models"] == files
    origins = {source["name"].partition(":")[0] for each in report["tensors"] for source in each["sources"]}
    assert origins == {"encoder.onnx", "decoder.onnx"}
    assert sum("was proved against" in line for line in done.summary()) == 3


def test_a_decoder_that_only_takes_a_cache_lacks_the_encoders_keys(bart):
    model, _, (encoder, _, later) = bart
    target = type(model)(model.config)
    with pytest.raises(converter.MatchError, match=r"encoder_attn\.k_proj"):
        converter.load_into(target, [encoder, later])
    found = converter.load_into(target, [encoder, later], allow_missing=["*encoder_attn.[kv]_proj*"])
    assert found.proved
    assert torch.equal(target.model.decoder.layers[0].fc1.weight, model.model.decoder.layers[0].fc1.weight)


def test_an_encoder_alone_fills_the_encoders_class(bart, tmp_path):
    model, folder, (encoder, *_) = bart
    converter.convert(encoder, tmp_path / "out", like=folder)
    assert_opens_as(tmp_path / "out", model.get_encoder())


def test_a_decoder_with_and_without_its_cache(tmp_path):
    config = transformers.LlamaConfig(vocab_size=50, **WIDTHS)
    model = trained(transformers.LlamaForCausalLM, config)
    converter.convert(exports.causal(tmp_path, model), tmp_path / "out", like=tmp_path)
    assert_opens_as(tmp_path / "out", model)


def test_two_towers(tmp_path):
    model, files = exports.clip(tmp_path)
    converter.convert(files, tmp_path / "out", like=tmp_path)
    assert_opens_as(tmp_path / "out", model, ["logit_scale"])


def test_attentions_are_asked_for_and_the_model_keeps_its_kernel(tmp_path):
    model, _ = exports.bert(tmp_path, transformers.BertModel, ["last_hidden_state"])
    target = transformers.BertModel._from_config(type(model.config).from_pretrained(tmp_path))
    model.set_attn_implementation("eager")

    def run(input_ids):
        result = model(input_ids, output_attentions=True)
        return {"pooler_output": result.pooler_output, "attentions.0": result.attentions[0]}

    file = exports.export(
        model, run, {"input_ids": exports.tokens()}, tmp_path / "a.onnx", {"input_ids": {1: "n"}}
    )
    assert converter.load_into(target, file).proved
    assert converter.verify(file, target)
    assert target.config._attn_implementation == "sdpa"
    assert not any(module._forward_hooks for module in target.modules())


def test_keys_are_those_of_published_checkpoints(tmp_path):
    model = trained(transformers.ViTModel, transformers.ViTConfig(image_size=8, patch_size=4, **WIDTHS))
    model.config.save_pretrained(tmp_path)
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8)}
    file = exports.export(model, lambda **x: dict(model(**x)), inputs, tmp_path / "vit.onnx")
    converter.convert(file, tmp_path / "out", like=tmp_path)
    assert_opens_as(tmp_path / "out", model)


def test_a_config_of_another_model_is_refused(tmp_path):
    model, file = exports.bert(tmp_path)
    model.config.hidden_act = "relu"
    model.config.save_pretrained(tmp_path)
    with pytest.raises(converter.MatchError, match=r"BertForMaskedLM: .*applies Gelu.*applies relu"):
        converter.convert(file, tmp_path / "out", like=tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_diffusers_autoencoder(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2, sample_size=8).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_config(tmp_path)

    def encode(sample):
        return {"latent_parameters": model.encode(sample).latent_dist.parameters}

    def decode(latent_sample):
        return {"sample": model.decode(latent_sample).sample}

    files = [
        exports.export(model, encode, {"sample": torch.randn(1, 3, 8, 8)}, tmp_path / "a.onnx"),
        exports.export(model, decode, {"latent_sample": torch.randn(1, 4, 8, 8)}, tmp_path / "b.onnx"),
    ]
    converter.convert(files, tmp_path / "out", like=tmp_path)
    loaded = diffusers.AutoencoderKL.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox", "dinov2", "llava"])
def test_the_library_loads_the_keys_of_classes_that_it_converts(kind, tmp_path):
    text, vision = {"vocab_size": 50, "num_key_value_heads": 2, **WIDTHS}, {"patch_size": 56, **WIDTHS}
    both = {"text_config": text | {"model_type": "llama"}, "vision_config": vision}
    settings = {"dinov2": vision, "llava": both}.get(kind, text)
    config = transformers.AutoConfig.for_model(kind, **settings)
    heads = {"dinov2": transformers.MODEL_MAPPING, "llava": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING}
    model = trained(heads.get(kind, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)], config)
    state = model.state_dict()
    keys = stored_keys(model, "transformers", adapt(model).file_keys(None))
    save_file(
        {name: state[key] for name, key in keys.items()}, tmp_path / "model.safetensors", {"format": "pt"}
    )
    (tmp_path / "config.json").write_text(config_text(model, "transformers", "float32"))
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), state, atol=0, rtol=0)

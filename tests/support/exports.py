"""Tiny random `transformers` models, and ONNX files of them with the names of Hugging Face's exports."""

import warnings

import torch
import transformers
from safetensors.torch import load_file

from converter.frameworks.pytorch.caches import unpacked

WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def trained(cls, config):
    """No two tensors are alike, and none is a constant."""
    torch.manual_seed(1)
    model = cls(config).eval()
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(1 if is_scale else 0, 0.2)
    model.config.architectures = [cls.__name__]
    return model


def export(model, function, inputs, path, open_axes=None):
    """`function` takes the inputs by name, and gives the outputs by name."""

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return tuple(function(**dict(zip(inputs, tensors))).values())

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Exported().eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(function(**inputs)),
            dynamic_axes=open_axes,
            dynamo=False,
        )
    return str(path)


def tokens(length=6):
    return torch.randint(4, 40, (1, length))


def bert(folder, cls=transformers.BertForMaskedLM, outputs=("logits",), part=lambda model: model):
    model = trained(cls, transformers.BertConfig(vocab_size=50, max_position_embeddings=20, **WIDTHS))
    model.config.save_pretrained(folder)

    def run(input_ids):
        result = part(model)(input_ids)
        return {name: result[name] for name in outputs}

    return model, export(model, run, {"input_ids": tokens()}, folder / "model.onnx", {"input_ids": {1: "n"}})


def bart_config():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    both = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    return transformers.BartConfig(vocab_size=50, d_model=16, max_position_embeddings=20, **both)


def seq2seq(folder, model):
    """The files of the encoder, of the decoder's first step, and of its later steps."""
    model.config.save_pretrained(folder)
    ids, mask = tokens(), torch.ones(1, 6, dtype=torch.long)

    def encode(**inputs):
        return {"last_hidden_state": model.get_encoder()(**inputs).last_hidden_state}

    def decode(input_ids, encoder_attention_mask, encoder_hidden_states=None, **past):
        cache = None
        if past:
            sides = {side: transformers.DynamicCache() for side in ("decoder", "encoder")}
            for name in (name for name in past if name.endswith(".key")):
                _, layer, side, _ = name.split(".")
                sides[side].update(past[name], past[name.removesuffix("key") + "value"], int(layer))
            cache = transformers.EncoderDecoderCache(*sides.values())
        result = model(
            attention_mask=encoder_attention_mask,
            decoder_input_ids=input_ids,
            encoder_outputs=(states if past else encoder_hidden_states,),
            past_key_values=cache,
            use_cache=True,
        )
        present = {name: each for name, each in unpacked(result).items() if not past or "decoder" in name}
        return {"logits": result.logits, **present}

    source = {"input_ids": ids, "attention_mask": mask}
    states = encode(**source)["last_hidden_state"].detach()
    first = {"input_ids": tokens(4), "encoder_attention_mask": mask, "encoder_hidden_states": states}
    _, *present = decode(**first).items()
    past = {name.replace("present", "past_key_values"): each.detach() for name, each in present}
    later = {"input_ids": tokens(1), "encoder_attention_mask": mask, **past}
    axes = {name: {2: "encoder_length" if "encoder" in name else "past_length"} for name in past}
    axes["encoder_attention_mask"] = {1: "encoder_length"}
    return [
        export(model, encode, source, folder / "encoder.onnx", {name: {1: "n"} for name in source}),
        export(model, decode, first, folder / "decoder.onnx"),
        export(model, decode, later, folder / "decoder_with_past.onnx", axes),
    ]


def causal(folder, model):
    """The files of a decoder without its cache, and with it."""
    model.config.save_pretrained(folder)

    def decode(input_ids, **past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(*(past[f"past_key_values.{layer}.{name}"] for name in ("key", "value")), layer)
        result = model(input_ids=input_ids, past_key_values=cache, use_cache=True)
        return {"logits": result.logits, **unpacked(result)}

    _, *present = decode(tokens(4)).items()
    past = {name.replace("present", "past_key_values"): each.detach() for name, each in present}
    axes = {name: {2: "past_length"} for name in past}
    return [
        export(model, decode, {"input_ids": tokens()}, folder / "decoder.onnx"),
        export(model, decode, {"input_ids": tokens(1), **past}, folder / "decoder_with_past.onnx", axes),
    ]


def clip(folder):
    """The files of the text tower and of the vision tower."""
    text = {"vocab_size": 50, "max_position_embeddings": 12, "bos_token_id": 0, "eos_token_id": 2, **WIDTHS}
    vision = {"image_size": 8, "patch_size": 4, **WIDTHS}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=12)
    model = trained(transformers.CLIPModel, config)
    model.config.save_pretrained(folder)

    def read(input_ids):
        return {"text_embeds": model.get_text_features(input_ids).pooler_output}

    def see(pixel_values):
        return {"image_embeds": model.get_image_features(pixel_values).pooler_output}

    return model, [
        export(model, read, {"input_ids": tokens()}, folder / "text_model.onnx", {"input_ids": {1: "n"}}),
        export(model, see, {"pixel_values": torch.randn(1, 3, 8, 8)}, folder / "vision_model.onnx"),
    ]


def assert_opens_as(folder, model, missing=()):
    """The folder is what the library itself saves, and loads to the same values."""
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert (sorted(report["missing_keys"]), list(report["unexpected_keys"])) == (sorted(missing), [])
    assert loaded.config.architectures == [type(model).__name__]
    state = loaded.state_dict()
    for name, tensor in model.state_dict().items():
        assert name in missing or torch.equal(state[name], tensor), name
    model.save_pretrained(own := folder.parent / "saved by the library")
    written = {name for file in folder.glob("*.safetensors") for name in load_file(file)}
    assert written == load_file(own / "model.safetensors").keys() - {*missing}

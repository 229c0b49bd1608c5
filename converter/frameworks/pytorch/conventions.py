"""How Hugging Face's exports name their inputs and outputs, and how its classes take and give the same."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

from converter.frameworks.pytorch import caches
from converter.proof.calling import bind, replaced

_STATES = "encoder_hidden_states"
_CROSS_CACHE = "past_key_values.0.encoder.key"
# A decoder's export calls its own inputs what the whole model calls the encoder's.
_DECODER_NAMES = {
    **{name: f"decoder_{name}" for name in ("input_ids", "inputs_embeds", "attention_mask", "position_ids")},
    "encoder_attention_mask": "attention_mask",
    _STATES: "encoder_outputs",
}
# The flag without which a model does not return such an output.
_REQUESTS = {
    "output_attentions": re.compile(r"(\w+_)?attentions\.\d+"),
    "output_hidden_states": re.compile(r"(\w+_)?hidden_states\.\d+"),
    "use_cache": re.compile(r"present\..+"),
}


def skips_encoder(signature: inspect.Signature, inputs: Collection[str]) -> bool:
    """Whether these are a decoder's inputs, and the function is that of an encoder and a decoder."""
    has_both = {"encoder_outputs", "decoder_input_ids"} <= signature.parameters.keys()
    return has_both and (_STATES in inputs or _CROSS_CACHE in inputs)


def as_exported(signature: inspect.Signature, inputs: Collection[str]) -> inspect.Signature:
    """The signature, with the names that the file uses."""
    if not skips_encoder(signature, inputs):
        return signature
    names = {own: name for name, own in _DECODER_NAMES.items() if name in inputs}
    parameters = (
        each.replace(name=names.get(each.name, each.name))
        for each in signature.parameters.values()
        if each.name in names or each.name not in _DECODER_NAMES
    )
    return signature.replace(parameters=list(parameters))


def call(
    function: Callable[..., Any],
    signature: inspect.Signature,
    tensors: Mapping[str, Any],
    outputs: Collection[str],
) -> Any:
    """`function` is a module or one of its methods. `outputs` are the file's."""
    owner: Any = function.__self__ if inspect.ismethod(function) else function
    if skips_encoder(signature, tensors):
        tensors = _for_decoder(owner, tensors)
    args, kwargs = bind(signature, caches.packed(owner, signature, tensors))
    with ExitStack() as stack:
        if isinstance(owner, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
            kwargs |= _requests(signature, outputs)
            for config in _configs(owner) if "output_attentions" in kwargs else ():
                # The fused kernels never form the attention weights.
                stack.enter_context(replaced(config, "_attn_implementation_internal", "eager"))
        return function(*args, **kwargs)


def hidden_results(result: Any, is_noisy: bool) -> dict[str, Any]:
    """The tensors inside the objects that a model returns: a cache, or an autoencoder's distribution."""
    if (latent := getattr(result, "latent_dist", None)) is None:
        return caches.unpacked(result)
    return {
        "latent_parameters": latent.parameters,
        "latent_sample": latent.sample() if is_noisy else latent.mode(),
    }


def _for_decoder(model: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    if (states := tensors.get(_STATES)) is None:
        # Beside a full cache, only their shape is read.
        batch, heads, length, width = tensors[_CROSS_CACHE].shape
        config = getattr(model, "config", None)
        width = getattr(getattr(config, "encoder", config), "hidden_size", heads * width)
        states = tensors[_CROSS_CACHE].new_zeros(batch, length, width)
    record = getattr(sys.modules.get("transformers.modeling_outputs"), "BaseModelOutput", None)
    renamed = {_DECODER_NAMES.get(name, name): tensor for name, tensor in tensors.items()}
    return renamed | {"encoder_outputs": record(last_hidden_state=states) if record else (states,)}


def _requests(signature: inspect.Signature, outputs: Collection[str]) -> dict[str, bool]:
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    return {
        flag: True
        for flag, pattern in _REQUESTS.items()
        if (takes_any or flag in signature.parameters) and any(map(pattern.fullmatch, outputs))
    }


def _configs(model: Any) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    return [*{id(config): config for config in found if hasattr(config, "_attn_implementation")}.values()]

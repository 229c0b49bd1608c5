"""The files that `from_pretrained` wants for a model."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Mapping
from typing import Any

WEIGHTS_NAMES = {"transformers": "model.safetensors", "diffusers": "diffusion_pytorch_model.safetensors"}


def stored_keys(model: Any, library: str, keys: Mapping[str, str]) -> dict[str, str]:
    """`keys` gives the parameter for each name in the state dict. The result does so for the file."""
    if library != "transformers":
        return dict(keys)
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    untied = {key for name, key in keys.items() if name not in tied}
    own = {name: key for name, key in keys.items() if name not in tied or key not in untied}
    names = _checkpoint_names(model, list(own))
    return {names.get(name, name): key for name, key in own.items()}


def config_text(model: Any, library: str, dtype: str) -> str:
    if library != "transformers":
        return str(model.to_json_string())
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    waiting = [config]
    for each in waiting:
        each.dtype = dtype
        waiting += [inner for name in each.sub_configs if (inner := getattr(each, name, None)) is not None]
    return str(config.to_json_string())


def _checkpoint_names(model: Any, names: list[str]) -> dict[str, str]:
    """Published checkpoints may name a tensor otherwise than its class does.

    Where they also split or join tensors, the class's own names stay, which it loads too.
    """
    try:
        revert = importlib.import_module("transformers.core_model_loading").revert_weight_conversion
    except (ImportError, AttributeError):  # Earlier releases rename nothing.
        return {}
    state = model.state_dict()
    empty = {name: state[name].to("meta") for name in names}
    renamed = {id(tensor): name for name, tensor in revert(model, dict(empty)).items()}
    is_renaming = renamed.keys() == set(map(id, empty.values()))
    return {name: renamed[id(tensor)] for name, tensor in empty.items()} if is_renaming else {}

"""Loads a weights file into a live model, strictly."""

from __future__ import annotations

from collections.abc import Sequence

from converter.checkpoints import Checkpoint, open_checkpoint
from converter.errors import MatchError, ModelError
from converter.frameworks.keras.layout import TOP_LEVEL
from converter.frameworks.pytorch.layout import BATCH_COUNTER
from converter.proof.failures import cause_of
from converter.proof.live import LiveModel
from converter.text import listed


def load_weights(live: LiveModel, path: str) -> set[str]:
    """Gives the names of the element types in the file, as they were before any widening."""
    # A sharded Keras file's index names groups, not tensors; only Keras reads it.
    if live.layout == "keras" and path.endswith(".weights.json"):
        _load_with_keras(live, path)
        return set()
    checkpoint = open_checkpoint(path)
    if live.layout != "keras" or checkpoint.format not in ("hdf5", "keras"):
        _load_by_key(live, checkpoint)
    elif path.endswith((".weights.h5", ".keras")):
        _load_with_keras(live, path)
    else:
        _check_layer_names(live, checkpoint)
        _load_with_keras(live, path, by_name=True)
    return set(checkpoint.original_dtypes().values())


def _load_by_key(live: LiveModel, checkpoint: Checkpoint) -> None:
    tensors = {original: checkpoint.tensors[name] for name, original in checkpoint.original_names().items()}
    if live.layout == "flax-linen":
        tensors = {name.replace("/", "."): tensor for name, tensor in tensors.items()}
    arrays, missing = {}, []
    for key, parameter in live.survey.parameters.items():
        if found := [tensors.pop(name) for name in (key, *parameter.aliases) if name in tensors]:
            arrays[key] = found[-1]
        elif not key.endswith(BATCH_COUNTER):
            missing.append(key)
    unused = [name for name in tensors if live.layout != "flax" or "rngs" not in name.split(".")]
    _refuse(live, checkpoint, missing, unused)
    live.assign(arrays)


def _check_layer_names(live: LiveModel, checkpoint: Checkpoint) -> None:
    """Loading by name, Keras skips without a word whatever only one side has."""
    paths = (name.removeprefix("model_weights/") for name in checkpoint.tensors)
    stored = dict.fromkeys(path.partition("/")[0] for path in paths)
    stored.pop("optimizer_weights", None)
    wanted = [layer.name for layer in getattr(live.model, "layers", ()) if layer.weights]
    wanted += [TOP_LEVEL] if "" in live.survey.modules else []
    missing = [name for name in wanted if name not in stored]
    unused = [name for name in stored if name not in wanted]
    inner = {layer.name for layer in live.model._flatten_layers()}
    if missing and (nested := [name for name in unused if name in inner]):
        raise MatchError(
            f"{checkpoint.label}: Keras would skip {listed(nested)}, since it loads by name only into "
            f"top-level layers, and these lie inside {listed(missing)}; convert again with --like"
        )
    _refuse(live, checkpoint, missing, unused)


def _refuse(live: LiveModel, checkpoint: Checkpoint, missing: Sequence[str], unused: Sequence[str]) -> None:
    problems = [f"the file lacks {listed(missing)}, which {live.label} needs"] if missing else []
    problems += [f"{live.label} has no place for {listed(unused)}"] if unused else []
    if problems:
        raise MatchError(*(f"{checkpoint.label}: {problem}" for problem in problems))


def _load_with_keras(live: LiveModel, path: str, **options: bool) -> None:
    try:
        live.model.load_weights(path, **options)
    except Exception as error:  # Keras raises several built-in types.
        raise ModelError(f"{path}: Keras cannot load it into {live.label}: {cause_of(error)}") from error

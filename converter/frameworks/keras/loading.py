"""Has Keras load its own files, strictly."""

from __future__ import annotations

from converter.checkpoints import Checkpoint, open_checkpoint
from converter.errors import MatchError, ModelError
from converter.frameworks.keras.templates import TOP_LEVEL
from converter.frameworks.loading import refuse_misfits
from converter.proof.failures import cause_of
from converter.proof.live import LiveModel
from converter.text import listed


def load_own_file(live: LiveModel, path: str) -> set[str] | None:
    # A sharded file's index names groups, not tensors; only Keras reads it.
    if path.endswith(".weights.json"):
        _load(live, path)
        return set()
    checkpoint = open_checkpoint(path)
    if checkpoint.format not in ("hdf5", "keras"):
        return None
    if path.endswith((".weights.h5", ".keras")):
        _load(live, path)
    else:
        _check_layer_names(live, checkpoint)
        _load(live, path, by_name=True)
    return set(checkpoint.original_dtypes().values())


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
    refuse_misfits(live, checkpoint, missing, unused)


def _load(live: LiveModel, path: str, **options: bool) -> None:
    try:
        live.model.load_weights(path, **options)
    except Exception as error:  # Keras raises several built-in types.
        raise ModelError(f"{path}: Keras cannot load it into {live.label}: {cause_of(error)}") from error

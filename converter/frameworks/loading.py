"""Loads a weights file into a live model, strictly."""

from __future__ import annotations

from collections.abc import Sequence

from converter.checkpoints import Checkpoint, open_checkpoint
from converter.errors import MatchError
from converter.proof.live import LiveModel
from converter.text import listed


def load_weights(live: LiveModel, path: str) -> set[str]:
    """Gives the names of the element types in the file, as they were before any widening."""
    if (types := live.load_own_file(path)) is not None:
        return types
    checkpoint = open_checkpoint(path)
    originals = checkpoint.original_names().items()
    tensors = {live.key_for(original): checkpoint.tensors[name] for name, original in originals}
    arrays, missing = {}, []
    for key, parameter in live.survey.parameters.items():
        if found := [tensors.pop(name) for name in (key, *parameter.aliases) if name in tensors]:
            arrays[key] = found[-1]
        elif not key.endswith(live.layout.counters):
            missing.append(key)
    refuse_misfits(live, checkpoint, missing, list(live.layout.weights_in(tensors)))
    live.assign(arrays)
    return set(checkpoint.original_dtypes().values())


def refuse_misfits(
    live: LiveModel, checkpoint: Checkpoint, missing: Sequence[str], unused: Sequence[str]
) -> None:
    problems = [f"the file lacks {listed(missing)}, which {live.label} needs"] if missing else []
    problems += [f"{live.label} has no place for {listed(unused)}"] if unused else []
    if problems:
        raise MatchError(*(f"{checkpoint.label}: {problem}" for problem in problems))

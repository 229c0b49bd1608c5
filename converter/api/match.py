"""`converter.match`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from converter.api.calls import public
from converter.api.filling import Options
from converter.api.porting import Like
from converter.api.sources import load_all
from converter.errors import ConfigError
from converter.frameworks import layout_name
from converter.mapping.config import ConfigSource, load_config
from converter.mapping.match import Match
from converter.pipeline.staging import check_text_replaceable, write_text
from converter.pipeline.stream import Progress
from converter.reader import ModelSource


@public
def match(
    model: ModelSource,
    like: object,
    output: str | os.PathLike[str] | None = None,
    *,
    config: ConfigSource | None = None,
    layout: str | None = None,
    batchnorm_epsilon: float | None = None,
    inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    allow_missing: Sequence[str] | None = None,
    proof: bool = True,
    force: bool = False,
    progress: Progress | None = None,
) -> Match:
    """Find the port to a target, and give it as a config that repeats it with no framework.

    Arguments not listed here are `load_into`'s.

    Args:
        model: a path, an `hf://` address, bytes, or a loaded Model.
        like: `package.module:factory`, `file.py:factory` or a live model, which is left unchanged;
            a Hugging Face config; or a checkpoint of the untrained target, which proves nothing.
        output: a YAML file to receive the config, with the evidence in comments.
        layout: the target's framework, where a template does not tell.
        batchnorm_epsilon: the target's, which a template does not tell.
        force: replace an existing `output`.

    Raises:
        MatchError: unless every slot is filled, every weight is used, and nothing is left to chance.
    """
    settings = load_config(config, layout_name, layout=layout, batchnorm_epsilon=batchnorm_epsilon)
    loaded, *others = load_all(model)
    if others:
        raise ConfigError(
            "a config describes one ONNX file; to fill one model from several, use convert --like"
        )
    target = Like(like, Options(inputs, shapes, outputs, allow_missing, proof, progress))
    read = [*loaded.check_files(), *filter(None, [settings.path]), *target.files]
    if output is not None:
        check_text_replaceable(os.fspath(output), read, force)
    found = target.find([loaded], settings, None, layout).match
    if output is not None:
        write_text(os.fspath(output), found.to_yaml(), read, force)
    return found

"""`converter.match`."""

from __future__ import annotations

import os

from converter.api.load import load
from converter.api.template import describe_template
from converter.checkpoints import open_checkpoint
from converter.collector import collector_paused
from converter.mapping.config import ConfigSource, load_config
from converter.mapping.matching import Match, match_target, plan_for_match
from converter.pipeline.staging import write_text
from converter.reader import ModelSource


def match(
    model: ModelSource,
    like: object,
    output: str | os.PathLike[str] | None = None,
    *,
    config: ConfigSource | None = None,
    layout: str | None = None,
    batchnorm_epsilon: float | None = None,
    force: bool = False,
) -> Match:
    """Pair the ONNX model's layers with the target's, and give the result as an ordinary config.

    Args:
        model: a path, an `hf://` address, bytes, or a loaded Model.
        like: a checkpoint of the untrained target, or a live PyTorch, Keras, Flax NNX or MLX model.
        output: a YAML file to receive the config, with the evidence in comments.
        config: its `layers` settle or override pairings, and its `drop` rules leave weights out.
        layout: the target's framework, where a template does not tell.
        batchnorm_epsilon: the target's, which a template does not tell.
        force: replace an existing `output`.

    Raises:
        MatchError: unless every slot is filled, every weight is used, and nothing is left to chance.
    """
    settings = load_config(config, layout=layout, batchnorm_epsilon=batchnorm_epsilon)
    loaded = load(model)
    inputs = [*loaded.check_files(), *filter(None, [settings.path])]
    if isinstance(like, str | os.PathLike):
        template = open_checkpoint(like)
        inputs += template.files
        target = describe_template(template)
    else:
        from converter.frameworks.adapting import adapt

        target = adapt(like).describe()
    with collector_paused():
        found = match_target(loaded, target, settings)
        # Some refusals, such as an unknown feature map, show only in the plan.
        plan_for_match(loaded, target, found)
    if output is not None:
        write_text(os.fspath(output), found.to_yaml(), inputs, force)
    return found

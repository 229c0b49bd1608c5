"""`converter.load_into`."""

from __future__ import annotations

from converter.api.load import load
from converter.errors import ConfigError
from converter.frameworks.adapting import adapt
from converter.graph import build_graph
from converter.mapping.config import ConfigSource, load_config
from converter.mapping.matching import Match, match_target, plan_for_match
from converter.proof.inputs import Trial, candidate_feeds
from converter.proof.reference import Reference
from converter.reader import ModelSource


def load_into(target: object, model: ModelSource, *, config: ConfigSource | None = None) -> Match:
    """Fill a live PyTorch, Keras, Flax NNX or MLX model with an ONNX model's weights: wholly, or not at all.

    The target is run in inference mode, to learn the order of its calls, and of its flattened feature maps.

    Args:
        target: the user's model.
        model: a path, an `hf://` address, bytes, or a loaded Model.
        config: its `layers` settle or override pairings, and its `drop` rules leave weights out.

    Raises:
        MatchError: if the pairing is not certain, or a layer's settings differ in a way that no weights mend.
    """
    live = adapt(target)
    settings = load_config(config, layout=live.layout)
    loaded = load(model)
    loaded.check_files()
    if not live.holds_weights:
        raise ConfigError(
            f"{live.label} is a Flax linen module, which holds no weights; "
            "write its variables to a file with converter.convert(model, output, like=module)"
        )
    live.build(next(candidate_feeds(Reference(loaded, build_graph(loaded)), live, Trial())))
    described = live.describe()
    found = match_target(loaded, described, settings)
    arrays = plan_for_match(loaded, described, found).tensors
    live.assign(arrays)
    return found

"""`converter.load_into`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from converter.api.calls import public
from converter.api.filling import Options, port_to
from converter.api.sources import ModelSources, load_all
from converter.errors import ConfigError
from converter.frameworks import adapt, layout_name
from converter.mapping.config import ConfigSource, load_config
from converter.mapping.match import Match
from converter.pipeline.stream import Progress


@public
def load_into(
    target: object,
    model: ModelSources,
    *,
    config: ConfigSource | None = None,
    inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    allow_missing: Sequence[str] | None = None,
    calibrate: Any = None,
    proof: bool = True,
    progress: Progress | None = None,
) -> Match:
    """Fill a live PyTorch, Keras, Flax NNX or MLX model with an ONNX model's weights, and prove the result.

    Print the result to see what was restored, kept and left out.

    Args:
        target: the user's model. It keeps its types, its device and its mode.
        model: a path, an `hf://` address, bytes, or a loaded Model; or a list of them, each of which
            computes the target or one of its members or methods.
        config: its `layers` settle pairings, and its `drop` rules leave weights out.
        inputs: arrays as the ONNX model takes them: by name, as a tuple, just one, or a file of them.
            The rest are made up.
        shapes: by name, the shapes of made-up inputs that have symbolic dimensions.
        outputs: the names of the ONNX outputs that the target must give. The default is all.
        allow_missing: patterns for the parameters that may keep their values, though the file lacks them.
        calibrate: real inputs, given as `inputs` are. Restored batch norms take their statistics from them.
        proof: if false, neither model is run, and weights pair only as with a template.
        progress: called with the steps of the search done so far, and the steps in all.

    Raises:
        WeightportError: unless the port is proved. The target then has the values that it had.
    """
    live = adapt(target)
    if not live.holds_weights:
        raise ConfigError(
            f"{live.label} is a {live.layout.title} module, which holds no weights; "
            "write its variables to a file with converter.convert(model, output, like=module)"
        )
    settings = load_config(config, layout_name, layout=live.layout.name)
    options = Options(inputs, shapes, outputs, allow_missing, proof, progress, calibrate=calibrate)
    return port_to(live, load_all(model), settings, options, keep=True)

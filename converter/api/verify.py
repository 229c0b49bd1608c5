"""`converter.verify`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from converter.api.load import load
from converter.api.weights import load_weights
from converter.errors import ConfigError, ModelError
from converter.frameworks.adapting import adapt
from converter.layers import find_layers
from converter.proof.divergence import Search
from converter.proof.inputs import arrangements, leaves_sizes_open, make_inputs
from converter.proof.live import LiveModel, Observation, RunError
from converter.proof.outputs import check_outputs
from converter.proof.reference import run_inner_values, run_outputs
from converter.proof.result import Divergence, Verification
from converter.proof.values import Values
from converter.reader import Model, ModelSource
from converter.tensor import Array

__all__ = ["Verification", "verify"]

_ATOL = 1e-6
# Right float32 ports measure up to 7e-6 of the largest output, and a wrong epsilon from about 7e-5.
_RTOL = {"float32": 4e-5, "float16": 1e-2, "bfloat16": 5e-2}


def verify(
    onnx: ModelSource,
    model: object,
    weights: str | os.PathLike[str] | None = None,
    *,
    inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
) -> Verification:
    """Run the ONNX model and your port on the same inputs. The result is true if their outputs agree.

    An output agrees if no element is off by more than `atol + rtol * (its largest magnitude in ONNX)`.

    Args:
        onnx: a path, an `hf://` address, bytes, or a loaded Model.
        model: a PyTorch, Keras 3, Flax NNX or MLX model. It is run in inference mode, and keeps its mode.
        weights: a file to load into `model` first, strictly.
        inputs: arrays as the ONNX model takes them: by name, as a tuple, or just one. The rest are seeded.
        shapes: by name, the shapes of seeded inputs that have symbolic dimensions.
        seed: for the seeded inputs.
        atol: 1e-6 by default.
        rtol: 4e-5 by default; 1e-2 if either side has float16 weights, and 5e-2 for bfloat16.

    Raises:
        WeightportError: if the weights do not fit, or either model cannot be run.
    """
    for name, number in (("seed", seed), ("atol", atol), ("rtol", rtol)):
        if number is not None and not 0 <= number < math.inf:
            raise ConfigError(f"{name} must be zero or more, and finite, not {number}")
    live, source = adapt(model), load(onnx)
    source.check_files(checksums=True)
    feed = make_inputs(source, seed, shapes, _by_name(source, inputs))
    live.build(source, feed)
    dtypes = set() if weights is None else load_weights(live, os.fspath(weights))
    dtypes |= {parameter.slot.dtype.name for parameter in live.survey.parameters.values()}
    dtypes |= {tensor.dtype.name for tensor in source.weights.values() if tensor.ndim > 1}
    atol = _ATOL if atol is None else atol
    rtol = max(_RTOL.get(name, 0) for name in {"float32", *dtypes}) if rtol is None else rtol

    expected = run_outputs(source, feed)
    mismatches, errors = [], []
    for arranged in arrangements(source, feed, live.channels_last):
        try:
            actual = live.run(arranged)
        except RunError as error:
            errors.append(error)
            continue
        moved = live.channels_last or any(arranged[name] is not array for name, array in feed.items())
        checks = check_outputs(expected, actual, atol, rtol, moved)
        result = Verification(checks, {name: array.shape for name, array in arranged.items()}, atol, rtol)
        if result:
            return result
        mismatches.append((result, arranged))
    if not mismatches:
        if inputs is None and not shapes and leaves_sizes_open(source):
            advice = "the ONNX model leaves sizes open; give them with --shape, in ONNX's axis order"
            raise RunError(*errors[0].problems, advice) from errors[0].__cause__
        raise errors[0]
    result, arranged = mismatches[0]
    if _is_unstable(source, feed, expected, atol, rtol):
        return result._replace(unstable=True)
    return result._replace(divergence=_locate(source, feed, live, arranged, result))


def _is_unstable(
    source: Model, feed: Mapping[str, Array], expected: Mapping[str, Array], atol: float, rtol: float
) -> bool:
    """Whether the ONNX model fails against itself, when its inputs change by no more than rounding does."""
    nudged = {
        name: np.asarray(np.nextafter(x, 2 * x)) if x.dtype.kind == "f" else x for name, x in feed.items()
    }
    checks = check_outputs(expected, run_outputs(source, nudged), atol, rtol, False)
    return any(check.allowed < check.error < math.inf for check in checks)


def _by_name(model: Model, inputs: Any) -> Mapping[str, Any] | None:
    if inputs is None or isinstance(inputs, Mapping):
        return inputs
    arrays = inputs if isinstance(inputs, tuple | list) else [inputs]
    if len(arrays) > len(model.inputs):
        raise ConfigError(f"{model.label}: got {len(arrays)} inputs, but the model takes {len(model.inputs)}")
    return {value.name: array for value, array in zip(model.inputs, arrays)}


def _locate(
    source: Model,
    feed: Mapping[str, Array],
    live: LiveModel,
    arranged: Mapping[str, Array],
    result: Verification,
) -> Divergence | None:
    calls: list[Observation] = []
    try:
        live.run(arranged, calls.append)
        arrays = run_inner_values(source, feed)
    except (RunError, ModelError):  # The verdict stands without a culprit.
        return None
    worst = max((check.relative_error for check in result.outputs if math.isfinite(check.error)), default=0)
    # A fault may grow on its way to the output, but rounding must not be blamed for a gross one.
    tolerance = max(result.rtol / 2, _RTOL["float32"] / 4, min(worst, 1) / 10_000)
    layers = [use.layer for use in find_layers(source).uses]
    return Search(live, calls, layers, Values(arrays, tolerance)).first_divergence()

"""`converter.verify`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from converter.api.calls import public
from converter.api.load import load
from converter.errors import ConfigError
from converter.frameworks import adapt
from converter.frameworks.loading import load_weights
from converter.graph import build_graph
from converter.proof.inputs import Trial
from converter.proof.judging import Tolerance
from converter.proof.reference import Reference
from converter.proof.result import Verification
from converter.proof.verifying import Verifier
from converter.reader import ModelSource

__all__ = ["Verification", "verify"]


@public
def verify(
    onnx: ModelSource,
    model: object,
    weights: str | os.PathLike[str] | None = None,
    *,
    inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
) -> Verification:
    """Run the ONNX model and your port on the same inputs. The result is true if their outputs agree.

    By default, each element may be off by what rounding can have done to it, and no more.

    Args:
        onnx: a path, an `hf://` address, bytes, or a loaded Model.
        model: a PyTorch, Keras 3, Flax or MLX model. It is run in inference mode, and keeps its mode.
        weights: a file to load into `model` first, strictly.
        inputs: arrays as the ONNX model takes them: by name, as a tuple, just one, or a file of them.
            The rest are seeded.
        shapes: by name, the shapes of seeded inputs that have symbolic dimensions.
        outputs: the names of the ONNX outputs to compare. The default is all.
        seed: for the seeded inputs.
        atol: an error that every element is allowed. The default is at most 1e-6.
        rtol: allow exactly `atol + rtol * (the output's largest magnitude in ONNX)`.

    Raises:
        WeightportError: if the weights do not fit, or either model cannot be run.
    """
    for name, number in (("seed", seed), ("atol", atol), ("rtol", rtol)):
        if number is not None and not 0 <= number < math.inf:
            raise ConfigError(f"{name} must be zero or more, and finite, not {number}")
    live, source = adapt(model), load(onnx)
    source.check_files(checksums=True)
    verifier = Verifier(
        Reference(source, build_graph(source)),
        live.facing(source),
        Trial(inputs, shapes, outputs, seed),
        Tolerance(atol, rtol),
        lambda: () if weights is None else load_weights(live, os.fspath(weights)),
    )
    return verifier.verify()

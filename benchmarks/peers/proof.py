"""Compares a PyTorch model with onnxruntime."""

import sys

import numpy as np
import onnxruntime
import torch


def sample(session, batch, tokens):
    """Seeded inputs. An open first axis has the size `batch`, and any other open axis `tokens`."""
    random, arrays = np.random.default_rng(0), {}
    for declared in session.get_inputs():
        shape = [n if isinstance(n, int) else tokens if at else batch for at, n in enumerate(declared.shape)]
        if "mask" in declared.name:
            array = np.ones(shape, np.int64)
            array[-1, -2:] = 0
        elif "int" in declared.type:
            array = random.integers(2 if "type" in declared.name else 32, size=shape)
        else:
            array = random.standard_normal(shape, "f4")
        arrays[declared.name] = array
    return arrays


def require_agreement(module, model, batches=(1,), tokens=16):
    """Exits unless the two agree at each batch size. Returns the last inputs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # ArcFace declares one row of output, whatever the batch size.
    session = onnxruntime.InferenceSession(model, options)
    for batch in batches:
        arrays = sample(session, batch, tokens)
        (expected,) = session.run(None, arrays)
        tensors = list(map(torch.from_numpy, arrays.values()))
        with torch.no_grad():
            output = module(*tensors)
        actual = (output if isinstance(output, torch.Tensor) else output[0]).numpy()
        if actual.shape != expected.shape:
            sys.exit(f"the output has the shape {actual.shape}, and onnxruntime's {expected.shape}")
        if not (error := np.abs(actual - expected).max()) <= 1e-4 * np.abs(expected).max():
            sys.exit(f"the output differs from onnxruntime's by {error}")
    return tensors

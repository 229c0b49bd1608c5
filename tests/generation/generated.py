"""Generates a model and runs it as its user would, with nothing of the proof's."""

import runpy

import numpy as np

import converter

LAYOUTS = ("pytorch", "keras", "flax", "mlx")


def generated(onnx, folder, layout, **options):
    """The result, and the names in the module."""
    source = onnx.SerializeToString() if hasattr(onnx, "SerializeToString") else onnx
    result = converter.generate(source, folder, layout=layout, force=True, **options)
    return result, runpy.run_path(result.files[0])


def to_framework(layout, array):
    array = np.array(array)
    if array.dtype.name in ("float16", "bfloat16"):
        array = array.astype(np.float32)
    if layout == "pytorch":
        import torch

        return torch.from_numpy(array)
    if layout == "mlx":
        import mlx.core as mx

        return mx.array(array)
    import jax.numpy as jnp

    return jnp.asarray(array) if layout == "flax" else array


def call(layout, model, arrays):
    given = [to_framework(layout, array) for array in arrays]
    result = model(given) if layout == "keras" and len(given) > 1 else model(*given)
    return list(result) if isinstance(result, tuple) else [result]


def to_numpy(value):
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    return np.asarray(value.detach() if hasattr(value, "detach") else value)


def outputs(layout, model, arrays):
    return to_numpy(call(layout, model, arrays))

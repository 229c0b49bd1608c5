"""From a loaded model to the arrays to save: each function is the middle of one user's script."""

import numpy as np

from benchmarks.peers import arcface


def each(change):
    return lambda model: {name: np.ascontiguousarray(change(array)) for name, array in model.weights()}


def dump(model):
    return dict(model.weights())


def with_constants(model):
    return dump(model) | {name: array for name, array in model.constants() if array.dtype.kind == "f"}


def bfloat16(model):
    import ml_dtypes

    return each(lambda array: array.astype(ml_dtypes.bfloat16))(model)


def rename(model):
    return {name.replace("layers.", "blocks."): array for name, array in model.weights()}


def split(model):
    return {
        f"{name}.{part}": np.ascontiguousarray(half)
        for name, array in model.weights()
        for part, half in zip("ab", np.split(array, 2, axis=1))
    }


def concat(model):
    weights = dump(model)
    return {
        name.replace(".up.", "."): np.concatenate([array, weights[name.replace(".up.", ".gate.")]], axis=1)
        for name, array in weights.items()
        if ".up." in name
    }


def dequantize(model):
    weights = dump(model)
    for name, scale, zero in model.inputs_of("DequantizeLinear"):
        weights[name] = (weights[name].astype(np.float32) - weights.pop(zero)) * weights.pop(scale)
    return weights


def dequantize_nbits(model):
    weights = dump(model)
    for _, name, scales in model.inputs_of("MatMulNBits"):
        packed = weights[name]
        outputs, blocks, _ = packed.shape
        values = np.stack([packed & 15, packed >> 4], axis=-1).reshape(outputs, blocks, -1).astype(np.float32)
        values -= 8
        values *= weights.pop(scales).reshape(outputs, blocks, 1)
        weights[name] = values.reshape(outputs, -1)
    return weights


def fold(model):
    weights = dump(model)
    for (_, kernel, bias), (_, *norm) in zip(model.inputs_of("Conv"), model.inputs_of("BatchNormalization")):
        gamma, beta, mean, variance = map(weights.pop, norm)
        factor = gamma / np.sqrt(variance + 1e-5)
        weights[kernel] = weights[kernel] * factor[:, None, None, None]
        weights[bias] = (weights[bias] - mean) * factor + beta
    return weights


EDITS = {
    **{edit.__name__: edit for edit in (dump, with_constants, bfloat16, rename, split, concat)},
    **{edit.__name__: edit for edit in (dequantize, dequantize_nbits, fold)},
    **{layout: lambda model, layout=layout: arcface.port(model, layout) for layout in arcface.LAYOUTS},
    "float16": each(lambda array: array.astype(np.float16)),
    "transpose": each(lambda array: array.T),
    "reshape": each(lambda array: array.reshape(-1, 32)),
    "squeeze": each(lambda array: array[None, :, :, None].squeeze(0)),
    "flip": each(lambda array: array[:, ::-1]),
    "slice": each(lambda array: array[:, 8:-8]),
    "rearrange": each(lambda array: array.reshape(len(array), 8, -1).transpose(1, 0, 2)),
}

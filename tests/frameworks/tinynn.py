"""A framework that weightport does not know. Channels come last, and `toy/` is its folder."""

from functools import partialmethod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

# Each hears of every operation: its name, its function of arrays, its operands and its result.
listeners = []


def _apply(name, formula, *operands):
    def function(*arrays):
        return Array(formula(*(array.data for array in arrays)))

    operands = [x if isinstance(x, Array) else Array(np.float32(x)) for x in operands]
    result = function(*operands)
    for listen in listeners:
        listen(name, function, operands, result)
    return result


class Array:
    def __init__(self, data):
        self.data = np.asarray(data)
        self.shape, self.dtype = self.data.shape, self.data.dtype

    def _with(self, ufunc, *others):
        return _apply(ufunc.__name__, ufunc, self, *others)

    __add__, __sub__ = partialmethod(_with, np.add), partialmethod(_with, np.subtract)
    __mul__, __truediv__ = partialmethod(_with, np.multiply), partialmethod(_with, np.divide)
    __matmul__, __pow__ = partialmethod(_with, np.matmul), partialmethod(_with, np.power)
    maximum = partialmethod(_with, np.maximum)

    def reshape(self, *shape):
        return _apply("reshape", lambda x: x.reshape(shape), self)

    def transpose(self, *order):
        return _apply("transpose", lambda x: x.transpose(order), self)


def _conv(x, taps):
    return np.einsum("nhwiyx,iyxo->nhwo", sliding_window_view(x, taps.shape[1:3], (1, 2)), taps)


def filled(value, shape):
    return Array(np.full(shape, value, np.float32))


class Module:
    def modules(self, path=""):
        yield path, self
        for name, member in vars(self).items():
            if isinstance(member, Module):
                yield from member.modules(f"{path}.{name}".lstrip("."))

    def arrays(self):
        return {
            f"{path}.{name}".lstrip("."): member
            for path, module in self.modules()
            for name, member in vars(module).items()
            if isinstance(member, Array)
        }

    def load(self, path):
        stored, arrays = load_file(path), self.arrays()
        assert {key: x.shape for key, x in stored.items()} == {key: x.shape for key, x in arrays.items()}
        for key, array in arrays.items():
            array.data = stored[key]
        return self


class Conv(Module):
    def __init__(self, inputs, outputs, size):
        self.taps, self.bias = filled(0, (inputs, size, size, outputs)), filled(0, outputs)

    def __call__(self, x):
        return _apply("conv", _conv, x, self.taps) + self.bias


class Norm(Module):
    def __init__(self, channels, epsilon=1e-5):
        self.gain, self.shift, self.centre, self.spread = (filled(value, channels) for value in (1, 0, 0, 1))
        self.epsilon = epsilon

    def __call__(self, x):
        return (x - self.centre) / (self.spread + self.epsilon) ** 0.5 * self.gain + self.shift


class Dense(Module):
    def __init__(self, inputs, outputs):
        self.taps, self.bias = filled(0, (inputs, outputs)), filled(0, outputs)

    def __call__(self, x):
        return x @ self.taps + self.bias

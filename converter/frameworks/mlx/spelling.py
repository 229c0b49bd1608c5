"""How generated MLX source spells the primitives."""

from __future__ import annotations

from typing import ClassVar

from converter.frameworks.mlx.layout import Mlx
from converter.frameworks.nn_layers import CONV_SETTINGS, NnSpelling
from converter.generation.primitives.maps import window_of
from converter.generation.program import Node, Var
from converter.generation.spelling import Code, Spell, Stock, code
from converter.generation.stock_settings import even_padding, features, window_settings
from converter.generation.tables import (
    COMMON,
    box_choice,
    clip_or_bound,
    counting,
    filling,
    fourier,
    joining,
    prefixed,
    turning,
)
from converter.layers import Layer
from converter.layers.kinds.recurrent import has_default_activations

_STARTS = {"zeros": "mx.zeros(shape)", "ones": "mx.ones(shape)", "normal": "0.02 * mx.random.normal(shape)"}
_SWEEP = '''
def sweep(layer, x, *state):
    """A recurrent layer's outputs, and then its last state."""
    outputs = layer(x, *state)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return outputs[0], *(each[:, -1] for each in outputs)
'''
_SCATTER = '''
def scatter(x, indices, updates):
    """A copy of x, with other values at the indices."""
    x = mx.array(x)
    x[indices] = updates
    return x
'''


def _conv(node: Node) -> Code | None:
    window = window_of(node)
    if node["bias"] or not window.is_even or len(window.kernel) > (3 if node["groups"] == 1 else 2):
        return None
    template = f"mx.conv{len(window.kernel)}d(x, weight, {CONV_SETTINGS})"
    return code(template, **window_settings(window), padding=even_padding(window))


def _pool(node: Node) -> Code | None:
    window = window_of(node)
    if (
        not (window.is_even and node["counts_pads"])
        or node["extra"]
        or set(window.dilations) != {1}
        or window.kernel[3:]
    ):
        return None
    template = f"nn.{node.op[:3].title()}Pool{len(window.kernel)}d(kernel_size, stride, padding=padding)(x)"
    return code(template, **window_settings(window), padding=even_padding(window))


def _log_softmax(node: Node) -> Code | None:
    """MLX's own crashes the process on an axis of length 1."""
    length = node["x"].shape[node["axis"]]
    return Code("nn.log_softmax(x, axis)") if isinstance(length, int) and length > 1 else None


def _pad(node: Node) -> Code | None:
    if node["mode"] == "constant":
        return code("mx.pad(x, pads, constant_values=value)", value=node["value"] or 0)
    return Code("mx.pad(x, pads, mode=mode)") if node["mode"] == "edge" else None


_TABLE: dict[str, Spell] = {
    **COMMON,
    **prefixed("mx", "abs exp expm1 log log1p sqrt rsqrt erf floor ceil round sign isnan isinf"),
    **prefixed("mx", "sigmoid sin cos tan sinh cosh tanh"),
    **prefixed("mx", "asin=arcsin acos=arccos atan=arctan asinh=arcsinh acosh=arccosh atanh=arctanh"),
    **prefixed("mx", "maximum minimum", "x, y"),
    **prefixed("mx", "tril triu", "x, k=diagonal"),
    **prefixed("mx", "softmax cumsum cumprod", "x, axis"),
    **prefixed(
        "nn", "relu relu6 softplus softsign gelu gelu_tanh=gelu_approx silu mish hard_swish=hardswish"
    ),
    **{op: f"x.{op}(axes, keepdims=keepdims)" for op in ("sum", "mean", "max", "min", "prod")},
    **{op: f"x.{op}(axes, keepdims=keepdims).astype(mx.int64)" for op in ("argmax", "argmin")},
    **dict.fromkeys(["max_pool", "avg_pool"], _pool),
    "argsort": "mx.argsort(x, axis).astype(mx.int64)",
    "log_softmax": _log_softmax,
    "elu": "nn.elu(x, alpha=alpha)",
    "leaky_relu": lambda node: (
        Code("nn.leaky_relu(x, slope)") if isinstance(node["slope"], float) and node["slope"] <= 1 else None
    ),
    "clip": clip_or_bound("mx"),
    "where": "mx.where(condition, x, y)",
    "cast": "x.astype(dtype)",
    "nonzero": "mx.array(np.flatnonzero(np.array(x)))",
    "einsum": "mx.einsum(equation, *xs)",
    "attention": "mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask=bias)",
    "full": filling("mx"),
    "arange": counting("mx"),
    "array": "mx.array([*values], dtype)",
    "normal": "mx.random.normal(shape)",
    "uniform": "mx.random.uniform(shape=shape)",
    "flatten": "x.flatten(first, last)",
    "unflatten": "mx.unflatten(x, axis, sizes)",
    "transpose": turning("x.swapaxes(first, second)", "x.transpose(*order)"),
    "broadcast": "mx.broadcast_to(x, shape)",
    "tile": "mx.tile(x, repeats)",
    "repeat": "mx.repeat(x, times, axis)",
    **joining("mx"),
    "split": "x.split(count, axis)",
    "flip": "mx.flip(x, axes)",
    "take_along": "mx.take_along_axis(x, indices, axis)",
    "scatter": "scatter(x, indices, updates)",
    "scatter_add": "x.at[indices].add(updates)",
    "pad": _pad,
    "conv": _conv,
}


class MlxSpelling(NnSpelling):
    layout = Mlx()
    package, requirement = "mlx.nn", "mlx (on Linux, 'mlx[cpu]')"
    imports: ClassVar = {
        "mx": "import mlx.core as mx",
        "np": "import numpy as np",
        "nn": "from mlx import nn",
    }
    table = _TABLE
    defaults: ClassVar = {
        **dict.fromkeys(["stride", "dilation", "groups"], 1),
        **dict.fromkeys(["padding", "output_padding", "constant_values", "k"], 0),
        **{"keepdims": False, "bias": True, "mask": None, "eps": 1e-5, "momentum": 0.1, "alpha": 1.0},
    }
    helpers: ClassVar = {
        "sweep": _SWEEP,
        "scatter": _SCATTER,
        "fft": fourier("mx", "real + 1j * imaginary"),
        "best_boxes": box_choice("np.array(x)", "mx.array"),
    }
    type_template = "mx.{}"
    types: ClassVar = {"bool": "mx.bool_"}
    held: ClassVar = {"float64": "float32"}
    reserved = """
        apply apply_to_modules children clear copy eval filter_and_map freeze fromkeys get is_module items
        keys leaf_modules load_weights modules named_modules parameters pop popitem save_weights set_dtype
        setdefault state train trainable_parameter_filter trainable_parameters training unfreeze update
        update_modules valid_child_filter valid_parameter_filter values
    """

    def array(self, var: Var, start: str | None) -> tuple[str, str]:
        fixed = "mx.zeros(shape, dtype)\nself.freeze(keys='member', recurse=False)"
        return f"self.member = {_STARTS[start] if start else fixed}", "self.member"

    def ending(self) -> str:
        narrowed = f"model = Model()\n    model.set_dtype(mx.{self.dtype})\n    return model"
        return f'''
def build():
    """The untrained model."""
    {"return Model()" if self.dtype == "float32" else narrowed}


def load():
    """The model with its weights, in inference mode."""
    model = build()
    model.load_weights(str(WEIGHTS))
    mx.eval(model.parameters())
    return model.eval()
'''

    def _batch_norm(self, layer: Layer) -> Stock | None:
        if layer.attributes["rank"] > 4:
            return None
        momentum = round(1 - layer.attributes["momentum"], 7)
        return self.layer(
            layer,
            "nn.BatchNorm(channels, eps=epsilon, momentum=momentum)",
            **features(layer),
            momentum=momentum,
        )

    def _rms_norm(self, layer: Layer) -> Stock:
        return self.layer(layer, "nn.RMSNorm(features, eps=epsilon)", **features(layer))

    def _group_norm(self, layer: Layer) -> Stock | None:
        stated = features(layer)
        if not stated["bias"]:
            return None
        if stated["groups"] == stated["channels"]:
            return self.layer(layer, "nn.InstanceNorm(channels, eps=epsilon, affine=True)", **stated)
        return self.layer(
            layer, "nn.GroupNorm(groups, channels, eps=epsilon, pytorch_compatible=True)", **stated
        )

    def _lstm(self, layer: Layer) -> Stock | None:
        if layer.attributes["is_whole"] or not has_default_activations(layer):
            return None
        state = (", h, c" if layer.kind == "lstm" else ", h") * layer.attributes["has_state"]
        template = f"nn.{layer.kind.upper()}(in_features, hidden_size, bias=bias)"
        return self.layer(layer, template, f"sweep(self.member, x{state})", **features(layer))

    _gru = _rnn = _lstm

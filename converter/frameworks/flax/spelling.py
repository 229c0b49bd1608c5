"""How generated Flax NNX source spells the primitives."""

from __future__ import annotations

from typing import Any, ClassVar

from converter.frameworks.flax.layout import Flax
from converter.generation.primitives.maps import Window, window_of
from converter.generation.program import Node, Var, syms, variables
from converter.generation.spelling import Code, Spell, Spelling, Stock, code
from converter.generation.stock_settings import conv_settings, features, is_bilinear
from converter.generation.tables import (
    COMMON,
    box_choice,
    clip_or_bound,
    counting,
    filling,
    fourier,
    prefixed,
    turning,
)
from converter.layers import Layer
from converter.layers.kinds.recurrent import has_default_activations

_STARTS = {
    "zeros": "jnp.zeros(shape)",
    "ones": "jnp.ones(shape)",
    "normal": "0.02 * rngs.params.normal(shape)",
}
_PLAIN_VARIANCE = "epsilon=epsilon, use_fast_variance=False"
_CELLS = {"lstm": "OptimizedLSTMCell", "gru": "GRUCell"}


def _is_fixed(window: Window) -> bool:
    return not syms(window.pads) and not variables(window.pads)


def _conv(node: Node) -> Code | None:
    window = window_of(node)
    if node["bias"] or not _is_fixed(window) or len(window.kernel) > 3:
        return None
    sides = "DHW"[-len(window.kernel) :]
    settings = "strides, pads, rhs_dilation=dilations, dimension_numbers=order, feature_group_count=groups"
    return code(
        f"jax.lax.conv_general_dilated(x, weight, {settings})",
        order=(f"N{sides}C", f"{sides}IO", f"N{sides}C"),
    )


def _pool(node: Node) -> Code | None:
    window, is_mean = window_of(node), node.op == "avg_pool"
    if set(window.dilations) != {1} or not _is_fixed(window) or (is_mean and node["extra"]):
        return None
    pads = (
        tuple((before, after + more) for (before, after), more in zip(window.pads, node["extra"]))
        or window.pads
    )
    more = ", count_include_pad=counts_pads" * is_mean
    padding = pads if any(map(any, pads)) else "VALID"
    return code(f"nnx.{node.op}(x, kernel, strides, padding=padding{more})", padding=padding)


def _pad(node: Node) -> Code:
    if node["mode"] == "constant":
        return code("jnp.pad(x, pads, constant_values=value)", value=node["value"] or 0)
    return Code("jnp.pad(x, pads, mode=mode)")


def _resize(node: Node) -> Code | None:
    if not is_bilinear(node):
        return None
    batch, channels, *sides = node["shape"]
    return code("jax.image.resize(x, size, 'linear', antialias=False)", size=(batch, *sides, channels))


_TABLE: dict[str, Spell] = {
    **COMMON,
    **prefixed(
        "jnp", "abs exp expm1 log log1p sqrt floor ceil round sign isnan isinf sin cos tan sinh cosh tanh"
    ),
    **prefixed("jnp", "asin=arcsin acos=arccos atan=arctan asinh=arcsinh acosh=arccosh atanh=arctanh"),
    **prefixed("jnp", "maximum minimum fmod", "x, y"),
    **prefixed("jnp", "tril triu", "x, k=diagonal"),
    **prefixed("jax.lax", "rsqrt erf"),
    **prefixed("nnx", "relu relu6 selu sigmoid softplus softsign=soft_sign silu hard_swish hard_sigmoid"),
    **prefixed("nnx", "softmax log_softmax", "x, axis"),
    **{
        op: f"x.{op}(axes, keepdims=keepdims)"
        for op in ("sum", "mean", "max", "min", "prod", "argmax", "argmin")
    },
    **{op: f"x.{op}(axis)" for op in ("cumsum", "cumprod", "argsort")},
    **dict.fromkeys(["max_pool", "avg_pool"], _pool),
    "logsumexp": "nnx.logsumexp(x, axes, keepdims=keepdims)",
    "gelu": "nnx.gelu(x, approximate=False)",
    "gelu_tanh": "nnx.gelu(x, approximate=True)",
    "mish": "jax.nn.mish(x)",
    "leaky_relu": "nnx.leaky_relu(x, slope)",
    "elu": "nnx.elu(x, alpha=alpha)",
    "clip": clip_or_bound("jnp"),
    "where": "jnp.where(condition, x, y)",
    "cast": "x.astype(dtype)",
    "nonzero": "jnp.flatnonzero(x)",
    "einsum": "jnp.einsum(equation, *xs)",
    "attention": "jax.nn.dot_product_attention(query, key, value, bias=bias, scale=scale)",
    "full": filling("jnp"),
    "arange": counting("jnp"),
    "array": "jnp.array([*values], dtype)",
    "transpose": turning("x.swapaxes(first, second)", "x.transpose(*order)"),
    "broadcast": "jnp.broadcast_to(x, shape)",
    "tile": "jnp.tile(x, repeats)",
    "repeat": "x.repeat(times, axis)",
    "concat": "jnp.concatenate(xs, axis)",
    "stack": "jnp.stack(xs, new_axis)",
    "split": "jnp.split(x, count, axis)",
    "flip": "jnp.flip(x, axes)",
    "take_along": "jnp.take_along_axis(x, indices, axis)",
    "scatter": "x.at[indices].set(updates)",
    "scatter_add": "x.at[indices].add(updates)",
    "normal": "jax.random.normal(NOISE(), shape)",
    "uniform": "jax.random.uniform(NOISE(), shape)",
    "pad": _pad,
    "conv": _conv,
    "resize": _resize,
}


class FlaxSpelling(Spelling):
    layout = Flax()
    package, requirement = "flax.nnx", "flax"
    imports: ClassVar = {
        "jax": "import jax",
        "jnp": "import jax.numpy as jnp",
        "np": "import numpy as np",
        "nnx": "from flax import nnx",
        "load_file": "from safetensors.flax import load_file",
    }
    table = _TABLE
    defaults: ClassVar = {
        **dict.fromkeys(["strides", "kernel_dilation", "feature_group_count"], 1),
        **dict.fromkeys(["constant_values", "k"], 0),
        **dict.fromkeys(["use_bias", "count_include_pad"], True),
        **{"keepdims": False, "bias": None, "alpha": 1.0},
    }
    helpers: ClassVar = {
        "Table": 'class Table(nnx.Variable):\n    """An array that is not trained."""',
        "NOISE": "NOISE = nnx.Rngs(0)",
        "fft": fourier("jnp", "real + 1j * imaginary"),
        "best_boxes": box_choice("np.array(x)", "jnp.array"),
    }
    type_template = "jnp.{}"
    types: ClassVar = {"bool": "bool"}
    held: ClassVar = {"int64": "int32", "uint64": "uint32", "float64": "float32"}
    reserved = "eval iter_children iter_modules perturb set_attributes sow train"
    attention_order = (0, 2, 1, 3)
    kernel_is_last = True
    base_class = model_class = "nnx.Module"
    list_template = "nnx.List(items)"
    more_parameters, more_arguments = ("*", "rngs"), ("rngs=rngs",)
    first_lines = ()

    def array(self, var: Var, start: str | None) -> tuple[str, str]:
        making = f"nnx.Param({_STARTS[start]})" if start else "Table(jnp.zeros(shape, dtype))"
        return f"self.member = {making}", "self.member[...]"

    def ending(self) -> str:
        narrowing = f"""
    model = Model(rngs=nnx.Rngs(seed))
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param | nnx.BatchStat):
            variable.set_value(variable[...].astype(jnp.{self.dtype}))
    return model"""
        making = "\n    return Model(rngs=nnx.Rngs(seed))" if self.dtype == "float32" else narrowing
        return f'''
def build(seed=0):
    """The untrained model."""{making}


def load():
    """The model with its weights, in inference mode."""
    model, weights = nnx.eval_shape(build), load_file(WEIGHTS)
    state = nnx.state(model)
    for path, variable in nnx.to_flat_state(state):
        variable.set_value(weights[".".join(map(str, path))])
    nnx.update(model, state)
    model.eval()
    return model
'''

    def _stock(self, layer: Layer, template: str, variant: str | None = None, **holes: Any) -> Stock:
        return self.layer(layer, f"nnx.{template}, rngs=rngs)", variant=variant, **holes)

    def _conv(self, layer: Layer) -> Stock:
        window, stated = layer.attributes["window"], conv_settings(layer)
        pads = {pair[0] for pair in window.pads} if window.is_even else set()
        padding = "" if window.keeps_size else ", padding=padding"
        template = (
            f"Conv(in_channels, out_channels, kernel, strides=stride{padding}, kernel_dilation=dilation, "
            "feature_group_count=groups, use_bias=bias"
        )
        return self._stock(
            layer,
            template,
            **stated,
            kernel=window.kernel,
            padding=pads.pop() if len(pads) == 1 else window.pads,
        )

    def _conv_transpose(self, layer: Layer) -> Stock:
        window = layer.attributes["window"]
        # Flax states the pads of the plain conv that does the work.
        pads = tuple(
            (reach - 1 - before, reach - 1 - after)
            for reach, (before, after) in zip(window.reaches, window.pads)
        )
        settings = "strides=stride, padding=padding, kernel_dilation=dilation, use_bias=bias"
        template = f"ConvTranspose(in_channels, out_channels, kernel, {settings}"
        return self._stock(layer, template, **conv_settings(layer), kernel=window.kernel, padding=pads)

    def _linear(self, layer: Layer) -> Stock:
        return self._stock(layer, "Linear(in_features, out_features, use_bias=bias", **features(layer))

    def _embedding(self, layer: Layer) -> Stock:
        return self._stock(layer, "Embed(count, features", **features(layer))

    def _batch_norm(self, layer: Layer) -> Stock:
        momentum = layer.attributes["momentum"]
        return self._stock(
            layer,
            "BatchNorm(channels, momentum=momentum, epsilon=epsilon",
            **features(layer),
            momentum=momentum,
        )

    def _layer_norm(self, layer: Layer) -> Stock:
        return self._stock(layer, f"LayerNorm(features, use_bias=bias, {_PLAIN_VARIANCE}", **features(layer))

    def _rms_norm(self, layer: Layer) -> Stock:
        return self._stock(layer, "RMSNorm(features, epsilon=epsilon", **features(layer))

    def _group_norm(self, layer: Layer) -> Stock:
        return self._stock(
            layer, f"GroupNorm(channels, groups, use_bias=bias, {_PLAIN_VARIANCE}", **features(layer)
        )

    def _lstm(self, layer: Layer) -> Stock | None:
        stated, is_lstm = layer.attributes, layer.kind == "lstm"
        if stated["is_whole"] or not has_default_activations(layer):
            return None
        zeros = "jnp.zeros((len(x), hidden_size), x.dtype)"
        state = (
            ("(c, h)" if is_lstm else "h") if stated["has_state"] else f"({zeros},) * 2" if is_lstm else zeros
        )
        use = Code(
            f"self.member(x, initial_carry={state})", features(layer), "(y2, y1), y0" if is_lstm else "y1, y0"
        )
        cell = f"nnx.{_CELLS[layer.kind]}(in_features, hidden_size, rngs=rngs)"
        template = f"nnx.RNN({cell}, return_carry=True, rngs=False)"
        stock = self.layer(layer, template, use, "optimized" if is_lstm else None, **features(layer))
        stock.weights = {f"cell.{name}": entry for name, entry in stock.weights.items()}
        return stock

    _gru = _lstm

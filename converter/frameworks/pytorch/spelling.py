"""How generated PyTorch source spells the primitives."""

from __future__ import annotations

from typing import Any, ClassVar

from converter.frameworks.nn_layers import CONV_SETTINGS, NnSpelling
from converter.frameworks.pytorch.layout import PyTorch
from converter.generation.primitives.maps import Sampling, are_whole, window_of
from converter.generation.program import Node, Var
from converter.generation.spelling import Code, Spell, Stock, code
from converter.generation.stock_settings import (
    even_padding,
    features,
    window_settings,
)
from converter.generation.tables import (
    COMMON,
    box_choice,
    compact,
    counting,
    filling,
    fourier,
    prefixed,
    turning,
)
from converter.layers import Layer

_ON_DEVICE = ", device=device"
_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
_STARTS = {
    "zeros": "torch.zeros(shape{})",
    "ones": "torch.ones(shape{})",
    "normal": "0.02 * torch.randn(shape{})",
}


def _conv(node: Node) -> Code | None:
    window = window_of(node)
    if not window.is_even or len(window.kernel) > 3:
        return None
    template = f"F.conv{len(window.kernel)}d(x, weight, {'bias, ' * bool(node['bias'])}{CONV_SETTINGS})"
    return code(template, **window_settings(window), padding=even_padding(window))


def _pool(node: Node) -> Code | None:
    window, is_max = window_of(node), node.op == "max_pool"
    fits = window.is_even and all(pair[0] <= size // 2 for pair, size in zip(window.pads, window.kernel))
    if not fits or len(window.kernel) > 3 or not (is_max or set(window.dilations) == {1}):
        return None
    more = "dilation=dilation" if is_max else "count_include_pad=counts_pads"
    settings = f"kernel_size, stride, padding=padding, ceil_mode=rounds_up, {more}"
    return code(
        f"F.{node.op}{len(window.kernel)}d(x, {settings})",
        **window_settings(window),
        padding=even_padding(window),
        rounds_up=bool(node["extra"]),
    )


def _pad(node: Node) -> Code | None:
    x, pads = node["x"], list(node["pads"])
    while pads[0] == (0, 0):
        del pads[0]
    if node["mode"] != "constant":
        pads = list(node["pads"][-max(len(pads), x.rank - 2) :])
        is_short = all(
            not isinstance(n, int) or not isinstance(size, int) or n < size
            for size, pair in zip(x.shape[::-1], pads[::-1])
            for n in pair
        )
        if not (x.is_float and len(pads) < min(x.rank, 4) and is_short and node["mode"] in _PAD_MODES):
            return None
    flat = tuple(size for pair in reversed(pads) for size in pair)
    if node["mode"] == "constant":
        return code("F.pad(x, padding, value=value)", padding=flat, value=node["value"] or None)
    return code("F.pad(x, padding, mode=mode)", padding=flat, mode=_PAD_MODES[node["mode"]])


def _resize(node: Node) -> Code | None:
    sampling, rank = Sampling(*(node[name] for name in Sampling._fields)), node["x"].rank
    scales = node["scales"] and node["scales"][2:]
    is_whole = bool(scales) and are_whole(scales)
    if not node["is_spatial"] or rank > 5 or not node["x"].is_float:
        return None
    holes: dict[str, Any] = {"size": node["shape"][2:], "scale": scales and compact(scales), "corners": None}
    if sampling.mode == "nearest" and is_whole and sampling.repeats:
        holes["mode"] = "nearest"
    elif sampling.mode == "nearest" or sampling.coordinates not in (
        "half_pixel",
        "pytorch_half_pixel",
        "align_corners",
    ):
        return None
    elif sampling.mode == "linear" or (rank, sampling.cubic, sampling.excludes_outside) == (4, -0.75, False):
        holes["mode"] = _LINEAR_MODES[rank] if sampling.mode == "linear" else "bicubic"
        holes["corners"] = sampling.coordinates == "align_corners" or None
        if (scales and not is_whole) or (sampling.coordinates == "pytorch_half_pixel" and 1 in holes["size"]):
            return None
    else:
        return None
    return Code(
        f"F.interpolate(x, {'scale_factor=scale' if scales else 'size'}, mode=mode, align_corners=corners)",
        holes,
    )


def _standardise(node: Node) -> Code | None:
    x, axes = node["x"], node["axes"]
    if axes != tuple(range(axes[0], x.rank)):
        return None
    template = (
        "F.layer_norm(x, x.shape[start:], eps=epsilon)"
        if node["centres"]
        else "F.rms_norm(x, x.shape[start:], None, epsilon)"
    )
    return code(template, start=axes[0])


def _product(node: Node) -> Code:
    axes = sorted(node["axes"], reverse=True)
    return Code("x" + "".join(f".prod({axis}, keepdim=keepdims)" for axis in axes))


def _scatter(node: Node) -> Code:
    return code("x.index_put(indices, updates, accumulate=adds)", adds=node.op == "scatter_add")


def _cast(node: Node) -> Code:
    short = {"int64": "long", "int32": "int", "bool": "bool"}.get(node["dtype"])
    return Code(f"x.{short}()" if short else "x.to(dtype)")


_TABLE: dict[str, Spell] = {
    **COMMON,
    **prefixed("torch", "abs exp expm1 log log1p sqrt rsqrt erf floor ceil round sign isnan isinf sigmoid"),
    **prefixed("torch", "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"),
    **prefixed("torch", "maximum minimum", "x, y"),
    **prefixed(
        "F", "relu relu6 selu softplus softsign gelu silu mish hard_swish=hardswish hard_sigmoid=hardsigmoid"
    ),
    **{op: f"x.{op}(axes, keepdim=keepdims)" for op in ("sum", "mean", "logsumexp", "argmax", "argmin")},
    **{op: f"x.{op}(axis)" for op in ("softmax", "log_softmax", "cumsum", "cumprod")},
    **dict.fromkeys(["max_pool", "avg_pool"], _pool),
    **dict.fromkeys(["scatter", "scatter_add"], _scatter),
    "max": "x.amax(axes, keepdim=keepdims)",
    "min": "x.amin(axes, keepdim=keepdims)",
    "prod": _product,
    "gelu_tanh": "F.gelu(x, approximate='tanh')",
    "leaky_relu": "F.leaky_relu(x, slope)",
    "elu": "F.elu(x, alpha=alpha)",
    "truncdiv": "torch.div(x, y, rounding_mode='trunc')",
    "clip": "x.clamp(min=low, max=high)",
    "where": "torch.where(condition, x, y)",
    "cast": _cast,
    "argsort": "x.argsort(dim=axis, stable=True)",
    "nonzero": "x.nonzero()[:, 0]",
    "einsum": "torch.einsum(equation, *xs)",
    "standardise": _standardise,
    "attention": "F.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scale)",
    "full": filling("torch", _ON_DEVICE),
    "arange": counting("torch", _ON_DEVICE),
    "array": f"torch.tensor([*values], dtype=dtype{_ON_DEVICE})",
    "normal": f"torch.randn(shape{_ON_DEVICE})",
    "uniform": f"torch.rand(shape{_ON_DEVICE})",
    "flatten": lambda node: Code(
        "x.flatten(first)" if node["last"] == node["x"].rank - 1 else "x.flatten(first, last)"
    ),
    "unflatten": "x.unflatten(axis, sizes)",
    "transpose": turning("x.transpose(first, second)", "x.permute(*order)"),
    "broadcast": "x.expand(*shape)",
    "tile": "x.repeat(*repeats)",
    "repeat": "x.repeat_interleave(times, axis)",
    "concat": "torch.cat(xs, axis)",
    "stack": "torch.stack(xs, new_axis)",
    "split": "x.chunk(count, axis)",
    "flip": "x.flip(axes)",
    "tril": "x.tril(diagonal=diagonal)",
    "triu": "x.triu(diagonal=diagonal)",
    "take_along": lambda node: Code(
        f"x.gather(axis, indices{'.long()' * (node['indices'].dtype != 'int64')})"
    ),
    "pixel_shuffle": "F.pixel_shuffle(x, factor)",
    "pad": _pad,
    "conv": _conv,
    "resize": _resize,
}


class PyTorchSpelling(NnSpelling):
    layout = PyTorch()
    package = requirement = "torch"
    imports: ClassVar = {
        "np": "import numpy as np",
        "torch": "import torch",
        "F": "import torch.nn.functional as F",
        "load_file": "from safetensors.torch import load_file",
        "nn": "from torch import nn",
    }
    table = _TABLE
    defaults: ClassVar = {
        **dict.fromkeys(["stride", "dilation", "groups"], 1),
        **dict.fromkeys(["padding", "output_padding", "diagonal"], 0),
        **dict.fromkeys(["keepdim", "ceil_mode", "accumulate", "bidirectional"], False),
        **dict.fromkeys(["bias", "count_include_pad"], True),
        **dict.fromkeys(["min", "max", "attn_mask", "value", "align_corners"], None),
        **{"eps": 1e-5, "momentum": 0.1, "alpha": 1.0, "nonlinearity": "tanh"},
    }
    helpers: ClassVar = {
        "fft": fourier("torch", "torch.complex(real, imaginary)"),
        "best_boxes": box_choice("x.numpy(force=True)", "torch.from_numpy"),
    }
    context: ClassVar = {"device": "x.device"}
    storage_types = ("uint16", "uint32", "uint64")
    type_template = "torch.{}"
    reserved = """
        add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval
        extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu
        load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters
        register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
        register_full_backward_hook register_full_backward_pre_hook register_module register_parameter
        register_load_state_dict_post_hook register_load_state_dict_pre_hook
        register_state_dict_post_hook register_state_dict_pre_hook set_extra_state set_submodule share_memory
        state_dict to to_empty train training type xpu zero_grad
    """
    method = "forward"
    list_template = "nn.ModuleList(items)"

    def array(self, var: Var, start: str | None) -> tuple[str, str]:
        dtype = "" if var.dtype == "float32" else ", dtype=dtype"
        if start:
            return f"self.member = nn.Parameter({_STARTS[start].format(dtype)})", "self.member"
        return f"self.register_buffer('member', torch.zeros(shape{dtype}))", "self.member"

    def ending(self) -> str:
        return f'''
def build():
    """The untrained model."""
    return Model(){f".to(torch.{self.dtype})" * (self.dtype != "float32")}


def load():
    """The model with its weights, in inference mode."""
    model = build()
    model.load_state_dict(load_file(WEIGHTS))
    return model.eval()
'''

    def _batch_norm(self, layer: Layer) -> Stock | None:
        if (rank := layer.attributes["rank"]) > 5:
            return None
        template = f"nn.BatchNorm{max(rank - 2, 1)}d(channels, eps=epsilon, momentum=momentum)"
        return self.layer(
            layer, template, **features(layer), momentum=round(1 - layer.attributes["momentum"], 7)
        )

    def _rms_norm(self, layer: Layer) -> Stock:
        return self.layer(layer, "nn.RMSNorm(features, epsilon)", **features(layer))

    def _group_norm(self, layer: Layer) -> Stock | None:
        if "bias" not in layer.tensors:
            return None
        stated, rank = features(layer), layer.attributes["rank"]
        if stated["groups"] == stated["channels"] and rank <= 5:
            return self.layer(
                layer, f"nn.InstanceNorm{rank - 2}d(channels, eps=epsilon, affine=True)", **stated
            )
        return self.layer(layer, "nn.GroupNorm(groups, channels, eps=epsilon)", **stated)

    def _lstm(self, layer: Layer) -> Stock | None:
        stated, is_lstm = layer.attributes, layer.kind == "lstm"
        if not stated["is_whole"] or stated["direction"] == "reverse":
            return None
        state = ", (h.contiguous(), c.contiguous())" if is_lstm else ", h.contiguous()"
        use = Code(f"self.member(x{state * stated['has_state']})", targets="y0, (y1, y2)" * is_lstm)
        more = ", nonlinearity=activation" * (layer.kind == "rnn")
        settings = f"in_features, hidden_size{more}, bias=bias, batch_first=True, bidirectional=both_ways"
        template = f"nn.{layer.kind.upper()}({settings})"
        return self.layer(
            layer, template, use, **features(layer), both_ways=stated["direction"] == "bidirectional"
        )

    _gru = _rnn = _lstm

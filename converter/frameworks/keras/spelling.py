"""How generated Keras 3 source spells the primitives. It uses `keras.ops`, and so runs on any backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from converter.frameworks.keras.layout import Keras
from converter.frameworks.keras.saved_keys import RECURRENT, saved_keys
from converter.frameworks.pytorch.spelling import PyTorchSpelling
from converter.generation.primitives.maps import Window, window_of
from converter.generation.program import Node, Var
from converter.generation.spelling import Code, Owned, Spell, Spelling, Stock, code
from converter.generation.stock_settings import conv_settings, features, is_bilinear, window_settings
from converter.generation.tables import (
    COMMON,
    box_choice,
    clip_or_bound,
    compact,
    counting,
    filling,
    joining,
    prefixed,
    turning,
)
from converter.layers import Layer
from converter.layers.kinds.recurrent import has_default_activations
from converter.tensor import Entry

_STARTS = {"zeros": "zeros", "ones": "ones", "normal": "random_normal"}
_BUILT = '''
def built(layer, channels, rank=2):
    """The layer with its weights made, for inputs of that rank."""
    layer.build((None,) * (rank - 1) + (channels,))
    return layer
'''
_PUT = '''
def put(x, indices, updates, adds=False):
    """A copy of x, with those rows replaced or added to."""
    if adds:
        return x + ops.segment_sum(updates, indices, ops.shape(x)[0])
    return ops.scatter_update(ops.copy(x), indices[:, None], updates)
'''


def _padding(window: Window) -> str | None:
    """Keras pads for "same" alone, and only without strides is that the same at every size."""
    if not window.is_padded:
        return "valid"
    return "same" if window.keeps_size else None


def _conv(node: Node) -> Code | None:
    window = window_of(node)
    if node["bias"] or not (padding := _padding(window)) or len(window.kernel) > 3:
        return None
    template = "ops.conv(x, weight, strides=stride, padding=padding, dilation_rate=dilation)"
    return code(template, **window_settings(window), padding=padding)


def _pool(node: Node) -> Code | None:
    window = window_of(node)
    if window.is_padded or node["extra"] or set(window.dilations) != {1} or len(window.kernel) > 3:
        return None
    template = f"ops.{'max' if node.op == 'max_pool' else 'average'}_pool(x, pool_size, stride)"
    return code(template, pool_size=compact(window.kernel), stride=compact(window.strides))


def _pad(node: Node) -> Code | None:
    is_plain = node["mode"] == "constant"
    return code("ops.pad(x, pads, constant_values=value)", value=node["value"] or None) if is_plain else None


def _resize(node: Node) -> Code | None:
    return (
        code("ops.image.resize(x, size)", size=node["shape"][2:])
        if is_bilinear(node) and node["x"].rank == 4
        else None
    )


_TABLE: dict[str, Spell] = {
    **{op: spell for op, spell in COMMON.items() if op != "gather"},
    **prefixed(
        "ops",
        "abs exp expm1 log log1p sqrt rsqrt erf floor ceil round sign isnan isinf sin cos tan sinh cosh tanh",
    ),
    **prefixed("ops", "asin=arcsin acos=arccos atan=arctan asinh=arcsinh acosh=arccosh atanh=arctanh"),
    **prefixed(
        "ops", "relu relu6 selu sigmoid softplus softsign silu hard_swish hard_sigmoid squeeze_all=squeeze"
    ),
    **prefixed("ops", "maximum minimum shift_left=left_shift shift_right=right_shift", "x, y"),
    **prefixed("ops", "softmax log_softmax cumsum cumprod argsort", "x, axis"),
    **prefixed("ops", "sum mean max min prod logsumexp argmax argmin", "x, axes, keepdims=keepdims"),
    **prefixed("ops", "reshape reshape_to=reshape broadcast=broadcast_to", "x, shape"),
    **prefixed("ops", "tril triu", "x, k=diagonal"),
    **prefixed("ops", "squeeze flip", "x, axes"),
    **dict.fromkeys(["max_pool", "avg_pool"], _pool),
    "gelu": "ops.gelu(x, approximate=False)",
    "gelu_tanh": "ops.gelu(x, approximate=True)",
    "mish": "keras.activations.mish(x)",
    "leaky_relu": "ops.leaky_relu(x, slope)",
    "elu": "ops.elu(x, alpha=alpha)",
    "clip": clip_or_bound("ops"),
    "where": "ops.where(condition, x, y)",
    "cast": "ops.cast(x, dtype)",
    "nonzero": "ops.nonzero(x)[0]",
    "einsum": "ops.einsum(equation, *xs)",
    "attention": "ops.dot_product_attention(query, key, value, bias=bias, scale=scale)",
    "full": filling("ops"),
    "arange": counting("ops"),
    "array": "ops.array([*values], dtype)",
    "normal": "keras.random.normal(shape)",
    "uniform": "keras.random.uniform(shape)",
    "size": "ops.shape(x)[dimension]",
    "item": "ops.convert_to_numpy(x).item()",
    "transpose": turning("ops.swapaxes(x, first, second)", "ops.transpose(x, order)"),
    "tile": "ops.tile(x, repeats)",
    "repeat": "ops.repeat(x, times, axis)",
    **joining("ops"),
    "split": "ops.split(x, count, axis)",
    "take": "ops.take(x, indices, axis)",
    "take_along": "ops.take_along_axis(x, indices, axis)",
    "put": "put(x, indices, updates)",
    "put_add": "put(x, indices, updates, adds=True)",
    "fft": "ops.fft((real, imaginary))",
    "pad": _pad,
    "conv": _conv,
    "resize": _resize,
}


class KerasSpelling(Spelling):
    layout = Keras()
    package, requirement = "keras", "keras jax, and set KERAS_BACKEND=jax"
    weights_file = "model.weights.h5"
    imports: ClassVar = {
        "keras": "import keras",
        "np": "import numpy as np",
        "layers": "from keras import layers",
        "ops": "from keras import ops",
    }
    table = _TABLE
    defaults: ClassVar = {
        **dict.fromkeys(["strides", "dilation_rate", "groups", "depth_multiplier"], 1),
        **dict.fromkeys(["use_bias", "center", "reset_after"], True),
        **dict.fromkeys(["constant_values", "bias"], None),
        **{"padding": "valid", "keepdims": False, "k": 0, "alpha": 1.0, "rank": 2},
    }
    helpers: ClassVar = {
        "built": _BUILT,
        "put": _PUT,
        "best_boxes": box_choice("ops.convert_to_numpy(x)", "ops.array"),
    }
    type_template = '"{}"'
    held: ClassVar = {"int64": "int32", "uint64": "uint32", "float64": "float32"}
    casts_inputs = True
    # On its PyTorch backend.
    storage_types = PyTorchSpelling.storage_types
    reserved = (
        """
        activity_regularizer add_loss add_metric add_variable add_weight autocast build build_from_config
        built call call_signature_parameters compile compile_from_config compiled compiled_loss
        compiled_metrics compute_dtype compute_loss compute_loss_and_updates compute_mask compute_metrics
        compute_output_shape compute_output_spec count_params distribute_reduction_method
        distribute_strategy dtype dtype_policy evaluate export fit from_config get_build_config
        get_compile_config get_config get_layer get_metrics_result get_quantization_layer_structure
        get_state_tree get_weights history input input_dtype input_spec inputs jax_state_sync jit_compile
        layers load_own_variables load_weights lora_enabled loss losses make_predict_function
        make_test_function make_train_function metrics metrics_names metrics_variables name
        non_trainable_variables non_trainable_weights optimizer output outputs path predict predict_function
        predict_on_batch predict_step quantization_config quantization_mode quantization_summary quantize
        quantized_build quantized_call rematerialized_call reset_metrics run_eagerly save save_own_variables
        save_weights set_state_tree set_weights state_sync stateless_call stateless_compute_loss
        steps_per_execution summary supports_jit supports_masking symbolic_call test_function test_on_batch
        test_step to_json torch_params train_function train_on_batch train_step trainable
        trainable_variables trainable_weights variable_dtype variable_serialization_spec variables weights
    """
        + PyTorchSpelling.reserved
    )  # On that backend, a layer is a module too.
    attention_order = (0, 2, 1, 3)
    kernel_is_last = True
    base_class, model_class, method = "keras.Layer", "keras.Model", "call"
    more_parameters = ("**kwargs",)
    first_lines, last_lines = ("super().__init__(**kwargs)",), ("self.built = True",)
    takes_a_list = True
    # Keras hands the mode down by itself, but `fit` sets it only for a model that takes it.
    more_inputs = ("training=None",)

    def array(self, var: Var, start: str | None) -> tuple[str, str]:
        settings = f"'{_STARTS[start]}'" if start else "'zeros', dtype, trainable=False"
        return f"self.member = self.add_weight(shape, {settings})", "self.member"

    def ending(self) -> str:
        narrowed = f'''policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("{self.dtype}")
    try:
        return Model()
    finally:
        keras.config.set_dtype_policy(policy)'''
        return f'''
def build():
    """The untrained model."""
    {"return Model()" if self.dtype == "float32" else narrowed}


def load():
    """The model with its weights. It infers, unless it is called with training=True."""
    model = build()
    model.load_weights(WEIGHTS)
    return model
'''

    def keys(self, members: Sequence[Owned], prefix: str = "") -> dict[str, Entry]:
        return saved_keys(members, prefix)

    def _stock(
        self,
        layer: Layer,
        template: str,
        width: str,
        rank: int = 2,
        use: str = "self.member(x)",
        **holes: Any,
    ) -> Stock:
        return self.layer(layer, f"built(layers.{template}, {width}, rank=rank)", use, rank=rank, **holes)

    def _conv(self, layer: Layer) -> Stock | None:
        window, stated = layer.attributes["window"], conv_settings(layer)
        rank, padding = len(window.kernel), _padding(window)
        if not padding or rank > 3 or (set(window.strides) != {1} and set(window.dilations) != {1}):
            return None
        settings = "strides=stride, padding=padding, dilation_rate=dilation, use_bias=bias"
        if 1 < stated["groups"] == stated["in_channels"] and rank < 3 and len(set(window.strides)) == 1:
            template = f"DepthwiseConv{rank}D(kernel_size, {settings}, depth_multiplier=multiplier)"
            stated |= {"variant": "depthwise", "multiplier": stated["out_channels"] // stated["groups"]}
        else:
            template = f"Conv{rank}D(out_channels, kernel_size, {settings}, groups=groups)"
        return self._stock(layer, template, "in_channels", rank + 2, **stated, padding=padding)

    def _conv_transpose(self, layer: Layer) -> Stock | None:
        window = layer.attributes["window"]
        rank, cuts = len(window.kernel), [size for pair in window.pads for size in pair]
        # "valid" gives at least the stride times the length, and what ONNX cuts is cut afterwards.
        if (
            rank > 3
            or min(cuts) < 0
            or set(window.dilations) != {1}
            or any(k < s for k, s in zip(window.kernel, window.strides))
        ):
            return None
        ranges = "".join(f", {before or ''}:{-after or ''}" for before, after in window.pads)
        template = f"Conv{rank}DTranspose(out_channels, kernel_size, strides=stride, use_bias=bias)"
        use = f"self.member(x)[:{ranges}]" if any(cuts) else "self.member(x)"
        return self._stock(layer, template, "in_channels", rank + 2, use, **conv_settings(layer))

    def _linear(self, layer: Layer) -> Stock:
        return self._stock(layer, "Dense(out_features, use_bias=bias)", "in_features", **features(layer))

    def _embedding(self, layer: Layer) -> Stock:
        return self._stock(layer, "Embedding(count, features)", "None", **features(layer))

    def _batch_norm(self, layer: Layer) -> Stock:
        stated, template = layer.attributes, "BatchNormalization(momentum=momentum, epsilon=epsilon)"
        return self._stock(
            layer, template, "channels", stated["rank"], **features(layer), momentum=stated["momentum"]
        )

    def _layer_norm(self, layer: Layer) -> Stock:
        return self._stock(
            layer,
            "LayerNormalization(epsilon=epsilon, center=bias)",
            "features",
            layer.attributes["rank"],
            **features(layer),
        )

    def _rms_norm(self, layer: Layer) -> Stock:
        return self._stock(
            layer,
            "RMSNormalization(epsilon=epsilon)",
            "features",
            layer.attributes["rank"],
            **features(layer),
        )

    def _group_norm(self, layer: Layer) -> Stock:
        template = "GroupNormalization(groups, epsilon=epsilon, center=bias)"
        return self._stock(layer, template, "channels", layer.attributes["rank"], **features(layer))

    def _prelu(self, layer: Layer) -> Stock:
        rank = layer.attributes["input_rank"]
        axes = tuple(range(1, rank - (layer.tensors["weight"].tensor.size > 1)))
        return self._stock(
            layer, "PReLU(shared_axes=axes)", "channels", rank, **features(layer), axes=axes or None
        )

    def _lstm(self, layer: Layer) -> Stock | None:
        stated = layer.attributes
        if stated["is_whole"] or not has_default_activations(layer):
            return None
        state = f", initial_state=[h{', c' * (layer.kind == 'lstm')}]" * stated["has_state"]
        more = ", reset_after=resets_after" * (layer.kind == "gru")
        settings = f"hidden_size, use_bias=bias{more}, return_sequences=True, return_state=True"
        template = f"{RECURRENT[layer.kind]}({settings})"
        holes = features(layer) | {"resets_after": stated["linear_before_reset"]}
        return self._stock(layer, template, "in_features", 3, f"self.member(x{state})", **holes)

    _gru = _rnn = _lstm

"""The types that operators' attributes must have, so that later code can rely on them.

onnx's schemas say the same, but importing them takes longer than most conversions. A name nearly always has
one type, whatever the operator.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class _Kind(NamedTuple):
    words: str
    types: tuple[type, ...]
    is_list: bool = False


_INT, _INTS = _Kind("an integer", (int,)), _Kind("a list of integers", (int,), True)
_FLOAT, _FLOATS = _Kind("a number", (float, int)), _Kind("a list of numbers", (float, int), True)
_TEXT, _TEXTS = _Kind("text", (str,)), _Kind("a list of texts", (str,), True)

_NAMES = {
    _INT: """K N accuracy_level align_corners allowzero antialias axis batch_axis batch_dims bits block_size
        blocksize broadcast causal ceil_mode channels_last count_include_pad detect_negative detect_positive
        do_rotary dtype end exclude_outside exclusive fmod gather_axis group hidden_size input_forget
        interleaved is_packed_batching is_test k keepdims kv_num_heads largest layout linear_before_reset
        local_window_size new_axis noop_with_empty_axes normalize_routing_weights num_groups num_heads
        num_outputs num_scan_inputs output_dtype past_present_share_buffer q_num_heads quantize_axis reverse
        rotary_embedding_dim rotary_interleaved select_last_index size smooth_softmax spatial start
        swiglu_fusion time_axis training_mode transA transB unidirectional upper use_sparse_mixer
        weight_prepacked""",
    _INTS: """axes border dilations ends kernel_shape output_padding output_shape paddings pads perm
        qkv_hidden_sizes scan_input_axes scan_input_directions shape split starts strides""",
    _FLOAT: """activation_alpha activation_beta alpha beta bias clip cubic_coeff_a epsilon gamma height_scale
        high lambd low mask_filter_value max mean min momentum p qk_norm_epsilon scale softcap swiglu_limit
        width_scale""",
    _FLOATS: "activation_params scales",
    _TEXT: """activation activation_type approximate auto_pad coordinate_transformation_mode direction
        equation mode nearest_mode padding_mode reduction""",
    _TEXTS: "activations",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_RECURRENT = ("RNN", "GRU", "LSTM", "AttnLSTM", "DynamicQuantizeLSTM")
_EXCEPTIONS = {
    ("Crop", "scale"): _INTS,
    ("ImageScaler", "bias"): _FLOATS,
    ("GroupNorm", "activation"): _INT,
    ("SkipGroupNorm", "activation"): _INT,
    **{(op, name): _FLOATS for op in _RECURRENT for name in ("activation_alpha", "activation_beta")},
}


def type_problem(op_type: str, attributes: Mapping[str, Any]) -> str | None:
    """For an operator of ONNX's or onnxruntime's own: what is wrong with an attribute's type, if anything."""
    for name, value in attributes.items():
        if (kind := _EXCEPTIONS.get((op_type, name)) or _KINDS.get(name)) is None:
            continue
        # A list's items all have one type.
        is_list = type(value) is tuple
        if is_list != kind.is_list or not (value == () or type(value[0] if is_list else value) in kind.types):
            return f"its attribute {name!r} must be {kind.words}"
    return None

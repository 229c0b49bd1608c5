"""Key-value caches, which ONNX holds as many tensors and `transformers` as one object."""

from __future__ import annotations

import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

_ARGUMENT = "past_key_values"
_PART = re.compile(rf"{_ARGUMENT}\.(\d+)\.(?:(decoder|encoder)\.)?(key|value)")


def packed(model: Any, signature: inspect.Signature, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    """The inputs, with `past_key_values.0.key` and its like gathered into the one argument."""
    parts = {name: found for name in tensors if (found := _PART.fullmatch(name))}
    if not parts or _ARGUMENT not in signature.parameters:
        return tensors
    sides: dict[str, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for name, part in parts.items():
        sides[part[2] or "decoder"][int(part[1])][part[3]] = tensors[name]
    pairs = {
        side: [(layer["key"], layer["value"]) for _, layer in sorted(layers.items())]
        for side, layers in sides.items()
    }
    rest = {name: tensor for name, tensor in tensors.items() if name not in parts}
    return rest | {_ARGUMENT: _cache(model, pairs)}


def unpacked(result: Any) -> dict[str, Any]:
    """The tensors of a returned cache object, under the names that exporters give them."""
    cache = result.get(_ARGUMENT) if isinstance(result, Mapping) else None
    sides = {"": cache}
    if hasattr(cache, "cross_attention_cache"):
        both: Any = cache
        sides = {"decoder.": both.self_attention_cache, "encoder.": both.cross_attention_cache}
    return {
        f"present.{index}.{side}{name}": tensor
        for side, own in sides.items()
        for index, layer in enumerate(getattr(own, "layers", ()))
        for name in ("key", "value")
        if (tensor := getattr(layer, f"{name}s", None)) is not None
    }


def _cache(model: Any, pairs: Mapping[str, list[tuple[Any, Any]]]) -> Any:
    transformers: Any = sys.modules.get("transformers")
    if transformers is None or not any(isinstance(m, transformers.PreTrainedModel) for m in model.modules()):
        return tuple(sum(layer, ()) for layer in zip(*pairs.values()))
    caches = {side: transformers.DynamicCache() for side in ("decoder", "encoder")}
    for side, layers in pairs.items():
        for index, (key, value) in enumerate(layers):
            caches[side].update(key, value, index)
    return transformers.EncoderDecoderCache(*caches.values()) if "encoder" in pairs else caches["decoder"]

"""Key-value caches, which ONNX holds as many tensors and `transformers` as one object."""

from __future__ import annotations

import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

_ARGUMENTS = ("past_key_values", "cache")
_PART = re.compile(r"past_key_values\.(\d+)\.(?:(decoder|encoder)\.)?(key|value)")


def packed(model: Any, signature: inspect.Signature, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    """The inputs, with `past_key_values.0.key` and its like gathered into the one argument."""
    parts = {name: found for name in tensors if (found := _PART.fullmatch(name))}
    argument = next((name for name in _ARGUMENTS if name in signature.parameters), None)
    if not parts or not argument:
        return tensors
    sides: dict[str, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for name, part in parts.items():
        sides[part[2] or "decoder"][int(part[1])][part[3]] = tensors[name]
    pairs = {
        side: [(layer["key"], layer["value"]) for _, layer in sorted(layers.items())]
        for side, layers in sides.items()
    }
    rest = {name: tensor for name, tensor in tensors.items() if name not in parts}
    return rest | {argument: _cache(model, pairs)}


def unpacked(result: Any) -> dict[str, Any]:
    """The tensors of a returned cache object, under the names that exporters give them."""
    members = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else ()
    base = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    cache = next((member for member in members if isinstance(member, base)), None)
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

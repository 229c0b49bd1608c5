"""The batch norms of a port whose statistics the file does not hold, as far as the port itself tells."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from converter.layers import Layer, find_layers
from converter.layers.entries import recipe
from converter.layers.layer import CONVS
from converter.mapping.layout import Layout
from converter.reader import Model
from converter.refitting.goals import Fold, Unfit
from converter.tensor import Array, Entry, Tensor, ops, steps
from converter.text import listed

ROLES = ("weight", "bias", "mean", "variance")


class Norm(NamedTuple):
    """`keys` is by role. `host` is the layer that it was folded into, and `layer` its own, if it has one."""

    keys: Mapping[str, str]
    epsilon: float | None
    host: Layer | None = None
    layer: Layer | None = None


def norms_in(
    model: Model,
    entries: Mapping[str, Entry],
    layers: Sequence[Layer],
    layout: Layout | None,
    epsilon: float | None,
) -> Iterator[Norm]:
    """`epsilon` is the one that the user states."""
    if layers:
        return _of_layers(entries, layers)
    return _by_name(entries, layout, model, epsilon) if layout else iter(())


def _of_layers(entries: Mapping[str, Entry], layers: Sequence[Layer]) -> Iterator[Norm]:
    keys = {
        _identity(entry): key
        for key, entry in entries.items()
        if entry.tensor.size == max(entry.tensor.shape or [0])
    }
    for before, layer in pairwise([None, *layers]):
        if layer and layer.kind == "batch_norm" and not all(each.sources for each in layer.tensors.values()):
            own = {role: keys.get(_identity(entry), "") for role, entry in layer.tensors.items()}
            if all(own.values()):
                host = before if layer.attributes.get("restored") else None
                yield Norm(own, layer.attributes["epsilon"], *(() if layer.is_guessed else (host, layer)))


def _by_name(
    entries: Mapping[str, Entry], layout: Layout, model: Model, epsilon: float | None
) -> Iterator[Norm]:
    """For a config that lists its tensors, and so has no layers. The bias leads to the host."""
    groups: dict[str, dict[str, str]] = {}
    for key in entries:
        path, role = layout.norm_role(key)
        if role:
            groups.setdefault(path, {})[role] = key
    found = [own for own in groups.values() if "variance" in own and "mean" in own]
    if not (found := [own for own in found if not entries[own["variance"]].sources]):
        return
    products = (use.layer for use in find_layers(model).uses if use.layer.kind in (*CONVS, "linear"))
    hosts: dict[Hashable, dict[Hashable, Layer]] = {}
    for layer in (layer for layer in products if "bias" in layer.tensors):
        hosts.setdefault(_identity(layer.tensors["bias"]), {})[_identity(layer.tensors["weight"])] = layer
    for own in found:
        host, candidates = None, hosts.get(_identity(entries[own["bias"]]), {}) if "bias" in own else {}
        # A bias that the exporter merged leads to several.
        if len(candidates) == 1:
            host = next(iter(candidates.values())).copy()
            del host.tensors["bias"]
        yield Norm(own, _implied_epsilon(entries[own["variance"]]) if epsilon is None else epsilon, host)


def folds_for(norm: Norm, entries: Mapping[str, Entry], tuned: Mapping[str, Tensor]) -> Iterator[Fold]:
    """What makes up for the tuned values of the keys that have no source. The others are met as they are."""
    keys = norm.keys
    new = {role: vector(tuned[key]) for role, key in keys.items()}
    homeless = [key for key in keys.values() if not entries[key].sources]
    if norm.epsilon is None:
        raise Unfit(
            f"{listed(homeless)}: to fold this batch norm again, "
            "give your model's epsilon with --batchnorm-epsilon"
        )
    if not (new["variance"] + norm.epsilon > 0).all():
        raise Unfit(
            f"{keys['variance']!r} is no variance: it has negative values, or some that are no number"
        )
    scale = new.get("weight", 1) / np.sqrt(new["variance"] + norm.epsilon)
    shift = 0 if entries[keys["mean"]].sources else -new["mean"] * scale
    has_own = {role for role, key in keys.items() if entries[key].sources}
    if "weight" in has_own and "variance" not in has_own:
        ratio = np.sqrt(
            (vector(entries[keys["variance"]].tensor) + norm.epsilon) / (new["variance"] + norm.epsilon)
        )
        yield _fold(keys["weight"], entries, ratio, 0)
    elif "weight" not in has_own and norm.host:
        yield Fold(homeless[0], norm.host.tensors["weight"], _along_outputs(scale, norm.host))
    elif "weight" not in has_own:
        raise Unfit(
            f"{listed(homeless)}: nothing shows which layer this batch norm was folded into; "
            "use --like module:factory"
        )
    if "bias" in has_own:
        yield from [_fold(keys["bias"], entries, 1, shift)] if np.any(shift) else ()
    elif norm.host and (bias := norm.host.tensors.get("bias")) and bias.sources:
        yield Fold(homeless[0], bias, scale, shift + new.get("bias", 0))
    elif np.any(shift + new.get("bias", 0)):
        raise Unfit(
            f"{listed(homeless)}: this batch norm shifts its input, and the graph has no bias for that"
        )


def _fold(key: str, entries: Mapping[str, Entry], scale: Array | float, shift: Array | float) -> Fold:
    return Fold(key, steps.reshape(entries[key], [-1]), scale, shift)


def vector(tensor: Tensor) -> Array:
    return ops.values(tensor).astype(np.float64).ravel()


def _along_outputs(scale: Array, layer: Layer) -> Array:
    shape = layer.tensors["weight"].tensor.shape
    if layer.kind == "conv_transpose":
        groups = layer.attributes["group"]
        scale = scale.reshape(groups, -1).repeat(shape[0] // groups, 0)
    return scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))


def _identity(entry: Entry) -> Hashable:
    """The same for a layer's tensor and for the key that it became. Each fill is a tensor of its own."""
    kept = (step for step in entry.history if step.op not in ("cast", "reshape"))
    return entry.sources, *(
        (s.op, id(s.argument) if s.op in steps.MAKERS else recipe(s.argument)) for s in kept
    )


def _implied_epsilon(variance: Entry) -> float | None:
    """A restored variance is 1 less the epsilon. Fewer bits than float32's do not tell."""
    values = vector(variance.tensor)
    epsilon = float(f"{1 - values[0]:.2g}")
    is_plain = variance.tensor.dtype.bits >= 32 and (np.abs(values - (1 - epsilon)) < 1e-7).all()
    return epsilon if is_plain and 0 < epsilon < 1 else None

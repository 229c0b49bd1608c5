"""The target's batch norms that an exporter folded into the layers before them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from converter.layers import Layer
from converter.layers.entries import is_filled_with
from converter.mapping.porting import batch_norms
from converter.mapping.templates.leftovers import Account
from converter.mapping.templates.places import Place
from converter.mapping.templates.sides import Sides
from converter.mapping.templates.sources import Forms, Pair, Source
from converter.tensor import steps

_ROLES = ("weight", "bias", "mean", "variance")


class FoldedNorm(NamedTuple):
    place: Place
    evidence: str
    is_guessed: bool


def norm_size(place: Place, forms: Forms) -> int | None:
    """The number of channels, if the place is a batch norm with a scale and a shift."""
    if len(place.slots) != len(_ROLES) or (place.module and place.module.kind not in (None, "batch_norm")):
        return None
    size = prod(next(iter(place.slots.values())).shape)
    sample = Layer("batch_norm", "", dict.fromkeys(_ROLES, steps.fill(0, [size])))
    return size if forms.of(sample)[0].signature in place.signatures else None


def pair_folded_norms(
    sides: Sides, pairs: Mapping[Source, Pair], spare: Sequence[Place], account: Account
) -> dict[Source, FoldedNorm]:
    """The batch norm that goes with each layer."""
    free = {place.path: (place, size) for place in spare if (size := norm_size(place, sides.forms))}
    found: dict[Source, FoldedNorm] = {}
    hosts = _hosts(sides, pairs, account)

    def take(source: Source, path: str | None, evidence: str, is_guessed: bool = False) -> bool:
        if path not in free or free[path][1] != source.layer.output_channels:
            return False
        found[source] = FoldedNorm(free.pop(path)[0], f"a folded batch norm: {evidence}", is_guessed)
        return True

    for source in hosts:
        if source.setting and (name := source.setting.batchnorm):
            path = sides.pinned(name, source.setting, account.faults)
            if path is not None and not take(source, path, "set by the config"):
                account.faults.append(
                    f"{source.setting.where}: {path!r} is no free batch norm that fits {source}"
                )
    for source in hosts:
        if source not in found and (name := sides.trust.folded_norm(source.use)):
            take(source, sides.naming(name), "torch.export's metadata")
    paths: dict[int, list[str]] = {}
    for path, (_, size) in reversed(free.items()):
        paths.setdefault(size, []).append(path)
    by_size: dict[int, list[Source]] = {}
    for source in hosts:
        if source not in found:
            by_size.setdefault(source.layer.output_channels, []).append(source)
    for size, sources in by_size.items():
        choices, needy = paths.get(size, []), [s for s in sources if _has_homeless_bias(s, pairs[s])]
        if not needy:
            # Each then changes nothing, so which is whose does not matter to inference.
            for source, path in zip(sources, reversed(choices)):
                take(source, path, "it has no bias to place", is_guessed=len(sources) + len(choices) > 2)
        elif len(needy) == len(choices) == 1:
            take(needy[0], choices[0], "the only one of its size")
        else:
            cause = "nothing shows which batch norm was folded into it" if choices else "your layer has none"
            account.problems += [f"the bias of {source} has no certain place: {cause}" for source in needy]
    return found


def _hosts(sides: Sides, pairs: Mapping[Source, Pair], account: Account) -> list[Source]:
    """The layers that a batch norm may have been folded into."""
    hosts, paired = [], {source.use for source in pairs}
    for source, pair in pairs.items():
        real = sides.adjuster.norms_after.get(source.use)
        is_pinned = source.setting and source.setting.batchnorm and "activation" in source.layer.attributes
        if real is None and (batch_norms.can_absorb_norm(source.use) or is_pinned):
            hosts.append(source)
        elif real and real not in paired and _has_homeless_bias(source, pair):
            account.problems.append(f"the bias of {source} has no place: your layer has none")
    return hosts


def _has_homeless_bias(source: Source, pair: Pair) -> bool:
    bias = source.layer.tensors.get("bias")
    return bias is not None and not pair.form.bias and not is_filled_with(bias, 0)

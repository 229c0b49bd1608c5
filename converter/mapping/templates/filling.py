"""Turns pairs of layers into the target's tensors."""

from __future__ import annotations

from collections.abc import Mapping

from converter.layers import Layer, LayerUse
from converter.mapping.config import LayerSetting
from converter.mapping.layout import Parameters
from converter.mapping.templates.folded import FoldedNorm
from converter.mapping.templates.leftovers import Account
from converter.mapping.templates.places import Place
from converter.mapping.templates.sides import Sides
from converter.mapping.templates.sources import Pair, Source
from converter.tensor import steps


def fill_layers(
    sides: Sides, pairs: Mapping[Source, Pair], norms: Mapping[Source, FoldedNorm], account: Account
) -> list[Layer]:
    """Gives the layers under the target's names."""
    written: dict[LayerUse, list[Layer]] = {}
    for source, pair in pairs.items():
        use, norm = source.use, norms.get(source)
        try:
            if use not in written:
                layer, restored = sides.adjuster.adjusted(
                    use, _setting(sides, source, pair, norm and norm.place)
                )
                written[use] = [layer, *filter(None, [restored])]
            parameters = sides.forms.parameters(written[use][0], pair.form.variant, source.direction)
            _fill(pair.place, parameters, f"{source.label}: {pair.evidence}", account)
            if norm:
                parameters = sides.forms.parameters(written[use][1], None)
                written[use][1].is_guessed = norm.is_guessed
                _fill(norm.place, parameters, f"{source.label}: {norm.evidence}", account)
        except ValueError as error:
            account.problems.append(f"{source} cannot fill {pair.place}: {error}")
        account.left_out |= dict.fromkeys(use.layer.sources, "neutral constant")
    return [layer for layers in written.values() for layer in layers]


def _setting(sides: Sides, source: Source, pair: Pair, norm: Place | None) -> LayerSetting:
    """The config's own settings for the layer, with what the target shows."""
    stated = source.setting or LayerSetting(sides.config.where, source.label)
    epsilon = (norm or pair.place).epsilon
    return stated._replace(
        name=pair.place.path,
        batchnorm=(norm.path or "model") if norm else None,
        batchnorm_epsilon=stated.batchnorm_epsilon if epsilon is None else epsilon,
        bias=pair.form.bias,
        affine=pair.form.affine,
        stack_index=None,
    )


def _fill(place: Place, parameters: Parameters, evidence: str, account: Account) -> None:
    if parameters.keys() != place.slots.keys():
        raise ValueError(f"it has {', '.join(parameters)}")
    for name, entry in parameters.items():
        slot, shape = place.slots[name], entry.tensor.shape
        if len(shape) == len(slot.shape) > 1 and shape != slot.shape and entry.tensor.size != max(shape):
            raise ValueError(f"its {name} comes out as {list(shape)}")
        account.fill(slot, steps.reshape(entry, slot.shape), evidence)

"""From a model and a target to a Match, or to a refusal that lists all that is uncertain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from converter.errors import ConfigError, MatchError
from converter.layers import Layer
from converter.mapping.config import Config
from converter.mapping.layout import Layout
from converter.mapping.match import Match
from converter.mapping.plan import Plan
from converter.mapping.porting.selectors import network_for
from converter.mapping.target import Target
from converter.mapping.templates import loose
from converter.mapping.templates.complete import complete_plan
from converter.mapping.templates.filling import fill_layers
from converter.mapping.templates.folded import pair_folded_norms
from converter.mapping.templates.layout_choice import infer_layout
from converter.mapping.templates.leftovers import Account, own_values, typed, unfilled
from converter.mapping.templates.pairing import pair_layers
from converter.mapping.templates.sides import Sides
from converter.reader import Model
from converter.tensor import steps

_ALL_PLACED = (
    "every weight of the file has its place; tensors that only serve an output which the file lacks "
    "can keep their values, with --allow-missing PATTERN"
)
_REMEDY = (
    "without a run, only what is certain is paired; let weightport run your model, "
    "with --like package.module:factory or --like path/to/file.py:factory"
)


def match_template(
    model: Model,
    target: Target,
    config: Config,
    layouts: Mapping[str, Layout],
    allow_missing: Sequence[str] = (),
) -> Match:
    """The config's `layers` settle pairings, and its `drop` rules leave layers and weights out.

    Raises:
        MatchError: unless every slot is filled and every weight is placed, all for certain.
    """
    name = config.layout or target.layout
    layout = layouts[name] if name else None
    try:
        if layout is None:
            network = network_for(model, config)
            layout = infer_layout(network, target, layouts.values())
        else:
            network = None
        if plan := complete_plan(model, target, config, layout, allow_missing):
            return _match(model, target, plan, dict.fromkeys(plan.entries, "set by the config"))
        if other := next((rule for rule in config.rules if not rule.drop), None):
            raise ConfigError(
                f"{other.where}: the target decides the names, so only `drop` rules apply; use `layers`"
            )
        network = network or network_for(model, config)
        if network.problems:
            raise MatchError(*network.problems)
        return _pair(Sides(model, network, target, config, layout, allow_missing))
    except MatchError as error:
        first, *others = error.problems
        raise MatchError(f"{model.label} and {target.label}: {first}", *others) from None


def _pair(sides: Sides) -> Match:
    account, target = Account(), sides.target
    waiting = loose.place_tensors(sides, account)
    placed = loose.place_attention(sides, account) | loose.place_custom_layers(sides, account)
    sources = [source for source in sides.sources if source.use not in placed]
    places = sides.all_places
    if account.entries:
        places = sides.places([slot for slot in target.slots if slot.key not in account.entries])
    pairs, spare, biases = pair_layers(sides, sources, places, account)
    norms = pair_folded_norms(sides, pairs, spare, account)
    if account.faults:
        raise ConfigError(*account.faults)
    layers = fill_layers(sides, pairs, norms, account)
    loose.place_the_rest(sides, account, waiting | biases)
    for slot in target.slots:
        if slot.key not in account.entries and slot.name.rpartition(".")[2] in sides.layout.counters:
            account.fill(slot, steps.fill(0, slot.shape, slot.dtype), "it only counts training steps")
    if problems := [*account.problems, *unfilled(target, account.entries, sides.allowed)]:
        raise MatchError(*problems, *([] if account.problems else [_ALL_PLACED]), _REMEDY)
    return _match(sides.model, target, _plan(sides, account, layers), account.evidence)


def _plan(sides: Sides, account: Account, layers: list[Layer]) -> Plan:
    network, dtype = sides.network, sides.config.dtype
    slots = [slot for slot in sides.target.slots if slot.key in account.entries]
    plan = Plan(
        {slot.key: typed(account.entries[slot.key], slot, dtype) for slot in slots}, sides.layout.name
    )
    plan.left_out = {**network.left_out, **account.left_out}
    for dropped in sides.pins.dropped:
        names = network.loose[dropped].sources if isinstance(dropped, str) else dropped.layer.sources
        plan.left_out |= dict.fromkeys(names, "dropped by the config")
    plan.layers, plan.notes = layers, sides.adjuster.notes(layers)
    return plan


def _match(model: Model, target: Target, plan: Plan, evidence: Mapping[str, str]) -> Match:
    own, kept = own_values(target, plan.entries)
    entries = plan.entries
    if own:
        entries = {slot.key: entries.get(slot.key) or own[slot.key] for slot in target.slots}
    unwritten = plan.unwritten()
    shapes = {name: "shape constant" for name in model.tensors if name not in model.weights}
    read = {source for entry in entries.values() for source in entry.sources}
    left_out = {name: reason for name, reason in (shapes | unwritten).items() if name not in read}
    return Match(
        plan.layout or "",
        entries,
        evidence,
        kept,
        left_out,
        plan.notes,
        weight_count=len(model.weights),
        layers=plan.layers,
    )

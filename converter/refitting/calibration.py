"""Gives restored batch norms the statistics of real inputs, so that training mode agrees with inference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np

from converter.errors import ConfigError, ConversionError, ModelError
from converter.graph import Value, build_graph
from converter.layers import Layer, LayerUse, find_layers
from converter.layers.layer import CONVS
from converter.mapping.layout import Layout
from converter.mapping.match import Match
from converter.mapping.plan import Uncalibrated
from converter.proof.inputs import Trial, fresh_feed
from converter.proof.live import LiveModel, Observation
from converter.proof.reference import Reference
from converter.reader import Model
from converter.refitting.norms import ROLES, Norm, norms_in, vector
from converter.refitting.replaying import applied
from converter.refitting.samples import Moments, Samples
from converter.refitting.tracing import agreeing_trace, compared, disagreement
from converter.tensor import Array, Entry, ops, steps
from converter.text import collapsed, counted

_MOVES = ("reshape", "transpose", "slice", "take", "concat")
# By the key of each batch norm's variance: the mean and the variance of its input.
_Measured = Mapping[str, tuple[Array, Array]]


def calibrate_live(
    live: LiveModel,
    match: Match,
    layout: Layout,
    sources: Iterable[tuple[Model, Trial]],
    samples: Samples,
    parts: Callable[[Reference, Trial], Iterable[LiveModel]],
) -> Match:
    """Measures in the user's model, and proves the port again. The model is left as it was."""
    norms = dict(_restored_in(live, match, layout))
    moments = {path: Moments() for path in norms}

    def observe(call: Observation) -> None:
        if call.path in norms and call.input is not None:
            axis = getattr(live.survey.objects[call.path], "axis", -1 if live.channels_last else 1)
            moments[call.path].add(call.input, axis)

    proofs = []
    with live.borrowing(match.changed_tensors()), np.errstate(all="ignore"):
        for model, trial in sources if norms else ():
            with closing(Reference(model, build_graph(model))) as reference:
                part, run, pairing = agreeing_trace(parts(reference, trial), reference, trial)
                proofs.append((reference, trial, part, run.feed, pairing))
                for batch in samples.batches(model, reference.roles):
                    part.run(fresh_feed(reference, Trial(batch), run.feed, 0).ported, observe)
    measured = {norms[path].keys["variance"]: (m.mean, m.variance) for path, m in moments.items() if m.count}
    entries, notes = _calibrated(match.entries, match.notes, list(norms.values()), measured, samples)
    match = match._replace(entries=entries, notes=notes)
    with live.borrowing(match.changed_tensors()), np.errstate(all="ignore"):
        for reference, trial, part, feed, pairing in proofs:
            with closing(reference):
                if lines := disagreement(compared(reference, trial, part, feed, pairing)):
                    raise ConversionError(
                        "\n".join(["calibration would change what your model computes:", *lines])
                    )
    return match


def calibrate_stated(
    model: Model,
    entries: Mapping[str, Entry],
    notes: Sequence[str],
    layers: Sequence[Layer],
    layout: Layout | None,
    samples: Samples,
) -> tuple[dict[str, Entry], list[str]]:
    """Measures in the ONNX model, where a restored batch norm's result is that of the layer before it."""
    if layout is None:
        raise ConfigError(
            "only a port restores batch norms, so --calibrate needs --layout, --config or --like"
        )
    norms = list(norms_in(model, entries, layers, layout, None))
    if any(norm.epsilon is None for norm in norms):
        raise ConfigError("to calibrate batch norms, give your model's epsilon with --batchnorm-epsilon")
    network = find_layers(model)
    uses = {use.layer.nodes[0]: use for use in network.uses if use.layer.top_level}
    places: list[tuple[Norm, LayerUse, Value]] = []
    for norm in norms:
        layer = norm.host or norm.layer
        if layer and (use := uses.get(layer.nodes[0])) and "activation" not in layer.attributes:
            places.append((norm, use, use.output if norm.host else use.input))
    moments = [Moments() for _ in places]
    with closing(Reference(model, network.graph)) as reference:
        session = reference.session(network.graph, [value for _, _, value in places])
        for batch in samples.batches(model, reference.roles) if places else ():
            for own in _runnable(reference, batch):
                for (_, use, _), array, each in zip(places, reference.results(session, own), moments):
                    each.add(array, -1 if use.layer.kind == "linear" else 1)
    measured = {}
    for (norm, use, _), each in zip(places, moments):
        mean, variance = (_in_ported_order(values, norm, use) for values in (each.mean, each.variance))
        shift = vector(entries[norm.keys["bias"]].tensor) if norm.host and "bias" in norm.keys else 0
        measured[norm.keys["variance"]] = mean - shift, variance
    return _calibrated(entries, notes, norms, measured, samples)


def _runnable(reference: Reference, batch: dict[str, Array]) -> Iterator[dict[str, Array]]:
    """An export may declare an open batch, and still run on one sample only."""
    count = len(next(iter(batch.values())))
    try:
        if count > 1:
            reference.run(batch)
    except ModelError:
        for at in range(count):
            yield {name: a[at : at + 1] if a.shape[:1] == (count,) else a for name, a in batch.items()}
    else:
        yield batch


def _in_ported_order(values: Array, norm: Norm, use: LayerUse) -> Array:
    """A channels-last port may have reordered the features, as it did the layer's own tensor."""
    layer, role = (norm.host, "weight") if norm.host else (norm.layer, "bias")
    if layer is None or layer.kind in CONVS or role not in layer.tensors:
        return values
    before = use.layer.tensors[role]
    spread = np.broadcast_to(values.reshape(-1, *[1] * (before.tensor.ndim - 1)), before.tensor.shape)
    result = steps.from_array(spread)
    for step in layer.tensors[role].history[len(before.history) :]:
        result = applied(step, result) if step.op in _MOVES else result
    return result.tensor.raw().reshape(len(values), -1)[:, 0]


def _restored_in(live: LiveModel, match: Match, layout: Layout) -> Iterator[tuple[str, Norm]]:
    roles = {name: role for role, name in layout.names["batch_norm"].items()}
    for path, module in live.survey.modules.items():
        slots = (each.slot for each in live.survey.directly_under(path) if module.kind == "batch_norm")
        keys = {roles[name]: slot.key for slot in slots if (name := slot.name.rpartition(".")[2]) in roles}
        if (key := keys.get("variance")) and key not in match.kept and not match.entries[key].sources:
            yield path, Norm(keys, module.attributes["epsilon"])


def _calibrated(
    entries: Mapping[str, Entry],
    notes: Sequence[str],
    norms: Sequence[Norm],
    measured: _Measured,
    samples: Samples,
) -> tuple[dict[str, Entry], list[str]]:
    new, skipped = dict(entries), []
    for norm in norms:
        key = norm.keys["variance"]
        if key not in measured or set(ROLES) - set(norm.keys):
            skipped.append(key)
        elif not np.isfinite(measured[key]).all():
            raise ConversionError(
                f"{samples.label}: on these inputs, the statistics for {key!r} are not finite"
            )
        else:
            new |= _with_statistics(entries, norm, *measured[key])
    done = len(norms) - len(skipped)
    lines = [
        f"Calibrated {counted(done, 'restored batch norm')}: on these inputs, training agrees with inference"
    ]
    if skipped:
        lines.append("Not calibrated, for want of a scale, a shift or an input; keep them in inference mode:")
        lines += (f"  {row}" for row in collapsed(skipped))
    kept = (note for note in notes if not isinstance(note, Uncalibrated))
    return new, [*kept, *(lines if norms else ["Nothing to calibrate: no batch norm was restored"])]


def _with_statistics(
    entries: Mapping[str, Entry], norm: Norm, mean: Array, variance: Array
) -> dict[str, Entry]:
    """The scale and the shift make up for the statistics as they are stored, rounding included."""
    old, epsilon = {role: entries[key] for role, key in norm.keys.items()}, norm.epsilon or 0.0

    def given(role: str, values: Array) -> Entry:
        like = old[role].tensor
        array = ops.cast(steps.from_array(values.reshape(like.shape)).tensor, like.dtype)
        array.name = norm.keys[role]
        made = steps.values(array)
        return made.labelled("calibrate", made._replace(history=()))

    new = {"mean": given("mean", mean), "variance": given("variance", variance)}
    before, after = ({role: vector(entry.tensor) for role, entry in side.items()} for side in (old, new))
    scale = before["weight"] / np.sqrt(before["variance"] + epsilon)
    factor = np.sqrt((after["variance"] + epsilon) / (before["variance"] + epsilon))
    for role, step, operand in (
        ("weight", steps.scale, factor),
        ("bias", steps.add, scale * (after["mean"] - before["mean"])),
    ):
        result = step(old[role], steps.from_array(operand.reshape(old[role].tensor.shape)))
        new[role] = (
            result.labelled("calibrate", old[role]) if result.sources else given(role, vector(result.tensor))
        )
    return {norm.keys[role]: entry for role, entry in new.items()}

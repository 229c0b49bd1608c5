"""Options for an embedding. A table is always filled from the stored one, never from the rows seen."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain

from converter.lockstep import cuts
from converter.lockstep.filling import floats, widened
from converter.lockstep.fingerprints import fingerprint
from converter.lockstep.picking import orders, parts
from converter.lockstep.sites import Site
from converter.lockstep.spots import Spot
from converter.lockstep.turn import Claim, Freedom, Option, Outcome, Turn, node_name
from converter.tensor import Entry, squeezed, steps


def lookup_options(turn: Turn) -> Iterator[Option]:
    stage, shape = turn.stage, turn.site.weight.shape
    tables = [site for site in stage.onnx.tables if _may_fit(site, turn.site)]
    tables = sorted(
        turn.by_name(tables),
        key=lambda site: (site.weight.size != turn.site.weight.size, site not in turn.direct),
    )
    if Freedom.KERNELS not in turn.freedom:
        tables = [site for site in tables if turn.is_available(Claim(site))]
    alike = [site for site in tables if site.weight.size == turn.site.weight.size]
    turn.rivals |= {Claim(site) for site in alike if site in turn.direct}
    plain = []
    for rank, table in enumerate(tables):
        entry = stage.probe.entry(table.weight)
        for at, form in enumerate(chain(orders(entry, shape), parts(entry, shape))):
            plain.append(((rank, at), table, form))
            yield Option((rank, at), partial(_attempt, turn, table, form))
    for key, table, form in plain if Freedom.KERNELS in turn.freedom else ():
        ours = cuts.scalars_after(stage.replay, turn.site.node.output)
        theirs = cuts.scalars_after(stage.probe, table.node.output)
        for at, factor in enumerate([*(1 / number for number in ours), *theirs]):
            yield Option((key, at), partial(_attempt, turn, table, form, factor))
    for key, table, form in plain if Freedom.VECTORS in turn.freedom else ():
        yield Option((key, "blind"), partial(_attempt, turn, table, form, is_blind=True))


def _may_fit(table: Site, site: Site) -> bool:
    theirs, ours = squeezed(table.weight.shape), squeezed(site.weight.shape)
    return sorted(theirs) == sorted(ours) or (len(ours) > 0 and theirs[1:] == ours[1:]) or theirs[1:] == ours


def _attempt(
    turn: Turn, table: Site, entry: Entry, factor: float = 1, is_blind: bool = False
) -> Outcome | None:
    stage, site = turn.stage, turn.site
    results = stage.replay.apply(site.node, {site.weight: floats(entry)})
    found = fingerprint(stage.replay.tape.numpy(results[0]))
    agrees = found.distance(stage.onnx.index.of(table.node.output)) <= stage.locator.tolerance
    if agrees == is_blind:
        return None
    pieces = turn.solved(
        site.weight, entry if factor == 1 else steps.scale(widened(entry), factor), [table.weight]
    )
    if pieces is None:
        return None
    evidence = (
        f"it gives the rows of {node_name(table)}"
        if agrees
        else f"later values agree with {node_name(table)}"
    )
    spot = Spot((table.node.output,), agrees and factor == 1)
    return Outcome(pieces, evidence, (Claim(table),), spot, results if factor == 1 else None)

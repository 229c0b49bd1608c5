"""A tied weight that the file stores twice, with each copy quantised apart."""

from __future__ import annotations

from converter.graph import FloatGraph, Value
from converter.graph.ties import tied_copies
from converter.lockstep.sites import Family, sites_of
from converter.lockstep.tape import Tape, parameters_of
from converter.tensor import Entry


def tied_replacements(graph: FloatGraph, tape: Tape) -> dict[Value, Entry]:
    """The later copies that must take the earlier one's values, since the user's model has only one."""
    if not graph.dequantized:
        return {}
    uses: dict[Family, set[object]] = {family: set() for family in Family}
    for site in (site for node in tape.nodes for site in sites_of(node)):
        uses[site.family].update(parameters_of(site.weight))
    sizes = {
        var.size for var in tape.parameters.values() if var in uses[Family.LOOKUP] & uses[Family.PRODUCT]
    }
    return (
        {value: entry for value, entry in tied_copies(graph) if entry.tensor.size in sizes} if sizes else {}
    )

"""PyTorch models that multiply by a matrix of their own, and so keep it as [in, out]."""

from __future__ import annotations

from converter.layers import Network
from converter.layers.kinds import Found
from converter.mapping.matching.destinations import Destination
from converter.mapping.target import Slot


def stored_matrices(network: Network, destinations: list[Destination], loose: list[Slot]) -> set[Found]:
    """The linear layers whose weight the target has under the same name, and in the same shape, as the file.

    A square one could just as well be an nn.Linear's, so it counts only if something shows otherwise.
    A loose slot that holds such a matrix becomes a destination.
    """
    linears = {use.aliases["weight"]: use for use in network.uses if use.layer.kind == "linear"}
    proven = set()
    for slot in [slot for slot in loose if slot.key in linears and len(slot.shape) == 2]:
        loose.remove(slot)
        destinations.append(destination := Destination(slot.name, None))
        destination.slots, destination.forms = {"weight": slot}, [(("weight", slot.shape),)]
        proven.add(linears[slot.key])
    found = set()
    for destination in destinations:
        weight, module = destination.slots.get("weight"), destination.module
        use = linears.get(weight.key) if weight else None
        entry = use and use.layer.tensors["weight"]
        if (
            use
            and entry
            and weight
            and entry.steps == ("transpose [1, 0]",)
            and weight.shape == entry.tensor.shape[::-1]
        ):
            found |= set() if module and module.kind else {use}
            proven |= {use} if module or weight.shape != entry.tensor.shape else set()
    return found if found & proven else set()

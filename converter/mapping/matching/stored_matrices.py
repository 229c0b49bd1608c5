"""PyTorch models that multiply by a matrix of their own, and so keep it as [in, out]."""

from __future__ import annotations

from collections.abc import Mapping

from converter.errors import MatchError
from converter.layers import Network
from converter.layers.entries import is_only_transposed
from converter.layers.kinds import Found
from converter.mapping.config import LayerSetting
from converter.mapping.matching.config_text import layer_line, tie_message
from converter.mapping.matching.destinations import Destination
from converter.mapping.target import Slot
from converter.text import listed


def mark_stored_matrices(
    network: Network,
    destinations: list[Destination],
    loose: list[Slot],
    settings: Mapping[Found | str, LayerSetting],
) -> None:
    """Sets `is_transposed`. A loose slot that holds such a matrix becomes a destination.

    A square matrix could just as well be an nn.Linear's, so it counts only if something shows otherwise.
    """
    linears = {use.aliases["weight"]: use for use in network.uses if use.layer.kind == "linear"}
    for slot in [slot for slot in loose if slot.key in linears and len(slot.shape) == 2]:
        loose.remove(slot)
        destinations.append(destination := Destination(slot.name, None))
        destination.slots, destination.forms = {"weight": slot}, [(("weight", slot.shape),)]
        destination.is_transposed = _is_as_in_file(slot, linears[slot.key])
    squares = {}
    for destination in filter(_may_be_own_matrix, destinations):
        weight, bias = destination.slots["weight"], destination.slots.get("bias")
        as_in_file = _is_as_in_file(weight, linears.get(weight.key))
        if weight.shape[0] != weight.shape[1]:
            destination.is_transposed = as_in_file or bool(bias and bias.shape == weight.shape[1:])
        elif as_in_file and destination.module:
            destination.is_transposed = True
        elif not destination.is_transposed:
            squares[destination] = as_in_file
    if not any(destination.is_transposed for destination in destinations):
        keys = {d.slots["weight"].key for d in filter(_may_be_own_matrix, destinations) if d not in squares}
        # If the target has turned one such matrix round, its layers are nn.Linear.
        if not any(is_only_transposed(linears[key].layer.tensors["weight"]) for key in keys & linears.keys()):
            doubtful = {d: linears[d.slots["weight"].key] for d, as_in_file in squares.items() if as_in_file}
            _settle_squares(doubtful, settings)
        return
    # A name that the file lacks tells nothing, unless the file's other names are the target's.
    shares_names = any(d.is_transposed and d.slots["weight"].key in linears for d in destinations)
    for destination, as_in_file in squares.items():
        destination.is_transposed = as_in_file or (bool(destination.module) and not shares_names)
    if unknown := [d.label for d in squares if not (d.module or shares_names)]:
        raise MatchError(
            f"the target keeps some matrices as [in, out], and a template cannot show whether it does so in "
            f"{listed(unknown)}, which are square; use converter.load_into on the live model"
        )


def _settle_squares(
    squares: Mapping[Destination, Found], settings: Mapping[Found | str, LayerSetting]
) -> None:
    """The exported module kept these as [in, out]. Only the config can say whether the target's does."""
    lines = []
    for destination, use in squares.items():
        if use in settings:
            destination.is_transposed = settings[use].variant == "transposed"
        elif use.is_custom_module:
            setting = {"name": destination.path, "variant": "transposed"}
            lines.append(
                layer_line(use.aliases["weight"], setting, "without the variant if it is an nn.Linear")
            )
    if lines:
        raise MatchError(tie_message(lines))


def _may_be_own_matrix(destination: Destination) -> bool:
    weight, module = destination.slots.get("weight"), destination.module
    return bool(weight and len(weight.shape) == 2 and not (module and module.kind))


def _is_as_in_file(slot: Slot, namesake: Found | None) -> bool:
    """Whether the file holds the weight of this name as [in, out], in the slot's shape."""
    entry = namesake.layer.tensors["weight"] if namesake else None
    return bool(entry and is_only_transposed(entry) and slot.shape == entry.tensor.shape[::-1])

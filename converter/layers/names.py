"""Recovers the name that each layer had before it was exported.

A name that ends in `_` joins its parameters without a dot, as PyTorch's `in_proj_weight` does.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from converter.graph import Body, Op
from converter.layers.entries import recipe
from converter.layers.exporters import Traces
from converter.layers.layer import RECURRENT, Layer, NamedBy
from converter.layers.use import LayerUse

_QUANTISED = re.compile(r"(_quantized|_Q\d+|_DQ_Q\d|_qweight|_transposed|_Bnb4|_merged_\d+)$")
# Optimum marks the weights that the branches of a merged decoder share.
MERGED = re.compile(r"_merged_\d+$")
_PARAMETER = re.compile(
    r"""(?: (?P<joined> (?:.*\.)? (?:in|q|k|v)_proj_ ) (?:weight|bias)
        | (?: (?P<module>.+?) [._/] )?? (?:MatMul\.|Add\.)?
          (?: weights? | bias | kernel | gamma | beta | embeddings? | running_mean | running_var
            | (?:weight|bias)_(?:ih|hh)(?:_l\d+)? )
        | (?P<normed>.+?) \. (?: weight_[gv] | parametrizations\.weight\.original[01]? )
        | (?P<short>.+?) [._/] (?: [wb]_0 | [WwBb] | scale | offset | alpha | slope )
        | (?P<traced>[^;]+?) (?: /[A-Za-z0-9]+ )? /ReadVariableOp [^;]* )
        (?::0)?""",
    re.VERBOSE,
)
_LONGEST_NAME = 1000
# nn.MultiheadAttention applies its packed matrix in parts, unless query, key and value are one tensor.
_ATTENTION_PARTS = {(1, 2): ("q", "kv"), (1, 1, 1): ("q", "k", "v")}
_BY_PLACE = (NamedBy.SCOPE, NamedBy.NODE)


class _Name(NamedTuple):
    text: str
    source: NamedBy = NamedBy.NODE
    evidence: str = "its node"

    def give_to(self, layer: Layer) -> None:
        layer.name, layer.named_by, layer.name_evidence = self


def own_name(alias: str) -> str | None:
    """The module that a parameter's name points to: `a.b` for `a.b.weight`."""
    if len(alias) > _LONGEST_NAME or alias.startswith(("onnx::", "/")):
        return None
    while (shorter := _QUANTISED.sub("", alias)) != alias:
        alias = shorter
    match = _PARAMETER.fullmatch(alias)
    return None if match is None else _dotted(next(filter(None, match.groups()), ""))


def name_layers(uses: Sequence[LayerUse], traces: Traces, branches: Mapping[Op, Body]) -> None:
    """Set each layer's name, and mark the uses that only call an earlier layer again.

    `branches` holds the branch of an If in which an operation lies.
    """
    holders: dict[str, LayerUse] = {}
    by_weights: dict[object, LayerUse] = {}
    suffixes: dict[str, int] = {}
    for use in uses:
        layer = use.layer
        twin = by_weights.setdefault(_identity(use), use)
        name = next(_candidates(use, traces))
        holder = holders.get(name.text)
        if twin is use and holder is None:
            holders[name.text] = use
            name.give_to(layer)
            continue
        # Equal norms may be separate layers that the exporter merged. Matrices are never equal by chance.
        is_matrix = any(entry.tensor.ndim > 1 for entry in layer.tensors.values())
        by_place = name.source in _BY_PLACE
        here, there = branches.get(use.ops[0]), branches.get(twin.ops[0])
        is_alternative = here is not None and there is not None and here is not there
        if twin is not use and (is_alternative or (is_matrix if by_place else holder)):
            use.repeats = holder if holder and _identity(holder) == _identity(use) else twin
            first = use.repeats.layer
            _Name(first.name, first.named_by, first.name_evidence).give_to(layer)
        elif holder and layer.kind in RECURRENT and _stack_on(holder, use):
            holders[name.text] = use
            name.give_to(layer)
        else:
            candidates = list(_candidates(use, traces))
            name = next((c for c in candidates[:-1] if c.text not in holders), candidates[0])
            name.give_to(layer)
            while layer.name in holders:
                suffixes[name.text] = suffixes.get(name.text, 0) + 1
                _Name(f"{name.text.rstrip('_')}_{suffixes[name.text]}").give_to(layer)
            holders[layer.name] = use
    _name_attention_parts(uses, holders, traces)


def _identity(use: LayerUse) -> object:
    tensors = use.layer.tensors.items()
    # Two layers may take different slices of the same stored tensors.
    return use.layer.kind, *((role, recipe(entry)) for role, entry in tensors)


def _stack_on(below: LayerUse, use: LayerUse) -> bool:
    """A multi-layer recurrent module is exported as one node for each layer."""
    lower, upper = below.layer.attributes, use.layer.attributes
    if below.layer.kind != use.layer.kind or lower["hidden_size"] != upper["hidden_size"]:
        return False
    upper["stack_index"] = lower.setdefault("stack_index", 0) + 1
    return True


def _candidates(use: LayerUse, traces: Traces) -> Iterator[_Name]:
    """The most trusted first."""
    scope = traces.scope(use.ops[0])
    for parameters in filter(None, map(traces.parameters, use.ops)):
        # A layer into which a batch norm was folded may carry that norm's metadata.
        if use.layer.kind != "batch_norm" and any("running_mean" in name for name in parameters):
            scope = ""
        elif (name := own_name(parameters[0])) is not None:
            # Every call of a tied weight shows the same one of its names.
            is_tied = f"{scope}.weight" in traces.state and not name.startswith(f"{scope}.")
            yield _Name(scope if is_tied else name, NamedBy.METADATA, "torch.export's metadata")
            break
    for role, alias in use.aliases.items():
        if (name := own_name(alias)) is not None:
            yield _Name(name, NamedBy.PARAMETER, f"its {role}'s name")
    alias = use.aliases.get("weight", "")
    if traces.is_parameter(alias, use.ops[0]) and own_name(alias) is None:
        yield _Name(alias, NamedBy.PARAMETER, "its weight's name")
    if scope:
        yield _Name(scope, NamedBy.SCOPE, "its scope")
    yield _Name(_dotted(use.ops[0].name)[-_LONGEST_NAME:] or use.layer.kind)


def _name_attention_parts(uses: Sequence[LayerUse], holders: dict[str, LayerUse], traces: Traces) -> None:
    by_scope: dict[str, list[LayerUse]] = {}
    for use in uses:
        if use.layer.kind == "linear" and use.repeats is None:
            by_scope.setdefault(traces.scope(use.ops[0]), []).append(use)
    for scope, members in by_scope.items():
        prefix = f"{scope}." if scope else ""
        if holders.get(f"{prefix}out_proj") is not members[-1]:
            continue
        rows = [use.layer.tensors["weight"].tensor.shape[0] for use in members]
        parts = _ATTENTION_PARTS.get(tuple(count // max(rows[-1], 1) for count in rows[:-1]), ())
        unnamed = all(
            use.layer.named_by in _BY_PLACE or use.layer.name.endswith("_proj_") for use in members[:-1]
        )
        if not unnamed:
            continue
        for use, part in zip(members, parts):
            evidence = "its place in a MultiheadAttention"
            _Name(f"{prefix}{part}_proj_", NamedBy.ATTENTION, evidence).give_to(use.layer)


def _dotted(name: str) -> str:
    return re.sub(r"[./]+", ".", name.partition(";")[0]).strip(".")

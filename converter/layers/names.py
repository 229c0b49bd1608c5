"""Recovers the name that each layer had before it was exported.

A name that ends in `_` joins its parameters without a dot, as PyTorch's `in_proj_weight` does.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from converter.layers.layer import RECURRENT
from converter.reader import Model

if TYPE_CHECKING:
    from converter.layers.kinds import Found

BY_NODE = "its node"

_QUANTISED = re.compile(r"(_quantized|_Q\d+|_DQ_Q4|_qweight|_transposed)+$")
_PARAMETER = re.compile(
    r"""(?: (?P<joined> (?:.*\.)? (?:in|q|k|v)_proj_ ) (?:weight|bias)
        | (?: (?P<module>.+?) [._/] )?? (?:MatMul\.|Add\.)?
          (?: weights? | bias | kernel | gamma | beta | embeddings? | running_mean | running_var
            | (?:weight|bias)_(?:ih|hh)(?:_l\d+)? )
        | (?P<short>.+?) [._/] (?: [wb]_0 | [WwBb] | scale | offset | alpha | slope )
        | (?P<traced>[^;]+?) (?: /[A-Za-z0-9]+ )? /ReadVariableOp [^;]* )
        (?::0)?""",
    re.VERBOSE,
)
_SIGNATURE_ENTRY = re.compile(r"^(\w+): (?:PARAMETER|BUFFER) target='([^']*)'", re.MULTILINE)
_LONGEST_NAME = 1000


def own_name(alias: str) -> str | None:
    """The module that a parameter's name points to: `a.b` for `a.b.weight`."""
    match = _PARAMETER.fullmatch(_QUANTISED.sub("", alias)) if len(alias) <= _LONGEST_NAME else None
    if match is None or alias.startswith(("onnx::", "/")):
        return None
    return _dotted(next(filter(None, match.groups()), ""))


def name_layers(model: Model, uses: Sequence[Found]) -> None:
    """Set each layer's name, and mark the uses that only call an earlier layer again."""
    signature = dict(
        _SIGNATURE_ENTRY.findall(
            model.graph.metadata.get("pkg.torch.export.ExportedProgram.graph_signature", "")
        )
    )
    holders: dict[str, Found] = {}
    by_weights: dict[object, Found] = {}
    suffixes: dict[str, int] = {}
    for use in uses:
        layer = use.layer
        twin = by_weights.setdefault(_identity(use), use)
        candidates = list(_candidates(use, signature))
        name, evidence = candidates[0]
        # Equal norms may be separate layers that the exporter merged. Matrices are never equal by chance.
        is_matrix = any(entry.tensor.ndim > 1 for entry in layer.tensors.values())
        if twin is not use and (name in holders or (is_matrix and evidence in ("its scope", BY_NODE))):
            use.repeats = (
                holders[name] if name in holders and _identity(holders[name]) == _identity(use) else twin
            )
            layer.name, layer.named_by = use.repeats.layer.name, use.repeats.layer.named_by
            if is_matrix or evidence not in ("its scope", BY_NODE):
                continue
        if name in holders and layer.kind in RECURRENT and _stack_on(holders[name], use):
            holders[name], layer.name, layer.named_by = use, name, evidence
            continue
        name, evidence = next((found for found in candidates[:-1] if found[0] not in holders), candidates[0])
        layer.name, layer.named_by, use.repeats = name, evidence, None
        while layer.name in holders:
            suffixes[name] = suffixes.get(name, 0) + 1
            layer.name, layer.named_by = f"{name.rstrip('_')}_{suffixes[name]}", BY_NODE
        holders[layer.name] = use


def _identity(use: Found) -> object:
    tensors = use.layer.tensors.items()
    # Two layers may take different slices of the same stored tensors.
    return use.layer.kind, *(
        (role, entry.sources, entry.steps, entry.tensor.shape) for role, entry in tensors
    )


def _stack_on(below: Found, use: Found) -> bool:
    """A multi-layer recurrent module is exported as one node for each layer."""
    lower, upper = below.layer.attributes, use.layer.attributes
    if below.layer.kind != use.layer.kind or lower["hidden_size"] != upper["hidden_size"]:
        return False
    upper["stack_index"] = lower.setdefault("stack_index", 0) + 1
    return True


def _candidates(use: Found, signature: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Names with their evidence, the most trusted first."""
    if signature:
        # Only this still tells layers apart whose equal weights were merged under one name.
        for op in use.ops:
            arguments = re.findall(r"%(\w+)", op.node.metadata.get("pkg.torch.onnx.fx_node", ""))
            parameters = [signature[argument] for argument in arguments if argument in signature]
            # A layer into which a batch norm was folded may carry that norm's metadata.
            foreign = use.layer.kind != "batch_norm" and any("running_mean" in name for name in parameters)
            if parameters and not foreign and (name := own_name(parameters[0])) is not None:
                yield name, "torch.export's metadata"
                break
    for role, alias in use.aliases.items():
        if (name := own_name(alias)) is not None:
            yield name, f"its {role}'s name"
    node = use.ops[0].name
    if scope := _scope(node):
        yield scope, "its scope"
    yield _dotted(node)[-_LONGEST_NAME:] or use.layer.kind, BY_NODE


def _scope(node: str) -> str:
    """`/layer1/layer1.0/conv1/Conv` is `layer1.0.conv1`: a numbered child repeats its parent's name."""
    parts: list[str] = []
    for part in node.partition(";")[0].split("/")[:-1]:
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(filter(None, parts))


def _dotted(name: str) -> str:
    return re.sub(r"[./]+", ".", name.partition(";")[0]).strip(".")

"""Takes the ONNX operations that hold several weights apart, as the tracers do with a framework's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from converter.graph import Op, Value
from converter.lockstep.filling import widened
from converter.lockstep.tape import Kind
from converter.tensor import Entry, steps

NORMS = ("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization")


class Affine(NamedTuple):
    """One weight's part in a norm: it leads from one stop inside the operation to another."""

    start: int
    end: int
    kind: Kind
    entry: Entry
    factors: Sequence[Entry] = ()


def split(op: Op, twins: dict[Op, Value]) -> Iterator[Op]:
    """A product loses its bias. A norm gets a twin without scale and shift, whose output joins `twins`."""
    if op.type in ("Conv", "ConvTranspose", "Gemm"):
        yield from _without_bias(op)
        return
    if op.type in NORMS and all(value.constant for value in op.inputs[1:] if value):
        given = [value.weight.tensor for value in op.inputs[1:] if value]
        neutral = [Value("neutral", steps.fill(n, t.shape, t.dtype)) for n, t in zip((1, 0), given)]
        yield (twin := op.like(op.type, [op.input(0), *neutral], op.attributes))
        twins[op] = twin.output
    yield op


def _without_bias(op: Op) -> Iterator[Op]:
    kernel, bias, attributes = op.input(1), op.input(2), dict(op.attributes)
    if kernel.constant and attributes.get("alpha", 1) != 1:
        kernel = Value(kernel.name, steps.scale(kernel.weight, attributes.pop("alpha")))
    if bias.constant and attributes.get("beta", 1) != 1:
        bias = Value(bias.name, steps.scale(bias.weight, attributes.pop("beta")))
    rank = len(attributes.get("kernel_shape") or (kernel.shape or ())[2:])
    if op.type != "Gemm" and bias.constant and rank:
        bias = Value(bias.name, steps.reshape(bias.weight, [-1, *[1] * rank]))
    elif not bias or op.type != "Gemm" or attributes.get("beta", 1) != 1:
        yield op.like(op.type, [op.input(0), kernel, *filter(None, [bias])], attributes, op.outputs)
        return
    # Until opset 11, Gemm must have a third input.
    zero = (
        [Value("zero", steps.fill(0, (1,), bias.weight.tensor.dtype))]
        if op.opset < 11 and bias.constant
        else []
    )
    yield (
        product := op.like(op.type, [op.input(0), kernel, *(zero if op.type == "Gemm" else ())], attributes)
    )
    yield op.like("Add", [product.output, bias], outputs=op.outputs)


def channel_shape(op: Op, rank: int) -> list[int] | None:
    """The shape in which a norm's weights broadcast, unless they do as they are."""
    return None if op.type in NORMS[:2] else [-1, *[1] * (rank - 2)]


def batch_norm_routes(op: Op, weights: Sequence[Entry], rank: int) -> list[Affine]:
    """Frameworks centre, divide, scale and shift in turn, or join some of these steps first."""
    gamma, beta, mean, variance = weights
    root = steps.power(steps.add(widened(variance), op.attributes.get("epsilon", 1e-5)), -0.5)
    scale = steps.scale(widened(gamma), root)
    shift = steps.subtract(widened(beta), steps.scale(widened(mean), scale))
    routes = [
        Affine(0, 2, Kind.SUBTRACT, mean),
        Affine(2, 3, Kind.MULTIPLY, root),
        Affine(3, 4, Kind.MULTIPLY, gamma),
        Affine(4, 5, Kind.ADD, beta),
        Affine(2, 4, Kind.MULTIPLY, scale, (gamma, root)),
        Affine(0, 1, Kind.MULTIPLY, scale, (gamma, root)),
        Affine(1, 5, Kind.ADD, shift),
    ]
    if gamma.tensor.ndim > 1:
        return routes
    return [route._replace(entry=steps.reshape(route.entry, [-1, *[1] * (rank - 2)])) for route in routes]

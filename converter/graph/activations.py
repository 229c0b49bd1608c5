"""Takes the quantisation out of the values that flow between operations.

A DequantizeLinear says what its input's codes mean. From there, the codes are followed back through the
operations that only move them, to where they were made from floats, or were stored. Each operation on the
way gets a twin that moves the floats.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, isclose
from typing import Any

from converter.graph.editing import Editor
from converter.graph.op_types import MOVED_INPUTS, REDUCTIONS
from converter.graph.quantisation import dequantised, scheme_of
from converter.graph.shapes import infer_shape
from converter.graph.values import ABSENT, SHAPE_READERS, Op, Value
from converter.graph.writing import OpWriter, floats
from converter.reader.tensors import ONNX_DTYPES
from converter.tensor import DTYPES
from converter.tensor.quantised import dequantize

_LONGEST_WAY = 100
_MOST_SIGN_CHECKS = 64
_NEVER_NEGATIVE = frozenset(["Relu", "Sigmoid", "HardSigmoid", "Softmax", "Softplus", "Abs", "Exp", "Sqrt"])
_SIGN_KEEPERS = REDUCTIONS | {"Add", "Mul", "Div", "Sum", "Cast", "AveragePool", "GlobalAveragePool"}


class Activations:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._graph = editor.graph
        self._twins: dict[tuple[Value, Any], Value] = {}
        self._never_negative: set[Value] = set()

    def dequantise(self, op: Op) -> None:
        """Removes a DequantizeLinear. Raises ValueError if its codes have no float form."""
        self._check(op.input(0), op, set(), 0)
        self._note_factors(op)
        self._editor.bypass(op, self._twin(op.input(0), op))

    def _check(self, codes: Value, meaning: Op, seen: set[Value], depth: int) -> None:
        """Nothing may change before the whole way is known to be open."""
        if codes in seen or (codes, _key(meaning)) in self._twins:
            return
        seen.add(codes)
        maker = codes.producer
        if codes.constant:
            dequantize(codes.weight, scheme_of(meaning))
        elif maker is None or depth > _LONGEST_WAY:
            raise ValueError("the codes come from outside")
        elif maker.type == "DynamicQuantizeLinear":
            if [codes, meaning.input(1), meaning.input(2)] != maker.outputs:
                raise ValueError("the codes are read with another scale")
        elif maker.type == "QuantizeLinear":
            if _key(maker) != _key(meaning):
                _line(maker), _line(meaning)
        else:
            # An axis with a scale for each index would move along with the codes.
            if meaning.input(1).constant:
                _line(meaning)
            for position in _moved(maker):
                self._check(maker.inputs[position], meaning, seen, depth + 1)

    def _twin(self, codes: Value, meaning: Op) -> Value:
        key = codes, _key(meaning)
        if key not in self._twins:
            maker = codes.producer
            if codes.constant or maker is None:
                self._twins[key] = dequantised(self._graph, codes, scheme_of(meaning))
                codes.scale = meaning.input(1)
            elif maker.type in ("QuantizeLinear", "DynamicQuantizeLinear"):
                self._twins[key] = self._unquantised(maker, meaning)
                self._release(codes, self._twins[key])
            else:
                self._add_twin(maker, meaning)
        return self._twins[key]

    def _add_twin(self, op: Op, meaning: Op) -> None:
        inputs = list(op.inputs)
        for position in _moved(op):
            inputs[position] = self._twin(inputs[position], meaning)
        if op.type == "Pad" and not op.input(2) and (padding := -_line(meaning)[0] * _line(meaning)[1]):
            inputs[2:3] = [floats(padding)]
        is_plain_lookup = list(op.output.consumers) == [meaning] and meaning.node.op_type == meaning.type
        if inputs[0].constant and not is_plain_lookup:
            inputs[0].is_late = True
        outputs = [Value(value.name) for value in op.outputs]
        for codes, twin in zip(op.outputs, outputs):
            twin.shape = codes.shape
        self._editor.insert([op.like(op.type, inputs, op.attributes, outputs)], after=op)
        for codes, twin in zip(op.outputs, outputs):
            self._twins[codes, _key(meaning)] = twin
            self._release(codes, twin)

    def _release(self, codes: Value, twin: Value) -> None:
        for reader in [op for op in codes.consumers if op.type in SHAPE_READERS]:
            self._editor.redirect(reader, codes, twin)

    def _unquantised(self, op: Op, meaning: Op) -> Value:
        self._graph.is_exact = False
        self._note_factors(op)
        write, result = OpWriter(op), op.input(0)
        if op.type == "QuantizeLinear":
            if (ceiling := _ceiling_above_zero(op)) and not self._is_never_negative(result):
                # A range that was measured does not end on a whole number, as ReLU6's does.
                is_clip = isclose(ceiling, round(ceiling), rel_tol=1e-5)
                result = (
                    write("Clip", result, 0.0, float(round(ceiling))) if is_clip else write("Relu", result)
                )
            if _key(op) != _key(meaning):
                (scale, zero), (new_scale, new_zero) = _line(op), _line(meaning)
                result = write("Add", write("Mul", result, new_scale / scale), (zero - new_zero) * new_scale)
        self._editor.insert(write.ops, after=op)
        for part in write.ops:
            infer_shape(part)
        return result

    def _is_never_negative(self, value: Value) -> bool:
        """An input of the model counts: its range is that of the data, and stands for no activation."""
        waiting, checks = [value], 0
        while waiting:
            current, checks = waiting.pop(), checks + 1
            op = current.producer
            if current.constant:
                if (current.scalar() or 0) <= 0:
                    return False
            elif op is None or current in self._never_negative or _makes_no_negatives(op):
                continue
            elif checks > _MOST_SIGN_CHECKS:
                return False
            elif op.type in MOVED_INPUTS:
                waiting += filter(None, op.inputs[MOVED_INPUTS[op.type]])
            elif op.type in _SIGN_KEEPERS:
                waiting += op.inputs[: 1 if op.type in REDUCTIONS else None]
            else:
                return False
        self._never_negative.add(value)
        return True

    def _note_factors(self, op: Op) -> None:
        for value in op.inputs[1:]:
            self._graph.activation_factors.update(value.constant.sources if value.constant else ())


def _moved(op: Op) -> Iterator[int]:
    """The positions of the inputs whose elements the operation only moves or picks."""
    if (
        op.domain
        or op.type not in MOVED_INPUTS
        or (op.type != "Split" and any(v.name for v in op.outputs[1:]))
    ):
        raise ValueError(f"{op.type} calculates with the codes")
    return (position for position in range(len(op.inputs))[MOVED_INPUTS[op.type]] if op.inputs[position])


def _line(op: Op) -> tuple[float, float]:
    """The one scale and the one zero point."""
    (scale,), (zero,) = op.input(1).numbers(), op.input(2).numbers() if op.input(2) else (0,)
    return float(scale), float(zero)


def _key(op: Op) -> Any:
    """Equal for operations that give codes the same meaning."""
    scale, zero = op.input(1), op.input(2)
    if scale.scalar() is not None and (not zero or zero.scalar() is not None):
        # As text, so that a scale that is not a number equals itself.
        return repr(_line(op))
    factors = [
        v.constant.sources if v.constant and v.constant.sources and not v.constant.history else v
        for v in (scale, zero)
    ]
    return *factors, op.attributes.get("axis", 1), op.attributes.get("block_size", 0)


def _ceiling_above_zero(op: Op) -> float | None:
    """The largest value that a QuantizeLinear lets through, if the smallest is 0."""
    if op.input(1).scalar() is None or (op.input(2) is not ABSENT and op.input(2).scalar() is None):
        return None
    stated = ONNX_DTYPES.get(op.attributes.get("output_dtype", 0), DTYPES["uint8"])
    dtype = op.input(2).weight.tensor.dtype if op.input(2) else stated
    scale, zero = _line(op)
    lowest = -(1 << dtype.bits - 1) if dtype.is_signed else 0
    return (
        scale * ((1 << dtype.bits) - 1) if dtype.is_integer and zero == lowest and 0 < scale < inf else None
    )


def _makes_no_negatives(op: Op) -> bool:
    if op.type == "Clip":
        floor = op.input(1).scalar() if op.input(1) else op.attributes.get("min")
        return floor is not None and floor >= 0
    return op.is_square or op.type in _NEVER_NEGATIVE

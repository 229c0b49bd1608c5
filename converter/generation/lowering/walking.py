"""Walks the float graph's bodies, applies the rules, and lowers If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from converter.generation.batching import batch_axis
from converter.generation.building import current, emit, new_body
from converter.generation.lowering import (
    attention,
    elementwise,
    indexing,
    recurrent,
    reductions,
    sequences,
    shapes,
    signals,
    vision,
    windows,
)
from converter.generation.lowering.call import Call, Numbers, Rule, Squeezed, as_array, as_numbers, numbers_of
from converter.generation.lowering.constants import Constants
from converter.generation.lowering.numbers import worked_out
from converter.generation.lowering.operands import require_operands
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import control, shaping
from converter.generation.program import Body, InvalidError, MixedBatchError, UnsupportedError, Var
from converter.generation.sizes import Sym, larger, negated
from converter.graph import ABSENT, MALFORMED, Op, Value
from converter.graph import Body as GraphBody

_FAMILIES = (
    attention,
    elementwise,
    indexing,
    recurrent,
    reductions,
    sequences,
    shapes,
    signals,
    vision,
    windows,
)
RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
CONTROL = ("If", "Loop", "Scan")
# Branches and loops are lowered more than once. This bounds the total, for each operation of the file.
_MOST_VISITS = 200
_ENDLESS = 2**31 - 2
# Stands for the outputs of an operation that was refused, so that the walk can find the next.
_REFUSED = object()


class Walk:
    """`problems` holds each operation that could not be lowered, with the cause."""

    def __init__(self, constants: Constants, names: Mapping[Op, str], size: int) -> None:
        self._constants, self._names = constants, names
        self._visits_left = _MOST_VISITS * (size + 1)
        self._is_on_trial = False
        self.values: dict[Value, Any] = {ABSENT: None}
        self.problems: dict[Op, str] = {}

    def results(self, body: GraphBody, start: int = 0) -> list[Any]:
        for position, op in enumerate(body.ops[start:], start):
            if op in self.problems or any(self.values.get(value) is _REFUSED for value in op.inputs):
                self.values |= dict.fromkeys(op.outputs, _REFUSED)
                continue
            try:
                if op.type != "If":
                    self._keep(op, self._outputs(op))
                elif (ending := self._branch(op, partial(self.results, body, position + 1))) is not None:
                    return ending
            except MALFORMED as error:
                if self._is_on_trial and isinstance(error, InvalidError):
                    raise
                is_ours = isinstance(error, UnsupportedError | InvalidError)
                if not self.problems or is_ours:
                    self.problems.setdefault(
                        op, str(error) if is_ours else "its inputs or attributes are malformed"
                    )
                self.values |= dict.fromkeys(op.outputs, _REFUSED)
        return [self._value(value) for value in body.outputs]

    def _keep(self, op: Op, results: Sequence[Any]) -> None:
        self.values.update(zip(op.outputs, results))

    def _value(self, value: Value, reader: Op | None = None) -> Any:
        return self._constants.lowered(value, self._outputs, reader) if value.constant else self.values[value]

    def _outputs(self, op: Op) -> list[Any]:
        self._visits_left -= 1
        if self._visits_left < 0:
            raise UnsupportedError("its branches and loops nest too deeply")
        call = Call(op, [self._value(value, op) for value in op.inputs])
        if op.type in CONTROL:
            return self._loop(call) if op.type == "Loop" else self._scan(call)
        require_operands(call)
        current().name = self._names.get(op, "")
        if not (result := worked_out(call) or _past_squeeze(call)):
            result = RULES[op.type](call)
            call.require_all_understood()
        return [result] if isinstance(result, Var | Numbers | Squeezed) else list(result)

    def _branch(self, op: Op, rest: Callable[[], list[Any]]) -> list[Any] | None:
        """Keeps the operation's outputs; or gives those of its whole body, if the `rest` had to go inside."""
        (condition,) = as_numbers(self._value(op.input(0)))
        arms = [op.bodies["then_branch"], op.bodies["else_branch"]]
        if not isinstance(condition, Sym):
            self._keep(op, self.results(arms[not condition]))
            return None

        def to_the_end(arm: GraphBody) -> list[Any]:
            self._keep(op, self.results(arm))
            return rest()

        # Where the arms differ in rank, what follows is another program for each.
        for lowered in (self.results, to_the_end):
            tried = {arm: body for arm in arms if (body := self._attempt(partial(lowered, arm)))}
            if len(tried) < 2:
                # As a rule the file fails on the other path too, but a runtime may be more lenient.
                arm = next(iter(tried), arms[0])
                control.fail_if(negated(condition) if arm is arms[0] else condition)
                self._keep(op, self.results(arm))
                return None
            first, second = tried.values()
            with suppress(UnsupportedError):
                pairs = list(zip(first.results, second.results, strict=True))
                types = [control.common_type(one.type, other.type) for one, other in pairs]
                if any(batch_axis(one.shape) != batch_axis(other.shape) for one, other in pairs):
                    raise MixedBatchError
                outputs = list(control.branch(condition, [first, second], types))
                if lowered is to_the_end:
                    return outputs
                self._keep(op, outputs)
                return None
        raise UnsupportedError("the rank of a result depends on the branch taken")

    def _attempt(self, lower: Callable[[], list[Any]]) -> Body | None:
        was_on_trial, self._is_on_trial = self._is_on_trial, True
        problems = dict(self.problems)
        try:
            with new_body() as body:
                body.results = list(map(_as_variable, lower()))
            return body
        except InvalidError:
            self.problems = problems
            return None
        finally:
            self._is_on_trial = was_on_trial

    def _step(self, body: GraphBody, inputs: Sequence[Any]) -> list[Any]:
        self.values.update(zip(body.inputs, inputs, strict=True))
        return self.results(body)

    def _loop(self, call: Call) -> list[Any]:
        body, count, starts = call.op.bodies["body"], call.number(0), call.number(1)
        state = list(map(_as_variable, call.inputs[2:]))
        count = None if count is None or (isinstance(count, int) and count >= _ENDLESS) else larger(count, 0)

        def step(index: Sym, now: Sequence[Var]) -> control.Step:
            counters = zip((index, True), ("int64", "bool"), body.inputs)
            given = [numbers_of(number, dtype, [1] * (value.rank or 0)) for number, dtype, value in counters]
            goes_on, *results = self._step(body, [*given, *now])
            (goes_on,) = [True] if starts is None else as_numbers(goes_on)
            ends = list(map(_as_variable, results))
            return control.Step(None if goes_on is True else goes_on, ends[: len(state)], ends[len(state) :])

        last, collected = control.loop(count, None if starts is True else starts, state, step)
        return [*last, *collected]

    def _scan(self, call: Call) -> list[Any]:
        if call.op.opset < 9:
            raise UnsupportedError("the form from before opset 9 cannot be written")
        arrays, scanned = call.arrays(), call.required("num_scan_inputs")
        if not 0 < scanned <= len(arrays):
            raise InvalidError(f"it has not {scanned} inputs to scan")
        state, inputs = arrays[: len(arrays) - scanned], arrays[len(arrays) - scanned :]
        axes = [ar.along(x, axis) for x, axis in zip(inputs, call.get("scan_input_axes") or [0] * scanned)]
        backwards = call.get("scan_input_directions") or [0] * scanned
        inputs = [shaping.flip(x, [axis] * bool(flips)) for x, axis, flips in zip(inputs, axes, backwards)]

        def step(index: Sym, now: Sequence[Var]) -> control.Step:
            parts = [shaping.select(x, axis, index) for x, axis in zip(inputs, axes)]
            ends = list(map(as_array, self._step(call.op.bodies["body"], [*now, *parts])))
            return control.Step(None, ends[: len(state)], ends[len(state) :])

        last, collected = control.loop(inputs[0].shape[axes[0]], None, state, step)
        places, reverses = (
            call.get(f"scan_output_{name}") or [0] * len(collected) for name in ("axes", "directions")
        )
        results = zip(collected, places, reverses)
        return [
            *last,
            *(shaping.move_axis(shaping.flip(x, [0] * bool(flips)), 0, axis) for x, axis, flips in results),
        ]


def _as_variable(value: Any) -> Var:
    if value is _REFUSED:
        raise ValueError("a problem has been recorded")
    if type(value) is tuple:
        return control.listed(value)
    return value if isinstance(value, Var) else as_array(value)


def as_result(value: Any) -> Any:
    """What the model returns for it."""
    if isinstance(value, Squeezed):
        x = value.array
        return emit("squeeze_all", x.type._replace(shape=as_array(value).shape), x=x)
    return _as_variable(value)


def _past_squeeze(call: Call) -> Squeezed | None:
    """An elementwise operation with single numbers does not mind which axes are gone."""
    squeezed = [value for value in call.inputs if isinstance(value, Squeezed)]
    others = [value for value in call.inputs if value is not None and not isinstance(value, Squeezed)]
    if call.type not in elementwise.RULES or len({value.array.shape for value in squeezed}) != 1:
        return None
    if any(value.rank for value in others):
        return None
    inputs = [value.array if isinstance(value, Squeezed) else value for value in call.inputs]
    result = elementwise.RULES[call.type](Call(call.op, inputs))
    return Squeezed(result) if isinstance(result, Var) else None

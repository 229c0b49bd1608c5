"""How many inputs an operation must have, for the rules that take them all and not by position."""

from __future__ import annotations

from converter.generation.lowering.call import Call
from converter.generation.program import InvalidError
from converter.text import counted

# None stands for one or more.
_COUNTS: dict[str, int | None] = {
    **dict.fromkeys(["Sum", "Mean", "Min", "Max", "Concat"]),
    **dict.fromkeys(["Sqrt", "Reciprocal", "Neg", "Abs", "Floor", "Ceil", "Not"], 1),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Mod", "Pow", "And", "Or", "Xor", "CastLike", "Gather"], 2),
    **dict.fromkeys(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], 2),
    **dict.fromkeys(["BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"], 2),
    **dict.fromkeys(["Where", "Range"], 3),
}


def require_operands(call: Call) -> None:
    """An operation that is not in the table may lack any input but its first."""
    if call.type in _COUNTS and len(call.inputs) != (_COUNTS[call.type] or len(call.inputs) or 1):
        raise InvalidError(f"it has {counted(len(call.inputs), 'input')}")
    if any(value is None for value in call.inputs[: None if call.type in _COUNTS else 1]):
        raise InvalidError("an input is missing")

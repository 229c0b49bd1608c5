"""Which constants are parameters: those that were learned, and that a gradient can reach."""

from __future__ import annotations

from converter.generation.program import Body, Var, variables
from converter.layers.names import own_name

_FLAT = ("fixed", "floor", "ceil", "round", "sign")
_VIEWS = (
    "reshape",
    "transpose",
    "unsqueeze",
    "squeeze",
    "flatten",
    "unflatten",
    "slice",
    "select",
    "broadcast",
)
_STARTS = {"mul": "ones", "div": "ones", "pow": "ones", "add": "zeros", "sub": "zeros"}


def starts_of_parameters(program: Body) -> dict[Var, str]:
    """Each with the values that an untrained model gives it: "zeros", "ones" or "normal"."""
    reached = dict.fromkeys(variables(program.results), "normal")
    nodes = list(program.all_nodes())
    # What counts positions and ends in a sine is a table of frequencies.
    positional = {node.output for node in nodes if node.op == "arange"}
    for node in nodes:
        arrays = [var for var in node.operands if not var.constant]
        is_count = node.op == "cast" and not node["x"].is_float
        if (
            is_count
            or node.output.kind == "number"
            or (arrays and node.op != "layer" and positional.issuperset(arrays))
        ):
            positional.update(node.outputs)
    for node in reversed(nodes):
        starts = [
            reached[var] for var in node.outputs if var in reached and var.is_float and var.kind != "number"
        ]
        if starts and node.op not in _FLAT and not (node.op in ("sin", "cos") and node["x"] in positional):
            start = starts[0] if node.op in _VIEWS else _STARTS.get(node.op, "normal")
            for var in variables([node.operands, *(body.results for body in node.bodies)]):
                reached.setdefault(var, start)
    statistics = _input_statistics(program)
    return {var: start for var, start in reached.items() if var.is_trainable and var not in statistics}


def _input_statistics(program: Body) -> set[Var]:
    """What is subtracted from an input before any layer, and what then scales it."""
    raw, centred, found = set(program.inputs), set[Var](), set[Var]()
    for node in program.nodes:
        x, y = node.args.get("x"), node.args.get("y")
        is_fixed = isinstance(y, Var) and y.constant is not None and own_name(y.name) is None
        if x in raw and (node.op in (*_VIEWS, "cast") or (node.op in _STARTS and not isinstance(y, Var))):
            raw.add(node.output)
        elif is_fixed and ((x in raw and node.op == "sub") or (x in centred and node.op in ("mul", "div"))):
            centred.update(node.outputs if node.op == "sub" else ())
            found.update(variables(y))
    return found

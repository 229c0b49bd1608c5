"""Which constants are parameters: those that were learned, and that a gradient can reach."""

from __future__ import annotations

from converter.generation.program import Body, Var, variables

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
        arrays = [var for var in node.operands if var.kind == "array" and not var.constant]
        is_count = node.op == "cast" and not node["x"].is_float
        if is_count or (arrays and node.op != "layer" and positional.issuperset(arrays)):
            positional.update(node.outputs)
    for node in reversed(nodes):
        starts = [
            reached[var] for var in node.outputs if var in reached and var.is_float and var.kind != "number"
        ]
        if starts and node.op not in _FLAT and not (node.op in ("sin", "cos") and node["x"] in positional):
            start = starts[0] if node.op in _VIEWS else _STARTS.get(node.op, "normal")
            for var in variables([node.operands, *(body.results for body in node.bodies)]):
                reached.setdefault(var, start)
    return {var: start for var, start in reached.items() if var.is_trainable}

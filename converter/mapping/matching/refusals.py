"""Says why there is no match, and what would settle it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from converter.mapping.matching.bits import lowest, mask_of, members, union
from converter.mapping.matching.config_text import layer_line, tie_message
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.search import Solution
from converter.mapping.matching.sources import Source
from converter.text import listed

UNUSED = "the target has no place for these ONNX weights"
UNFILLED = "nothing in the ONNX model fills these slots of the target"
_IF_TIED = "\n    If one is tied to an embedding, save the template with that weight under one name only."
_IN_BRANCHES = (
    "\n    The model has subgraphs, such as the branches of an If. `inspect --layers` lists their layers;"
    "\n    leave out those that you do not port, as in `layers: {Conv#0: {drop: true}}` or with `drop` rules."
)
_MOST_LINES = 30


def listing(heading: str, lines: Sequence[str]) -> str:
    more = [f"... and {len(lines) - _MOST_LINES:,} more"] if len(lines) > _MOST_LINES else []
    return "\n    ".join([f"{heading}:", *lines[:_MOST_LINES], *more])


def counts_agree(problem: Problem, allowed: Sequence[int]) -> bool:
    required = [mask for source, mask in zip(problem.sources, allowed) if not source.optional]
    places = len(problem.destinations)
    all_are_reachable = union(set(allowed)).bit_count() == places
    return all(required) and all_are_reachable and len(required) <= places <= len(allowed)


def leftovers(problem: Problem, allowed: Sequence[int], sure: Mapping[int, int]) -> Iterator[str]:
    """Place what can be placed, in order, and list the rest of both sides."""
    free = (1 << len(problem.destinations)) - 1 & ~mask_of(sure.values())
    unused, homeless_biases = [], []
    for source in sorted(
        problem.sources, key=lambda source: (source.optional, allowed[source.index].bit_count())
    ):
        choices = 1 << sure[source.index] if source.index in sure else allowed[source.index] & free
        free &= ~(choices & -choices)
        if not choices and not source.optional:
            unused.append(f"{source}{_why_nowhere(problem, source, allowed)}")
        elif choices and all(
            problem.owes_norm(source, problem.destinations[index]) for index in members(choices)
        ):
            homeless_biases.append(f"the bias of {source}")
    unfilled = [str(problem.destinations[index]) for index in members(free)]
    if unused or (homeless_biases and not unfilled):
        in_branches = any(not source.layer.top_level for source in problem.sources)
        yield listing(UNUSED, unused or homeless_biases) + (_IN_BRANCHES if in_branches else "")
    if unfilled:
        may_be_tied = not (unused or problem.target.modules) and any(
            problem.has_a_tables_shape(problem.destinations[index]) for index in members(free)
        )
        yield listing(UNFILLED, unfilled) + (_IF_TIED if may_be_tied else "")
    if not (unused or unfilled or homeless_biases):
        yield "the layers fit one by one, but not all together; name some under `layers` in a config"


def _why_nowhere(problem: Problem, source: Source, allowed: Sequence[int]) -> str:
    if not source.options:
        try:
            problem.layout.parameters(source.layer, None)
        except ValueError as error:
            return f": {error}"
    if not problem.fits[source.index]:
        return _other_group_count(problem, source)
    if source.use in problem.fused_orders and not allowed[source.index]:
        order = problem.fused_orders[source.use]
        rows = f"in the order {', '.join(order)}" if order else "interleaved, or cannot be traced"
        return f": its rows are {rows}; if your layer's are too, name it under `layers` in a config"
    return ""


def _other_group_count(problem: Problem, source: Source) -> str:
    """Names a conv of the target that would fit but for its number of groups."""
    ours = source.layer.attributes.get("group")
    if not ours:
        return ""
    for destination in problem.destinations:
        theirs = destination.stated.get("group")
        weight = destination.slots.get("weight")
        if not (theirs and weight) or theirs == ours:
            continue
        if prod(weight.shape) * theirs == source.layer.tensors["weight"].tensor.size * ours:
            return f": the group count is {ours} in the ONNX model but {theirs} in {destination.path!r}"
    return ""


def ties(problem: Problem, solution: Solution) -> Iterator[str]:
    rivals: dict[int, set[int | None]] = {}
    options: dict[int, int] = {}
    for at, index, matters in solution.possible:
        rivals.setdefault(index, set()).add(at if matters else None)
        options[at] = options.get(at, 0) | 1 << index
    tied = mask_of(index for index, sources in rivals.items() if len(sources) > 1)
    choice = {at: index for at, index, _ in solution.chosen if tied >> index & 1}
    if choice:
        yield _tie(problem, choice, options)


def open_choices(problem: Problem, allowed: Sequence[int]) -> Iterator[str]:
    choice, free = {}, -1
    for source in problem.sources:
        choices = allowed[source.index] & free
        if choices and allowed[source.index].bit_count() > 1 and not source.optional:
            choice[source.index] = lowest(choices)
            free &= ~(choices & -choices)
    yield _tie(problem, choice, dict(enumerate(allowed)))


def _tie(problem: Problem, choice: Mapping[int, int], options: Mapping[int, int]) -> str:
    settings: dict[str, dict[str, str]] = {}
    comments: dict[str, str] = {}
    for at, index in sorted(choice.items()):
        source = problem.sources[at]
        key = "batchnorm" if source.folded_into else "name"
        settings.setdefault(source.label, {})[key] = problem.destinations[index].label
        others = listed(problem.named(options[at] & ~(1 << index)), 4)
        comments.setdefault(source.label, source.use.layer.name + (f"; or {others}" if others else ""))
    return tie_message([layer_line(label, setting, comments[label]) for label, setting in settings.items()])

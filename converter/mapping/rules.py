"""Applies a config's rules. The first that matches a name wins, and none sees another's output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from converter.mapping.config import Config, Rule
from converter.mapping.config.model import MAX_STEPS, ConfigOp, depth_of
from converter.mapping.config.scope import MOST_SUGGESTIONS, Scope
from converter.mapping.patterns import REGEX_PREFIX, Pattern
from converter.mapping.plan import Plan
from converter.tensor import Entry, steps
from converter.text import listed, suggestion


class RuleIndex:
    """Finds a name's rule by its literal prefix, so that many rules cost no more than a few."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._by_prefix: dict[str, list[tuple[int, int, Pattern]]] = {}
        for number, rule in enumerate(rules):
            for position, pattern in enumerate(rule.sources):
                self._by_prefix.setdefault(pattern.prefix, []).append((number, position, pattern))
        self._lengths = sorted({len(prefix) for prefix in self._by_prefix})

    def first(self, name: str) -> tuple[int, int, dict[str, str]] | None:
        """The rule's number, which of its patterns matched, and the captures."""
        lists = [found for n in self._lengths if n <= len(name) and (found := self._by_prefix.get(name[:n]))]
        candidates = lists[0] if len(lists) == 1 else sorted(chain(*lists))
        for number, position, pattern in candidates:
            if (captures := pattern.match(name)) is not None:
                return number, position, captures
        return None


class _Group:
    """The names that one rule takes together: a single name, or the parts of a concat."""

    def __init__(self, rule: Rule, captures: dict[str, str]) -> None:
        self.rule = rule
        self.captures = captures
        self.names: dict[int, str] = {}


def apply_rules(plan: Plan, config: Config, scope: Scope, problems: list[str]) -> Plan:
    if not config.rules and config.unmatched == "keep":
        return plan
    plan = plan.copy()
    before, plan.entries = plan.entries, {}
    origins: dict[str, tuple[str, Rule | None]] = {}
    unmatched = []

    def emit(name: str, entry: Entry, origin: str, rule: Rule | None) -> None:
        if name in origins:
            other, other_rule = origins[name]
            where = (rule or other_rule or config).where
            problems.append(f"{where}: {origin!r} and {other!r} would both be written as {name!r}")
        origins[name] = origin, rule
        plan.entries[name] = entry

    for item in _group(before, config.rules, problems):
        if isinstance(item, str):
            unmatched.append(item)
            if config.unmatched == "drop":
                plan.left_out |= dict.fromkeys(before[item].sources, "matched by no rule")
            else:
                emit(item, before[item], item, None)
        elif item.rule.drop:
            for name in item.names.values():
                plan.left_out |= dict.fromkeys(before[name].sources, "dropped by a rule")
        else:
            origin = next(iter(item.names.values()))
            try:
                for name, entry in _outputs(item, before, scope):
                    emit(name, entry, origin, item.rule)
            except ValueError as error:
                problems.append(f"{item.rule.where}: {origin!r} {list(before[origin].tensor.shape)}: {error}")
    if unmatched and config.unmatched == "error":
        problems.append(
            f"{config.where}: `unmatched` is `error`, and no rule matches {listed(unmatched, 20)}"
        )
    return plan


def _group(entries: Mapping[str, Entry], rules: Sequence[Rule], problems: list[str]) -> list[str | _Group]:
    index = RuleIndex(rules)
    items: list[str | _Group] = []
    joins: dict[tuple[int, frozenset[tuple[str, str]]], _Group] = {}
    used = set()
    for name in entries:
        found = index.first(name)
        if found is None:
            items.append(name)
            continue
        number, position, captures = found
        rule = rules[number]
        joined = rule.concat_axis is not None
        used.add((number, 0 if joined else position))
        group = _Group(rule, captures)
        if joined:
            group = joins.setdefault((number, frozenset(captures.items())), group)
        if not group.names:
            items.append(group)
        if (other := group.names.setdefault(position, name)) != name:
            problems.append(f"{rule.where}: {other!r} and {name!r} both want the same place in the concat")
    dead = [
        (rule, pattern)
        for number, rule in enumerate(rules)
        for position, pattern in enumerate(rule.sources if rule.concat_axis is None else rule.sources[:1])
        if not rule.optional and (number, position) not in used
    ]
    for count, (rule, pattern) in enumerate(dead):
        hint = _why_dead(pattern, entries, index, rules) if count < MOST_SUGGESTIONS else ""
        problems.append(f"{rule.where}: {pattern.text!r} matches nothing{hint}")
    return items


def _why_dead(pattern: Pattern, names: Mapping[str, Entry], index: RuleIndex, rules: Sequence[Rule]) -> str:
    for name in names:
        if pattern.match(name) is not None and (winner := index.first(name)):
            return f" that is left: {name!r} is taken by the rule at {rules[winner[0]].where}"
    if "*" in pattern.prefix:
        return "; `*` is no wildcard here: use {x} for one segment, or {x:**} for anything"
    if pattern.text.startswith(REGEX_PREFIX):
        return suggestion(pattern.text, names)
    return suggestion(pattern.fill(dict.fromkeys(pattern.captures, "0")), names)


def _outputs(group: _Group, entries: Mapping[str, Entry], scope: Scope) -> Iterator[tuple[str, Entry]]:
    rule = group.rule
    first = next(iter(group.names.values()))
    results = [entries[first]]
    if depth_of(rule.steps) > MAX_STEPS:
        raise ValueError(f"the rule is past the limit of {MAX_STEPS} ops")
    if rule.concat_axis is not None:
        if missing := [pattern.text for at, pattern in enumerate(rule.sources) if at not in group.names]:
            raise ValueError(f"the concat finds no partner for it in {listed(missing)}")
        parts = [entries[name] for _, name in sorted(group.names.items())]
        results = [steps.concat(parts, rule.concat_axis)]
    if rule.split_axis is not None:
        results = steps.split(results[0], rule.split_axis, rule.split_sizes or len(rule.targets))
    scope.captures = group.captures
    for step in rule.steps:
        results = [_applied(step, entry, scope) for entry in results]
    names = [target.fill(group.captures) for target in rule.targets] or [first]
    if "" in names:
        raise ValueError("its new name would be empty")
    return zip(names, results)


def _applied(step: ConfigOp, entry: Entry, scope: Scope) -> Entry:
    """A report shows every op of a rule, even one that undoes the step before it."""
    start = entry._replace(history=())
    result = step.applied(start, scope)
    if not step.words_itself:
        result = steps.worded(result, step.label, start)
    return result._replace(history=(*entry.history, *result.history))

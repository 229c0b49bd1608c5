"""The numbers that differ between a block's instances become its arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from converter.generation.source.blocks import Block, Instance, Series
from converter.generation.source.naming import Namespace
from converter.generation.source.statements import Routine, Statement

# These count the same kind of thing, so one may stand for another that equals it or is a multiple of it.
_WIDTHS = (
    "channels",
    "in_channels",
    "out_channels",
    "features",
    "in_features",
    "out_features",
    "hidden_size",
)
_ALSO_WIDTHS = ("shape", "sizes", "groups")
_RENAMED = {"shape": "size", "sizes": "size", "x": "constant", "y": "constant", "value": "constant"}


class Argument(NamedTuple):
    """`times` the argument of that name."""

    name: str
    times: int = 1


class Signature:
    """Of one block, or of the model.

    Attributes:
        values: by argument, its value in each instance.
        literals: for each statement of the first instance, its literals' values or Arguments.
    """

    def __init__(self, routines: Sequence[Routine], known: dict[Block, Signature], names: Namespace) -> None:
        self._known, self.values = known, dict[str, tuple[Any, ...]]()
        rows = list(zip(*(routine.all_statements() for routine in routines)))
        columns = [self._columns(row) for row in rows]
        varying = [column for each in columns for column in each if len(set(column[1])) > 1]
        arguments: dict[tuple[str, tuple[Any, ...]], Argument] = {}
        widths = {values: name for name, values in reversed(varying) if _family(name, values) == "width"}
        for name, values in sorted(varying, key=lambda column: column[0] not in _WIDTHS):
            family = _family(name, values)
            base, times = _smallest_part(values, widths) if family == "width" else (values, 1)
            if (family, base) not in arguments:
                own = name if base == values else widths[base]
                self.values[
                    chosen := names.fresh(_RENAMED.get(own.rstrip("0123456789"), own.rstrip("0123456789")))
                ] = base
                arguments[family, base] = Argument(chosen)
            arguments.setdefault((family, values), arguments[family, base]._replace(times=times))
        self.literals = {
            row[0]: [arguments.get((_family(name, values), values), values[0]) for name, values in each]
            for row, each in zip(rows, columns)
        }
        self._set_defaults()
        self.tabled = {row[0] for row in rows if not self._is_uniform(row)}
        self._numbers = {routine: at for at, routine in enumerate(routines)}

    def _set_defaults(self) -> None:
        """A setting that most instances share is a default. Those arguments come last."""
        self.defaults = {}
        for name, values in self.values.items():
            ((value, count),) = Counter(values).most_common(1)
            if (
                name.rstrip("0123456789") not in (*_WIDTHS, "size", "depth", "settings")
                and 2 * count >= len(values) > 2
            ):
                self.defaults[name] = value
        self.values = dict(sorted(self.values.items(), key=lambda item: item[0] in self.defaults))

    @cached_property
    def positional(self) -> int:
        """How many of the arguments are clear without their names."""
        return min(sum(name in _WIDTHS for name in self.values), 2)

    def of(self, instance: Instance) -> tuple[Any, ...]:
        return tuple(values[self._numbers[instance.routine]] for values in self.values.values())

    def _table(self, series: Any) -> tuple[tuple[Any, ...], ...]:
        return tuple(map(self._known[series.block].of, series.instances))

    def _is_uniform(self, row: Sequence[Statement]) -> bool:
        return not isinstance(row[0].member, Series) or all(len(set(self._table(s.member))) == 1 for s in row)

    def _columns(self, row: Sequence[Statement]) -> list[tuple[str, tuple[Any, ...]]]:
        """Each literal's name and values. A series has a count and its block's arguments, or one table."""
        member, members = row[0].member, list[Any](statement.member for statement in row)
        if not isinstance(member, Instance | Series):
            return [
                (each[0][0], tuple(value for _, value in each)) for each in zip(*(s.literals for s in row))
            ]
        inner = self._known[member.block]
        if isinstance(member, Instance):
            return list(zip(inner.values, zip(*map(inner.of, members))))
        if not self._is_uniform(row):
            return [("settings", tuple(map(self._table, members)))]
        depths = tuple(len(series.instances) for series in members)
        return [
            ("depth", depths),
            *zip(inner.values, zip(*(inner.of(series.instances[0]) for series in members))),
        ]


def _family(name: str, values: tuple[Any, ...]) -> str:
    name = name.rstrip("0123456789")
    is_width = name in (*_WIDTHS, *_ALSO_WIDTHS, "size") and all(
        type(value) is int and value > 0 for value in values
    )
    return "width" if is_width else f"{name} {type(values[0])}"


def _smallest_part(values: tuple[Any, ...], others: Any) -> tuple[tuple[Any, ...], int]:
    parts = (
        each for each in others if all(value == n * (values[0] // each[0]) for value, n in zip(values, each))
    )
    base = min(parts, key=lambda each: each[0])
    return base, values[0] // base[0]

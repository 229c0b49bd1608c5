"""Walks the user's model from site to site, and goes back to an open choice when nothing fits."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from converter.lockstep.cells import Cells
from converter.lockstep.choices import Choice, Choices
from converter.lockstep.filling import Pieces
from converter.lockstep.lookups import lookup_options
from converter.lockstep.products import product_options
from converter.lockstep.replay import ReplayError
from converter.lockstep.restarts import magnifies_rounding, restart
from converter.lockstep.sites import Family, Site, sites_of
from converter.lockstep.tape import Kind, Node, Role, Tape, feeding
from converter.lockstep.turn import Freedom, Option, Outcome, Stage, Turn
from converter.lockstep.vectors import guesses, vector_options

# Options tried without getting further, at each level of freedom.
MOST_TRIES = 400
_LEVELS = (Freedom.KERNELS, Freedom.VECTORS, Freedom.ALL)
_LAYER_OPTIONS = {Family.PRODUCT: product_options, Family.LOOKUP: lookup_options}


class Hooks(NamedTuple):
    """`agrees` judges an output, by its place. `allows` says whether the config permits the pieces.

    `retrace` runs the model again with what has been found. `describe` puts a failure into words, while
    the search still stands there.
    """

    agrees: Callable[[str], bool]
    allows: Callable[[Pieces], bool]
    retrace: Callable[[], Tape]
    describe: Callable[[Turn | str, Sequence[Choice]], list[str]]
    progress: Callable[[int, int], object]


class Stuck(Exception):
    """`problems` describe the furthest point that the search came to, which is the stop `number`.

    Unless the steps before it magnify rounding, that point `is_certain`: the models do part there.
    """

    def __init__(
        self, number: int, problems: list[str], is_cut_short: bool, is_certain: bool = False
    ) -> None:
        super().__init__(*problems)
        self.number, self.problems, self.is_cut_short = number, problems, is_cut_short
        self.is_certain = is_certain


class Search:
    """`places` are the outputs that must agree. Sites that feed none of them are passed over.

    `hurdle` is the stop at which the models are certain to part, if only by a little.
    """

    def __init__(
        self, stage: Stage, cells: Cells, places: Sequence[str], hooks: Hooks, hurdle: float = math.inf
    ) -> None:
        self._hurdle, self._is_certain = hurdle, False
        self.choices = Choices(stage)
        self._stage, self._cells, self._places, self._hooks = stage, cells, places, hooks
        self._tape = stage.replay.tape
        self._stops = self._list_stops()
        self._freedom: dict[int, Freedom] = {}
        self._learned: dict[Hashable, tuple[Hashable, Freedom]] = {}
        self._furthest, self._level, self._tries = -1, 0, 0
        self._problems: list[str] = []
        self._suspects: set[int] = set()
        self._tail: set[Node] = set()
        self._earliest_changed = 0
        self._is_cut_short = False

    def run(self) -> None:
        """Raises Stuck."""
        number = 0
        while number < len(self._stops):
            self._hooks.progress(max(number, self._furthest), len(self._stops))
            stop = self._stops[number]
            node = self._node_of(stop)
            self._stage.replay.move_to(node)
            if isinstance(stop, Node):
                self._follow(stop)
            elif isinstance(stop, str):
                if not self._agrees(stop):
                    self._tail = self._tail or self.choices.tail_to_blame(node)
                    number = self._retreat(number, stop, self.choices.open_at(node.inputs))
            elif self._stage.filling.free(stop.weight):
                choice = self._begin(stop, number)
                if not self._advance(choice):
                    number = self._retreat(number, choice, self.choices.conflicts(choice))
            number += 1

    def _node_of(self, stop: Site | Node | str) -> Node:
        if isinstance(stop, Node):
            return stop
        node = stop.node if isinstance(stop, Site) else self._tape.outputs[stop].node
        assert node is not None
        return node

    def _list_stops(self) -> list[Site | Node | str]:
        nodes, outputs = self._tape.nodes, self._tape.outputs
        guards = [node for node in nodes if node.kind is Kind.GUARD]
        ends = [*(outputs[place] for place in self._places), *(var for node in guards for var in node.inputs)]
        needed = {var.node for var in feeding(ends)}
        stops: list[Site | Node | str] = []
        for node in nodes:
            if node.kind is Kind.GUARD:
                stops += [node] if node.inputs[0].role is Role.ACTIVATION else []
            elif node in needed:
                stops += sites_of(node)
        return [*stops, *self._places]

    def _agrees(self, place: str) -> bool:
        try:
            return self._hooks.agrees(place)
        except ReplayError:
            return False

    def _follow(self, guard: Node) -> None:
        """With other weights, the model's code may go another way from here."""
        replay = self._stage.replay
        try:
            if guard.origin(replay.array(guard.inputs[0])):
                return
        except ReplayError:
            return
        self._tries += 1
        self._tape.continue_as(self._hooks.retrace(), guard.index)
        self._stops = self._list_stops()

    def _begin(self, site: Site, number: int) -> Choice:
        freedom = self._freedom.get(number, Freedom.NONE)
        if restart(turn := Turn(self._stage, site, number, freedom)):
            turn = Turn(self._stage, site, number, freedom)
        choice = Choice(
            turn, self.choices.open_at(var for var in site.node.inputs if var.role is Role.ACTIVATION)
        )
        turn.follows_a_guess = choice.follows_a_guess()
        # A huge scale, taken back by the next kernel, would make any activation pass for a ReLU.
        turn.may_rescale = not any(earlier.outcome.is_far_fetched for earlier in choice.before)
        if learned := self._learned.get(_signature(turn)):
            own = turn.freedom
            turn.freedom |= learned[1]
            first = [option for option in self._options(turn) if option.key == learned[0]]
            choice.freedom = turn.freedom
            turn.freedom = own
            choice.options = chain(
                first, (option for option in self._options(turn) if option.key != learned[0])
            )
        else:
            choice.options = self._options(turn)
        return choice

    def _options(self, turn: Turn) -> Iterator[Option]:
        family, filling = turn.site.family, self._stage.filling
        cells = list(self._cells.options(turn))
        yield from cells
        # An operation that is a whole recurrent layer has no other way to take the weights.
        if cells and (not turn.freedom or family is Family.OTHER):
            return
        is_layer = family in _LAYER_OPTIONS
        yield from _LAYER_OPTIONS.get(family, vector_options)(turn)
        if filling.may_keep(turn.free):
            keys = [var.key for var in turn.free]
            yield Option(
                "kept", lambda: Outcome({key: filling.kept(key) for key in keys}, "kept", is_blind=is_layer)
            )
        if Freedom.VECTORS in turn.freedom and not turn.follows_a_guess:
            # The same weight in another kind of operation, as a depthwise conv is in shifted products.
            others = [
                site for site in turn.nearby if site.family is not family and (is_layer or site.node.is_layer)
            ]
            for option in guesses(turn, others, "crossed"):
                yield option.marked(is_blind=True)

    def _advance(self, choice: Choice) -> bool:
        """Settles on the choice's next option that works."""
        self._stage.replay.move_to(choice.turn.site.node)
        while self._tries < MOST_TRIES:
            try:
                option = next(choice.options, None)
            except ReplayError:
                return False
            if option is None:
                return False
            try:
                outcome = option.attempt()
            except (ReplayError, ValueError):
                outcome = None
            choice.attempts += 1
            if outcome and self._hooks.allows(outcome.pieces):
                self._tries += choice.turn.number <= self._furthest and choice.attempts > 1
                for closed in self.choices.push(choice, option.key, outcome):
                    if closed.attempts > 1:
                        self._learned[_signature(closed.turn)] = closed.key, closed.freedom
                return True
        self._is_cut_short = True
        return False

    def _retreat(self, number: int, failed: Choice | str, conflicts: set[Choice]) -> int:
        """Changes the latest choice that the failure may be due to. Gives the last stop that stands."""
        conflicts = self._within_tail(conflicts)
        is_after_guess = any(choice.outcome.is_blind for choice in conflicts)
        if number > self._furthest and not (is_after_guess and self._problems):
            self._furthest, self._level, self._tries, self._is_cut_short = number, 0, 0, False
            turn = failed.turn if isinstance(failed, Choice) else failed
            if not (self._problems and self.choices.rest_on_a_guess):
                self._problems = self._hooks.describe(turn, sorted(conflicts, key=_number))
                ends = self._node_of(self._stops[number]).inputs
                self._is_certain = not magnifies_rounding(self._stage, ends)
            self.choices.clear_of_blame(None if isinstance(failed, str) else failed)
            if isinstance(failed, Choice):
                conflicts = self._within_tail(self.choices.conflicts(failed))
            self._suspects, self._earliest_changed = {number}, number
        if number == self._furthest:
            self._suspects |= set(map(_number, conflicts))
        while conflicts and self._tries < MOST_TRIES:
            latest = max(conflicts, key=_number)
            self.choices.pop_to(latest.turn.number, self._tape.nodes)
            self._earliest_changed = min(self._earliest_changed, latest.turn.number)
            latest.blamed |= conflicts - {latest}
            if self._advance(latest):
                return latest.turn.number
            conflicts, number = self._within_tail(self.choices.conflicts(latest)), latest.turn.number
        if self._level == len(_LEVELS) or self._furthest >= self._hurdle:
            raise Stuck(self._furthest, self._problems, self._is_cut_short, self._is_certain)
        for suspect in self._suspects:
            self._freedom[suspect] = _LEVELS[self._level]
        self._freedom[self._furthest] |= Freedom.KERNELS
        self._level, self._tries = self._level + 1, 0
        start = min(number, self._earliest_changed, *self._suspects)
        self.choices.pop_to(start, self._tape.nodes)
        return start - 1

    def _within_tail(self, choices: set[Choice]) -> set[Choice]:
        return {choice for choice in choices if not self._tail or choice.turn.site.node in self._tail}


def _number(choice: Choice) -> int:
    return choice.turn.number


def _signature(turn: Turn) -> Hashable:
    """What the same site of every repeated block has in common."""
    return re.sub(r"\d+", "", turn.key), turn.site.weight.shape, turn.site.node.name

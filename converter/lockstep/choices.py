"""The choices made so far, and which of them a value still leaves in doubt."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from converter.lockstep.replay import pending
from converter.lockstep.tape import Node, Role, Var, upstream
from converter.lockstep.turn import Option, Outcome, Stage, Turn
from converter.proof.drift import differs, in_order_of

# Where no layer ever confirms them, only the latest choices stay open.
_MOST_OPEN = 96


class Choice:
    """`before` are the open choices that its input depends on, and `blamed` those of later failures.

    `closed_at` is the node at which a layer confirmed it.
    """

    options: Iterator[Option]
    key: Hashable
    outcome: Outcome

    def __init__(self, turn: Turn, before: set[Choice]) -> None:
        self.turn = turn
        self.freedom = turn.freedom
        self.before = before
        self.blamed: set[Choice] = set()
        self.attempts = 0
        self.closed_at: int | None = None
        self.closes: list[Choice] = []

    def follows_a_guess(self) -> bool:
        return any(choice.outcome.is_blind for choice in self.before)


def _joined(choice: Choice) -> list[Choice]:
    """The open choices before it whose rivals all lead to it too."""
    claims = {claim for earlier in choice.before for claim in earlier.outcome.claims}
    return [c for c in choice.before if len(c.turn.rivals) < 2 or c.turn.rivals <= claims]


class Choices:
    def __init__(self, stage: Stage) -> None:
        self.made: list[Choice] = []
        self._stage = stage
        self._by_turn: dict[Turn, Choice] = {}
        self._by_node: dict[Node, list[Choice]] = {}
        self._open: dict[Var, frozenset[Choice]] = {}
        self._cleared: set[int] = set()

    def conflicts(self, choice: Choice) -> set[Choice]:
        """The choices that may be the cause if this one has no option left."""
        blockers = {self._by_turn[turn] for turn in choice.turn.blockers if turn in self._by_turn}
        suspects = {earlier for earlier in choice.before if earlier.turn.number not in self._cleared}
        return suspects | choice.blamed | blockers

    def clear_of_blame(self, failed: Choice | None) -> None:
        """Spares the choices that reach the failed site only through values known to be the ONNX model's.

        Those among rivals stay in doubt until a layer has joined them.
        """
        self._cleared = set()
        if failed is None:
            return
        firm = {choice.turn.site.data[0] for choice in self.made if choice.outcome.is_firm}
        joined: set[Choice] = set()
        if failed.turn.has_firm_input:
            firm.update(failed.turn.site.data)
            joined.update(_joined(failed))

        def is_doubtful(var: Var) -> bool:
            return var.role is Role.ACTIVATION and var not in firm

        doubtful = {
            var.node for var in upstream(failed.turn.site.node.inputs, is_doubtful) if is_doubtful(var)
        }
        self._cleared = {
            choice.turn.number
            for choice in self.made
            if choice.turn.site.node not in doubtful and (choice.closed_at is not None or choice in joined)
        }

    @property
    def rest_on_a_guess(self) -> bool:
        return any(choice.outcome.is_blind and choice.closed_at is None for choice in self.made)

    def open_at(self, values: Iterable[Var]) -> set[Choice]:
        found: set[Choice] = set()
        for var in values:
            for node in pending(var, lambda v: v in self._open or v.role is not Role.ACTIVATION):
                self._open.update(dict.fromkeys(node.outputs, self._open_after(node)))
            found |= self._open.get(var, frozenset())
        return {choice for choice in found if choice.closed_at is None}

    def tail_to_blame(self, output: Node) -> set[Node]:
        """The nodes from the last layer on, if the file's only output comes from that layer alone, and the
        layer gave its node's output in every element. Empty if earlier choices may be to blame.
        """
        stage = self._stage
        behind = upstream(output.inputs, lambda var: not (var.node and var.node.is_layer))
        tail = {var.node for var in behind if var.node}
        layers = [node for node in tail if node.is_layer]
        if len(stage.probe.outputs) != 1 or len(layers) != 1 or len(self._by_node.get(layers[0], ())) != 1:
            return set()
        outcome = self._by_node[layers[0]][0].outcome
        if not outcome.is_confirmed or len(outcome.claims) != 1:
            return set()
        theirs = stage.probe.array(outcome.claims[0].site.node.output)
        ours = in_order_of(theirs, stage.replay.array(layers[0].output))
        return set() if ours is None or differs(theirs, ours, stage.locator.tolerance) else tail

    def _open_after(self, node: Node) -> frozenset[Choice]:
        every = {choice for var in node.inputs for choice in self._open.get(var, ())}
        kept = [choice for choice in every if choice.closed_at is None or choice.closed_at > node.index]
        if len(kept) > _MOST_OPEN:
            kept = sorted(kept, key=lambda choice: (len(choice.turn.rivals) > 1, choice.turn.number))[
                -_MOST_OPEN:
            ]
        return frozenset([*kept, *self._by_node.get(node, ())])

    def push(self, choice: Choice, key: Hashable, outcome: Outcome) -> list[Choice]:
        """Gives the choices that this one settles: those whose rivals have all been joined by now."""
        stage, node = self._stage, choice.turn.site.node
        choice.key, choice.outcome, choice.turn.outcome = key, outcome, outcome
        self.made.append(choice)
        self._by_turn[choice.turn] = choice
        self._by_node.setdefault(node, []).append(choice)
        stage.filling.add(outcome.pieces)
        stage.replay.forget_weights(outcome.pieces)
        stage.replay.forget([node])
        for claim in outcome.claims:
            stage.claims.setdefault(claim.site, []).append((claim, choice.turn))
        if outcome.spot:
            stage.locator.state(node.output, outcome.spot)
        if outcome.results:
            stage.replay.store(node, outcome.results)
        choice.closes = []
        if outcome.is_confirmed:
            choice.closes = _joined(choice)
        for earlier in choice.closes:
            earlier.closed_at = node.index
        return choice.closes

    def pop_to(self, number: int, nodes: Sequence[Node]) -> None:
        """Undoes the choices from that stop on."""
        stage, start = self._stage, self._stage.replay.position
        while self.made and self.made[-1].turn.number >= number:
            choice = self.made.pop()
            node = choice.turn.site.node
            start = node.index
            del self._by_turn[choice.turn]
            self._by_node[node].pop()
            stage.filling.remove(choice.outcome.pieces)
            stage.replay.forget_weights(choice.outcome.pieces)
            for claim in choice.outcome.claims:
                stage.claims[claim.site].pop()
            for earlier in choice.closes:
                earlier.closed_at = None
        undone = nodes[start : stage.replay.reached + 1]
        stage.replay.forget(undone)
        stage.replay.reached = start
        stage.locator.forget(undone)
        for var in (var for node in undone for var in node.outputs):
            self._open.pop(var, None)

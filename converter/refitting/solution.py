"""The file's tensors, with the new values that have been found for them."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from converter.reader import Model
from converter.refitting.comparing import are_same, is_uniform
from converter.refitting.parting import Parted
from converter.refitting.spool import Spool
from converter.tensor import Entry, Tensor

if TYPE_CHECKING:
    from converter.refitting.undoing import Quantised


class Solution:
    """`new` has the stored tensors that changed. `quantised` has the weights that were quantised again, as
    they were before that, and `errors` what it cost each of them, by its codes' name.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.new: dict[str, Tensor] = {}
        self.tensors = ChainMap(self.new, model.tensors)
        self.quantised: dict[Hashable, Quantised] = {}
        self.errors: dict[str, float] = {}
        # The quantised weights whose tuning is hardly larger than their rounding error.
        self.rounded_away: set[str] = set()
        self.spool = Spool()

    @cached_property
    def read_often(self) -> set[str]:
        """The names that belong to several weights. One that is stored as floats has its zero point twice."""
        nodes = (node for node in self.model.all_nodes() if node.op_type != "QuantizeLinear")
        reads = Counter(name for node in nodes for name in node.inputs)
        return {name for name, count in reads.items() if count > 1}

    def follow_families(self, parted: Parted, placed: Collection[str]) -> list[str]:
        """The readers of one tensor that no key speaks for go with the others, if those agree.

        That is not so for a tensor of one value, which may have been merged with a mere constant.
        """
        followed: list[str] = []
        for original, family in parted.families().items():
            leaders = [name for name in family if name in placed]
            if len(leaders) < len(family) and not is_uniform(self.model.tensors[original]):
                followed += (name for name in family if name not in placed and self.follow(name, leaders))
        return followed

    def follow(self, name: str, leaders: Sequence[str]) -> bool:
        """Gives a copy the values of these others of its family. False unless they agree."""
        if not leaders or not all(are_same(self.tensors[leaders[0]], self.tensors[each]) for each in leaders):
            return False
        if leaders[0] in self.new:
            self.new[name] = self.new[leaders[0]]
        return True

    def unrounded(self, entry: Entry) -> Tensor:
        """What the entry gives now, but for the rounding of quantisation."""
        from converter.refitting.undoing import Fitter

        return Fitter(self.tensors, self.quantised).forward(entry).tensor

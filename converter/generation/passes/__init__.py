"""From the lowered program to one that a framework can spell, node for node. No pass changes its input."""

from __future__ import annotations

from converter.generation.passes.arranging import Arranging
from converter.generation.passes.binding import Binding
from converter.generation.passes.casting import Casting
from converter.generation.passes.expansions import Expanding
from converter.generation.passes.folding import Folding
from converter.generation.passes.idioms import with_idioms
from converter.generation.passes.stock import with_stock_layers
from converter.generation.program import Body
from converter.generation.spelling import Spelling


def fitted(program: Body, spelling: Spelling) -> Body:
    program = with_idioms(Folding(program).run())
    while True:
        program = with_stock_layers(Folding(program).run(), spelling)
        expanding = Expanding(program, spelling)
        if not expanding.has_work():
            break
        program = expanding.run()
    program = Casting(program, spelling).run()
    return Binding(Folding(Arranging(program, spelling).run()).run(), spelling).run()

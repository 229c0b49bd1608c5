"""Pairs a model's weights with a target's without running either, and so only where that is certain.

`matching` runs the stages over the two `sides`. `pins` reads the config, `places` groups the target's
slots into layers, `sources` gives the forms that the model's layers can take, and `naming` tells which names
are equal. `loose` places single tensors, `pairing` layers (with `unique`, `ties` and `trust`), and `folded`
the batch norms that an exporter folded. `filling` makes the entries, and `leftovers` accounts for the rest.
`complete` is for a config that needs none of this.
"""

from converter.mapping.templates.complete import complete_plan
from converter.mapping.templates.matching import match_template
from converter.mapping.templates.pins import pinned_sources

__all__ = ["complete_plan", "match_template", "pinned_sources"]

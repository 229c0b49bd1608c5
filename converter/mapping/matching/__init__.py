"""Pairs a model's layers with the user's own, as an ordinary config. It is right, or it refuses.

Start at `matcher`, which runs these stages. `following` turns its config into a plan.

1. The two sides, gathered in `problem`.
   The model: `sources`, with their order (`ancestry`) and their roles (`dataflow`, `attention`).
   The target: `destinations`, its framework (`layout_choice`) and its own matrices (`stored_matrices`).
   `fusion` cuts projections that only one side fuses.
2. What is known of each pairing: `hints` from the config, and `evidence`, with words from `vocabulary`.
3. Pairing the layers, in `solver`: `by_calls` for a model that can be run, or else `by_structure`, over
   `hierarchy` and `numbering`. Both use `search`, and `neighbours` breaks ties. `loose` pairs the rest.
4. The outcome: `writing` makes the config and `config_text` its YAML, or `refusals` says why there is none.

A mask is a set of indices held in an int; see `bits`.
"""

from converter.mapping.matching.following import plan_for_match, plan_for_target
from converter.mapping.matching.matcher import Match, match_target

__all__ = ["Match", "match_target", "plan_for_match", "plan_for_target"]

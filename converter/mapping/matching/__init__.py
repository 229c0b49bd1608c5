"""Pairs a model's layers with the user's own, as an ordinary config. It is right, or it refuses."""

from converter.mapping.matching.following import plan_for_target
from converter.mapping.matching.matcher import Match, match_target

__all__ = ["Match", "match_target", "plan_for_target"]

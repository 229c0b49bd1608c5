"""Flax NNX and linen."""

"""Pairs weights by running both models."""

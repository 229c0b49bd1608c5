"""Turns a model's layers into a framework's parameters, as the config's `layers` describe them."""

from converter.mapping.porting.port import port

__all__ = ["port"]

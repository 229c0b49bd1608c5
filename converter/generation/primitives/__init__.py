"""The primitives: each function checks its operands, works out the result's type and makes a node.

A framework spells some of them, and `passes.expansions` writes the rest in terms of those.
"""

"""Layouts by name. A conversion without one never imports them."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from converter.mapping.layout import Layout

# In a checkpoint's metadata: the epsilon that its batch norms were ported for.
EPSILON_KEY = "weightport.batchnorm_epsilon"


def layout_named(name: str | None) -> Layout | None:
    if name is None:
        return None
    from converter.frameworks import LAYOUTS

    return LAYOUTS[name]

"""One folder for each framework, and the only list of them.

Classes are named, and imported on first use: a conversion without a layout needs none of them, and only a
live model's adapter imports its framework.
"""

from __future__ import annotations

import importlib
import re
import sys
from typing import TYPE_CHECKING, Any

from converter.errors import ConfigError

if TYPE_CHECKING:
    from converter.generation.spelling import Spelling
    from converter.mapping.layout import Layout
    from converter.proof.live import LiveModel


class Framework:
    """`base` is the class of the user's models, and `title` is what people call it.

    `layout`, `live` and `spelling` are paths from this package to a Layout, a LiveModel and a Spelling.
    `aliases` are the other names that `--layout` takes.
    """

    def __init__(
        self, title: str, base: str, layout: str, live: str, spelling: str = "", aliases: tuple[str, ...] = ()
    ) -> None:
        self.title, self.base, self.aliases = title, base, aliases
        self.layout, self.live, self.spelling = layout, live, spelling


# By the name of its layout. A template that suits several equally gets the first.
FRAMEWORKS = {
    "pytorch": Framework(
        "PyTorch",
        "torch.nn.Module",
        "pytorch.layout.PyTorch",
        "pytorch.live.PyTorchModel",
        "pytorch.spelling.PyTorchSpelling",
        aliases=("torch", "pt"),
    ),
    "keras": Framework(
        "Keras 3",
        "keras.Layer",
        "keras.layout.Keras",
        "keras.live.KerasModel",
        "keras.spelling.KerasSpelling",
    ),
    "flax": Framework(
        "Flax",
        "flax.nnx.Module",
        "flax.layout.Flax",
        "flax.live.FlaxModel",
        "flax.spelling.FlaxSpelling",
        aliases=("nnx", "flax-nnx"),
    ),
    "flax-linen": Framework(
        "Flax", "flax.linen.Module", "flax.layout.FlaxLinen", "flax.linen.LinenModel", aliases=("linen",)
    ),
    "mlx": Framework(
        "MLX", "mlx.nn.Module", "mlx.layout.Mlx", "mlx.live.MlxModel", "mlx.spelling.MlxSpelling"
    ),
}


def layout_name(text: str) -> str:
    """From a name as people type it. Raises ValueError."""
    from converter.mapping.config.spelling import choice

    plain = re.sub(r"[ _.]", "-", text.strip().lower())
    named = (name for name, each in FRAMEWORKS.items() if plain in (name, *each.aliases))
    return next(named, None) or choice(text, FRAMEWORKS, "a layout")


def layout_named(name: str) -> Layout:
    layout: Layout = _class_at(FRAMEWORKS[name].layout)()
    return layout


def layout_if_named(name: str | None) -> Layout | None:
    return layout_named(name) if name else None


def layouts() -> dict[str, Layout]:
    return {name: layout_named(name) for name in FRAMEWORKS}


def generated_layouts() -> list[str]:
    return [name for name, each in FRAMEWORKS.items() if each.spelling]


def spelling_for(name: str, dtype: str = "float32") -> Spelling:
    if not (path := FRAMEWORKS[name].spelling):
        raise ConfigError(
            f"a model can be generated for {', '.join(generated_layouts())}, but not for {name}"
        )
    spelling: Spelling = _class_at(path)(dtype)
    return spelling


def is_model(value: object) -> bool:
    return bool(_bases_of(value))


def _bases_of(model: object) -> dict[type, Framework]:
    bases: dict[type, Framework] = {}
    for each in FRAMEWORKS.values():
        package, _, name = each.base.rpartition(".")
        if (base := getattr(sys.modules.get(package), name, None)) and isinstance(model, base):
            bases[base] = each
    return bases


def adapt(model: object) -> LiveModel:
    """Wrap the user's model. No other framework gets imported."""
    if not (bases := _bases_of(model)):
        *titles, last = dict.fromkeys(each.title for each in FRAMEWORKS.values())
        found = f"the class {model.__name__} itself" if isinstance(model, type) else type(model).__name__
        raise ConfigError(f"expected a {', '.join(titles)} or {last} model, but got {found}")
    # One base may derive from another, as Keras's does on its PyTorch backend.
    nearest = max(bases, key=lambda base: len(base.__mro__))
    live: LiveModel = _class_at(bases[nearest].live)(model)
    return live


def _class_at(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)

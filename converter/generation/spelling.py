"""What a framework says about its source: a table of spellings for the primitives, and its stock layers.

A template is Python source. Its names are holes, filled from the node's arguments, except those that the
framework imports. `self.member` stands for a layer or a parameter of the class.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from converter.generation.program import Node, Var
from converter.layers import Layer
from converter.mapping.layout import Layout, Parameters
from converter.tensor import Entry


class Code(NamedTuple):
    """`holes` join the node's arguments. `targets` spells the outputs, as in "y0, (y1, y2)"."""

    template: str
    holes: Mapping[str, Any] = {}
    targets: str = ""


def code(template: str, /, **holes: Any) -> Code:
    return Code(template, holes)


class Stock:
    """A layer or an array that a class owns: the statements that make it, its use, and its weights.

    `class_name` is that of the framework's layer, and empty for an array.
    """

    def __init__(self, class_name: str, making: Code, use: Code, weights: Parameters) -> None:
        self.class_name, self.making, self.use, self.weights = class_name, making, use, weights


class Owned(NamedTuple):
    """An attribute of a class, as far as the names in a weights file depend on it.

    Attributes:
        weights: a stock layer's, by the layout's names; an array's own has the name "".
        members: a block's attributes, or the items of a list, whose `class_name` is "list".
    """

    attribute: str
    class_name: str
    weights: Parameters
    members: Sequence[Owned] = ()
    is_trainable: bool = True


# A function may decline a node by giving None. The node is then expanded into simpler ones.
Spell: TypeAlias = str | Callable[[Node], Code | None]


class Spelling(ABC):
    """A subclass sets the attributes that have no default, and writes the abstract methods.

    For each kind of layer that the framework has, it adds a method named for that, such as `_conv(layer)`,
    which gives `self.layer(...)`, or None for settings that the framework's layer cannot take.

    Attributes:
        package, requirement: the module that the proof imports, and what pip installs for it.
        imports: by the name that each binds, in the order that they are written.
        table: by primitive, its template, or a function that makes one from the node.
        defaults: by keyword, the value at which it is left out.
        helpers: functions that are written into the source if it uses them.
        context: names that a method binds first if it uses them. `x` is one of its arrays.
        type_template, types: the spelling of an element type, from numpy's name; and the exceptions.
        held: the type in which an array of a type that the framework lacks is held.
        reserved: the attributes that the base class has, with spaces between.
    """

    layout: ClassVar[Layout]
    package: ClassVar[str]
    requirement: ClassVar[str]
    weights_file: ClassVar[str] = "model.safetensors"
    imports: ClassVar[Mapping[str, str]]
    table: ClassVar[Mapping[str, Spell]]
    defaults: ClassVar[Mapping[str, Any]] = {}
    helpers: ClassVar[Mapping[str, str]] = {}
    context: ClassVar[Mapping[str, str]] = {}
    type_template: ClassVar[str]
    types: ClassVar[Mapping[str, str]] = {}
    held: ClassVar[Mapping[str, str]] = {}
    # Types that it can hold and cast, but not compute in.
    storage_types: ClassVar[tuple[str, ...]] = ()
    reserved: ClassVar[str]
    # The axis order that its attention wants of [batch, heads, length, width], and its convs of a kernel.
    attention_order: ClassVar[tuple[int, ...]] = (0, 1, 2, 3)
    kernel_is_last: ClassVar[bool] = False
    # Whether an input of a type that is `held` as another must be cast first.
    casts_inputs: ClassVar[bool] = False

    base_class: ClassVar[str] = "nn.Module"
    model_class: ClassVar[str] = "nn.Module"
    method: ClassVar[str] = "__call__"
    list_template: ClassVar[str] = "items"
    # What `__init__` takes after a block's own arguments, what a block is given for it, and its fixed lines.
    more_parameters: ClassVar[tuple[str, ...]] = ()
    more_arguments: ClassVar[tuple[str, ...]] = ()
    first_lines: ClassVar[tuple[str, ...]] = ("super().__init__()",)
    last_lines: ClassVar[tuple[str, ...]] = ()
    # Whether the model takes several inputs as one list, and what it takes after them.
    takes_a_list: ClassVar[bool] = False
    more_inputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, dtype: str = "float32") -> None:
        """`dtype` takes the place of float32."""
        self.dtype = dtype

    @property
    def parameter_names(self) -> list[str]:
        """Those that the framework adds to the methods, which nothing else may take."""
        return re.findall(r"(?<![\w=])\w+", " ".join([*self.more_parameters, *self.more_inputs]))

    def spell(self, node: Node) -> Code | None:
        spell = self.table.get(node.op)
        return Code(spell) if isinstance(spell, str) else spell and spell(node)

    def holding(self, dtype: str) -> str:
        held = self.held.get(dtype, dtype)
        return self.dtype if held == "float32" else held

    def type_name(self, dtype: str) -> str:
        held = self.holding(dtype)
        return self.types.get(held) or self.type_template.format(held)

    def stock(self, layer: Layer) -> Stock | None:
        """None if the framework has no such layer."""
        spell = getattr(self, f"_{layer.kind}", None)
        try:
            stock: Stock | None = spell and spell(layer)
        except ValueError:  # The layout cannot hold its weights.
            return None
        return stock

    def layer(
        self,
        layer: Layer,
        template: str,
        use: str | Code = "self.member(x)",
        variant: str | None = None,
        **holes: Any,
    ) -> Stock:
        """`template` calls the layer's class."""
        class_name = template.removeprefix("built(").partition("(")[0].rpartition(".")[2]
        making = Code(f"self.member = {template}", holes)
        return Stock(
            class_name,
            making,
            use if isinstance(use, Code) else Code(use),
            self.layout.parameters(layer, variant),
        )

    @abstractmethod
    def array(self, var: Var, start: str | None) -> tuple[str, str]:
        """The templates that make and read a constant. Their holes are `shape` and `dtype`.

        A parameter starts as "zeros", "ones" or "normal". Without a start, it is not trained.
        """

    @abstractmethod
    def ending(self) -> str:
        """The source of `build` and `load`, which may use the class `Model` and the path `WEIGHTS`."""

    def keys(self, members: Sequence[Owned], prefix: str = "") -> dict[str, Entry]:
        """The content of the weights file."""
        entries: dict[str, Entry] = {}
        for member in members:
            path = prefix + member.attribute
            entries |= {f"{path}.{name}".rstrip("."): entry for name, entry in member.weights.items()}
            entries |= self.keys(member.members, f"{path}.")
        return entries

"""The generated module's docstring, which gives the type and the shape of each input and output."""

from __future__ import annotations

from collections.abc import Sequence

from converter.generation.program import Body, Var
from converter.generation.sizes import Size, Sym
from converter.generation.source.naming import Namespace, telling
from converter.generation.spelling import Spelling


def docstring(spelling: Spelling, program: Body, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    names, sizes = Namespace(()), dict[object, str]()
    for size in (size for var in program.inputs for size in var.shape):
        if isinstance(size, Sym) and size.atom and _key(size) not in sizes:
            sizes[_key(size)] = names.fresh(size.atom.name)

    def row(name: str, var: Var) -> str:
        shape = ", ".join(
            str(size) if isinstance(size, int) else sizes.get(_key(size), "?") for size in var.shape
        )
        dtype = spelling.holding("float32" if "float16" in var.dtype else var.dtype)
        return f"    {name}: {'a list of ' * (var.kind == 'list')}{dtype} [{shape}]"

    results = Namespace(())
    lines = [
        f'"""A model for {spelling.layout.title}, written by weightport from an ONNX file.',
        "",
        "It takes and gives its arrays with their axes in the file's order.",
        "",
        "Inputs:",
        *map(row, inputs, program.inputs),
        "",
        "Outputs:",
        *map(
            row,
            (results.fresh(telling(name), "output") for name in outputs),
            program.results,
        ),
        '"""',
    ]
    return "\n".join(lines)


def _key(size: Size) -> object:
    return size.atom.declared or size if isinstance(size, Sym) and size.atom else size

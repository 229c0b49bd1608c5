"""import-linter orders the packages. This orders the files, and counts lazy imports and those for types."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import converter

PACKAGE = Path(converter.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_no_file_is_in_an_import_cycle():
    imports = {module: FILES.keys() & imported_by(path) for module, path in FILES.items()}
    order = list(TopologicalSorter(imports).static_order())  # A CycleError names the files.
    assert order.index("converter.tensor") < order.index("converter.api.convert")

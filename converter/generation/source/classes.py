"""Writes the classes and the module around them, and lists what each class owns."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from converter.generation.program import Body
from converter.generation.source.arguments import Argument, Signature
from converter.generation.source.blocks import Block, Instance, Series, find_blocks
from converter.generation.source.docstring import docstring
from converter.generation.source.expressions import filled, literal, parsed, text, wrapped
from converter.generation.source.methods import Method
from converter.generation.source.naming import (
    BUILTINS,
    MODEL_CLASS,
    Namespace,
    attributes,
    class_names,
    members_of,
    shared_words,
    telling,
)
from converter.generation.source.statements import Member, Piece, Routine, Statement, spelled
from converter.generation.spelling import Owned, Spelling

_STANDARD_IMPORTS = {"itertools": "import itertools", "Path": "from pathlib import Path"}
_OWN_NAMES = ("block", "stage", "inputs", "mask", "training", "each", "build", "load")


class Source(NamedTuple):
    text: str
    members: list[Owned]


def written(program: Body, spelling: Spelling, output_names: Sequence[str]) -> Source:
    main = spelled(program, spelling)
    blocks = find_blocks(main)
    module = _Module(spelling, class_names(blocks))
    classes = [module.block(block) for block in blocks]
    model, inputs = module.model(main, output_names)
    code = "\n\n\n".join([*classes, model, spelling.ending().strip()])
    helpers = [
        source.strip() for name, source in spelling.helpers.items() if re.search(rf"(?<![\w.]){name}\(", code)
    ]
    code = "\n\n\n".join([*helpers, code])
    code = f'WEIGHTS = Path(__file__).with_name("{spelling.weights_file}")\n\n\n{code}\n'
    used = set(re.findall(r"(?<![\w.])\w+(?=[.(])", code))
    imports = (
        [line for name, line in each.items() if name in used]
        for each in (_STANDARD_IMPORTS, spelling.imports)
    )
    parts = [docstring(spelling, program, inputs, output_names), *map(_merged, imports), code]
    return Source("\n\n".join(parts), module.owned(main, module.attributes[None]))


def _merged(imports: Sequence[str]) -> str:
    """Names from one module share a line."""
    return re.sub(r"(from \S+ import )(.+)\n\1", r"\1\2, ", "\n".join(imports))


class _Module:
    def __init__(self, spelling: Spelling, classes: dict[Block, str]) -> None:
        self._spelling, self._classes = spelling, classes
        self._signatures: dict[Block, Signature] = {}
        self._globals = [
            *BUILTINS.split(),
            *_OWN_NAMES,
            *spelling.parameter_names,
            *_STANDARD_IMPORTS,
            *spelling.imports,
            *spelling.helpers,
            *spelling.context,
        ]
        # In the order of `members_of`. None stands for the model.
        self.attributes: dict[Block | None, list[str]] = {}

    def block(self, block: Block) -> str:
        return self._class(block, [instance.routine for instance in block.instances])[0]

    def model(self, main: Routine, output_names: Sequence[str]) -> tuple[str, list[str]]:
        return self._class(None, [main], output_names if len(output_names) > 1 else ())

    def _class(
        self, block: Block | None, routines: Sequence[Routine], outputs: Sequence[str] = ()
    ) -> tuple[str, list[str]]:
        """The source, and the names of the method's inputs."""
        spelling, routine = self._spelling, routines[0]
        own = Namespace([*spelling.reserved.split(), "member", *spelling.parameter_names])
        signature = Signature(routines, self._signatures, own)
        members = attributes(routines, own, self._classes)
        self.attributes[block] = list(members.values())
        method = Method(spelling, signature, members, Namespace(self._globals), routine)
        wanted = [
            shared_words([var.name for var in twins]) for twins in zip(*(each.inputs for each in routines))
        ]
        if wanted and routine.inputs[0].kind == "array" and (block or len(wanted) == 1):
            wanted[0] = "x"
        inputs = [method.take(var, name, "array") for var, name in zip(routine.inputs, wanted)]
        if block:
            self._signatures[block], block.input_names = signature, inputs
        method.suggest(dict(zip(routine.results, map(telling, outputs))))
        results = method.write(routine, 2, routine.inputs)
        method.line(f"return {', '.join(map(text, results))}", 2)
        takes_list = spelling.takes_a_list and not block and len(inputs) > 1
        opening = [f"{', '.join(inputs)} = inputs"] if takes_list else []
        array = next((name for name, var in zip(inputs, routine.inputs) if var.kind == "array"), None)
        for name, template in spelling.context.items():
            if any(f"{name}={name}" in line for line in method.lines):
                opening.append(f"{name} = {re.sub(r'^x', array, template) if array else None}")
        making = [*spelling.first_lines, *(f"self.{name} = {name}" for name in method.stored)]
        firsts = {s.member: s for s in reversed(routine.all_statements()) if s.member}
        making += [
            line for member, name in members.items() for line in self._making(firsts[member], name, signature)
        ]
        defaults = {name: f"={text(literal(value))}" for name, value in signature.defaults.items()}
        parameters = [name + defaults.get(name, "") for name in signature.values]
        taken = [*(["inputs"] if takes_list else inputs), *(() if block else spelling.more_inputs)]
        lines = [
            f"class {self._classes[block]}({spelling.base_class}):"
            if block
            else f"class {MODEL_CLASS}({spelling.model_class}):",
            *wrapped(f"def __init__({', '.join(['self', *parameters, *spelling.more_parameters])}):", 1),
            *(row for line in [*making, *spelling.last_lines] or ["pass"] for row in wrapped(line, 2)),
            "",
            *wrapped(f"def {spelling.method}({', '.join(['self', *taken])}):", 1),
            *(row for line in opening for row in wrapped(line, 2)),
            *method.lines,
        ]
        return "\n".join(lines), inputs

    def _making(self, statement: Statement, attribute: str, signature: Signature) -> Iterator[str]:
        member, values = statement.member, list(map(_in_init, signature.literals[statement]))
        if isinstance(member, Instance):
            yield f"self.{attribute} = {self._construction(member.block, values)}"
        elif isinstance(member, Series):
            if statement not in signature.tabled:
                depth = text(literal(values[0]))
                items = f"{self._construction(member.block, values[1:])} for _ in range({depth})"
            elif isinstance(values[0], tuple):
                items = ", ".join(self._construction(member.block, row) for row in values[0])
            else:
                arguments = ", ".join(["*each", *self._spelling.more_arguments])
                items = f"{self._classes[member.block]}({arguments}) for each in {text(values[0])}"
            yield f"self.{attribute} = {self._spelling.list_template.replace('items', f'[{items}]')}"
        else:
            assert statement.making
            yield from map(
                text, filled(statement.making, int, values.__getitem__, attribute, self._spelling.defaults)
            )

    def _construction(self, block: Block, values: Sequence[Any]) -> str:
        signature, arguments = self._signatures[block], []
        for at, (name, value) in enumerate(zip(signature.values, values, strict=True)):
            if name not in signature.defaults or signature.defaults[name] != value:
                arguments.append(f"{name}=" * (at >= signature.positional) + text(literal(value)))
        return f"{self._classes[block]}({', '.join([*arguments, *self._spelling.more_arguments])})"

    def owned(self, routine: Routine, names: Sequence[str]) -> list[Owned]:
        return [self._owned(member, name) for member, name in zip(members_of(routine), names, strict=True)]

    def _owned(self, member: Member, attribute: str) -> Owned:
        if isinstance(member, Series):
            return Owned(
                attribute,
                "list",
                {},
                [self._owned(each, str(at)) for at, each in enumerate(member.instances)],
            )
        if isinstance(member, Instance):
            inner = self.owned(member.routine, self.attributes[member.block])
            return Owned(attribute, self._classes[member.block], {}, inner)
        assert isinstance(member, Piece)
        return Owned(attribute, member.stock.class_name, member.stock.weights, (), member.is_trainable)


def _in_init(value: Any) -> ast.expr | Any:
    return (
        parsed(f"{value.times} * {value.name}".removeprefix("1 * ")) if isinstance(value, Argument) else value
    )

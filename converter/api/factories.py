"""Code that builds the user's model. It runs only if the command line or the Python caller names it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

from converter.errors import ConfigError
from converter.frameworks import is_model
from converter.paths import expanded, working_folder
from converter.text import suggestion

_SPELLING = re.compile(r"(.+\.py|(?!\d)\w+(?:\.\w+)*):((?!\d)\w+)")


class Factory(NamedTuple):
    """`code` is a module or a `.py` file, as seen from `folder`. `name` is a function or a class in it."""

    code: str
    name: str
    folder: str

    @classmethod
    def parse(cls, text: str) -> Factory:
        """Raises ValueError."""
        if not (found := _SPELLING.fullmatch(text)):
            raise ValueError(f"{text!r} is neither package.module:function nor file.py:function")
        return cls(expanded(found[1]), found[2], working_folder())

    @classmethod
    def named_by(cls, like: object) -> Factory | None:
        """A file that exists is a template, and so is any path object."""
        if isinstance(like, str) and _SPELLING.fullmatch(like) and not os.path.lexists(like):
            return cls.parse(like)
        return like if isinstance(like, Factory) else None

    def source(self) -> str | None:
        """The file that holds the code, if there is one. Looking for a module imports its packages."""
        if self.code.endswith(".py"):
            return os.path.join(self.folder, self.code)
        with self._importable(), suppress(Exception):  # Building the model says what is wrong.
            spec = importlib.util.find_spec(self.code)
            return spec.origin if spec and spec.has_location else None
        return None

    @contextmanager
    def built(self) -> Iterator[object]:
        """A new model. Within the block, its code can still import what lies beside it."""
        with self._importable():
            with self._explained("cannot be imported"):
                module = self._run_file() if self.code.endswith(".py") else importlib.import_module(self.code)
                build = getattr(module, self.name, None)
            if build is None:
                raise ConfigError(
                    f"{self.code}: there is no {self.name!r}{suggestion(self.name, dir(module))}"
                )
            if is_model(build):
                raise self._no_factory("is a model object, and not a function or a class", self.name)
            if needed := _required_arguments(build):
                raise self._no_factory(f"needs arguments ({', '.join(needed)})", f"{self.name}(...)")
            with self._explained(f"calling {self.name}() failed"):
                model = build()
            if model is None:
                raise ConfigError(f"{self.code}: {self.name}() returned None; it must return your model")
            yield model

    def _no_factory(self, problem: str, value: str) -> ConfigError:
        return ConfigError(
            f"{self.code}: {self.name} {problem}; "
            f"add `def build(): return {value}` there, and name {self.code}:build"
        )

    def _run_file(self) -> ModuleType:
        path = os.path.abspath(os.path.join(self.folder, self.code))
        # Frameworks look a class's module up by name, and the file's own name may be taken.
        module = ModuleType(f"_weightport_{os.path.basename(path).removesuffix('.py')}")
        module.__file__ = path
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        sys.modules[module.__name__] = module
        exec(code, vars(module))
        return module

    @contextmanager
    def _importable(self) -> Iterator[None]:
        beside = os.path.dirname(os.path.abspath(os.path.join(self.folder, self.code)))
        folders = [beside, self.folder] if self.code.endswith(".py") else [self.folder]
        sys.path[:0] = folders
        importlib.invalidate_caches()
        try:
            yield
        finally:
            for folder in folders:
                with suppress(ValueError):
                    sys.path.remove(folder)

    @contextmanager
    def _explained(self, failure: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            from converter.proof.failures import exception_text

            raise ConfigError(f"{self.code}: {failure}: {exception_text(error)}") from error


def refuse_misspelt_factory(like: str) -> None:
    """Such as `nets.py`, `nets.Net` or `nets.py:Net()`, which would be looked for as weights files."""
    stem, suffix, _ = like.partition(".py")
    code = stem + suffix if suffix else f"{re.split('[.:]', like)[0]}.py"
    if os.path.isfile(code) and (like == code or not os.path.lexists(like)):
        raise ConfigError(
            f"{like}: name the file and the function or class that builds your model, as in {code}:build"
        )


def _required_arguments(build: Any) -> list[str]:
    from inspect import signature

    # A decorator may supply arguments, and a metaclass may hide those of `__init__`.
    is_class = isinstance(build, type)
    try:
        parameters = signature(build.__init__ if is_class else build, follow_wrapped=False).parameters
    except (TypeError, ValueError):
        return []
    named = (each for each in [*parameters.values()][is_class:] if each.default is each.empty)
    return [each.name for each in named if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

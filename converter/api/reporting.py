"""The file that `--report` names, which tells of a refusal too."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from converter.errors import OutputError, WeightportError
from converter.pipeline.staging import check_text_replaceable, text_staged

_REFUSAL_START = b'{\n  "refused": true,'


class Report:
    """`inputs` are the files that it must not replace. Without a path, it does nothing."""

    def __init__(self, path: str | os.PathLike[str] | None, inputs: Sequence[str], force: bool) -> None:
        self._path = None if path is None else os.fspath(path)
        self._inputs = inputs
        # The run after a refusal needs no --force.
        self._force = force or (self._path is not None and _tells_of_a_refusal(self._path))

    def check(self, outputs: Sequence[str]) -> None:
        if self._path is None:
            return
        if os.path.realpath(self._path) in map(os.path.realpath, outputs):
            raise OutputError(f"{self._path}: the report and the output need different names")
        check_text_replaceable(self._path, self._inputs, self._force)

    def staged(self, content: Mapping[str, Any]) -> AbstractContextManager[None]:
        """The file appears if the block succeeds."""
        if self._path is None:
            return nullcontext()
        return text_staged(self._path, json.dumps(content, indent=2) + "\n", self._inputs, self._force)

    @contextmanager
    def telling_refusals(self, model: str) -> Iterator[None]:
        try:
            yield
        except OutputError:
            raise
        except WeightportError as error:
            content = {"refused": True, "model": model, "files": [], "problems": error.problems}
            with suppress(OutputError), self.staged(content):  # The refusal matters more.
                pass
            raise


def _tells_of_a_refusal(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(_REFUSAL_START)) == _REFUSAL_START
    return False

"""What a port is compared with: the ONNX model, run in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from converter.errors import ModelError
from converter.graph import FloatGraph, Value
from converter.proof.failures import cause_of, shapes_of
from converter.proof.noise import draws_noise, with_fixed_noise
from converter.proof.roles import InputRole, roles_of
from converter.reader import Model
from converter.reader.sessions import session_options
from converter.tensor import Array, MappedFile

if TYPE_CHECKING:
    from converter.proof.runtime import Session

_ADVICE = "\nIf it needs other inputs, give them with --shape or --inputs."


class Reference:
    """Runs the file itself where that is exact, and otherwise its float graph.

    Attributes:
        graph: the float graph, with fixed noise in the place of its random operations.
        replaced: other values for some constants. If there are any, the float graph is the reference.
        is_whole: false for a part of the graph, which starts from values in `replaced`.
    """

    def __init__(self, model: Model, graph: FloatGraph) -> None:
        self.model = model
        self.is_noisy = draws_noise(graph)
        self.graph = with_fixed_noise(graph) if self.is_noisy else graph
        self.replaced: dict[Value, Array] = {}
        self.output_names = [output.name for output in model.outputs]
        self.is_whole = True
        self._can_open_file = True
        self._file: Any = None
        self._session: Session | None = None
        self._session_replaced: dict[Value, Array] = {}
        self._last: tuple[Mapping[str, Array], dict[str, Array]] | None = None

    @cached_property
    def roles(self) -> dict[str, InputRole]:
        return roles_of(self.graph)

    @property
    def starts(self) -> list[Value]:
        """The values that it is given in the place of computing them."""
        return [value for value in self.replaced if not value.constant]

    @property
    def runs_the_file(self) -> bool:
        is_changed = bool(self.replaced) or self.is_noisy or not self.is_whole
        return self.graph.is_exact and self._can_open_file and not is_changed

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name; the parts of a sequence are `name.0` and so on. Raises ModelError."""
        if not _are_identical(self.replaced, self._session_replaced):
            self.close()
            self._session_replaced = dict(self.replaced)
        if self._last and _are_identical(self._last[0], feed):
            return self._last[1]
        outputs = self.run_file(feed) if self.runs_the_file else None
        if outputs is None:
            self._session = self._session or self.session(self.graph, self.graph.outputs)
            outputs = self.outputs_of(self._session, feed)
        self._last = dict(feed), outputs
        return outputs

    def run_file(self, feed: Mapping[str, Array]) -> dict[str, Array] | None:
        """The outputs of the file as it is, or None if onnxruntime cannot give them."""
        if self._file is None and self._can_open_file:
            self._file = _opened(self.model)
            self._can_open_file = self._file is not None
        results = None
        with suppress(Exception):  # The float graph then runs instead, or says what is wrong.
            results = self._file and self._file.run(None, dict(feed))
        return self._named(results) if results else None

    def session(self, graph: FloatGraph, outputs: Sequence[Value]) -> Session:
        """For this float graph, or for a rewritten copy."""
        from converter.proof.runtime import Session

        return Session(graph, graph.main.ops, outputs, dict(self.replaced))

    def outputs_of(self, session: Session, feed: Mapping[str, Array]) -> dict[str, Array]:
        return self._named(self.results(session, feed))

    def inner_values(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs, and every numeric value of the main graph that depends on them, by name."""
        return {value.name: array for value, array in self.computed_values(feed).items()}

    def computed_values(self, feed: Mapping[str, Array]) -> dict[Value, Array]:
        computed = dict.fromkeys([*self.graph.inputs, *self.starts])
        for op in self.graph.main.ops:
            if any(value in computed for value in op.reads()):
                computed |= dict.fromkeys(value for value in op.outputs if value.name)
        results = self.results(self.session(self.graph, list(computed)), feed)
        return {value: array for value, array in zip(computed, results) if _is_real_array(array)}

    def close(self) -> None:
        """Free the sessions. Another run makes them anew."""
        self._file = self._session = self._last = None

    def results(self, session: Session, feed: Mapping[str, Array]) -> list[Any]:
        try:
            return session.run({value: feed[value.name] for value in self.graph.inputs})
        except ModelError as error:
            if error.__cause__ is None or not isinstance(error.__cause__, Exception):
                raise
            problem = f"onnxruntime cannot run it on {shapes_of(feed)}: {cause_of(error.__cause__)}"
            raise ModelError(f"{self.model.label}: {problem}{_ADVICE}") from error.__cause__

    def _named(self, results: Sequence[Any]) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for name, value in zip(self.output_names, results):
            parts = (
                {f"{name}.{i}": part for i, part in enumerate(value)}
                if type(value) is list
                else {name: value}
            )
            # Labels as text and the like cannot be compared. A pairing says so, unless they are left out.
            arrays |= {
                place: part if _is_real_array(part) else np.empty(np.shape(part), object)
                for place, part in parts.items()
            }
        return arrays


def _are_identical(a: Mapping[Any, Array], b: Mapping[Any, Array]) -> bool:
    return len(a) == len(b) and all(b.get(key) is array for key, array in a.items())


def _is_real_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _opened(model: Model) -> Any:
    import onnxruntime

    paths = model.check_files()
    options = session_options()
    source: str | bytes
    if model.path and not model.is_text:
        source = model.path
    else:
        source = bytes(model.data)
        if model.folder and (locations := model.external_locations):
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", model.folder
            )
            # Given only a folder, onnxruntime refuses the links of the Hugging Face cache.
            files = [np.frombuffer(MappedFile.open(path).data, np.uint8) for path in paths[-len(locations) :]]
            options.add_external_initializers_from_files_in_memory(locations, files, [f.size for f in files])
    try:
        return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception:  # onnxruntime's errors have no common base.
        return None

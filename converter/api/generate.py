"""`converter.generate`."""

from __future__ import annotations

import importlib
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.api.calls import public
from converter.api.factories import Factory
from converter.api.load import load
from converter.errors import ConfigError, ConversionError, MissingExtraError
from converter.frameworks import adapt, layout_name, spelling_for
from converter.generation.batching import batch_axis
from converter.generation.program import Body
from converter.generation.spelling import Spelling
from converter.generation.translation import translated
from converter.layers import Network, find_layers
from converter.mapping.config import load_config
from converter.mapping.plan import Plan
from converter.pipeline.fitting import fitted
from converter.pipeline.folders import FolderOutput, check_folder
from converter.pipeline.provenance import metadata_for
from converter.pipeline.stream import Progress
from converter.reader import Model, ModelSource
from converter.reader.validity import invalidity_named
from converter.tensor import DTYPES, Shape, steps
from converter.writers import Writer, writer_for_path

if TYPE_CHECKING:
    from converter.proof.given import Trial

_SOURCE_FILE = "model.py"
_DTYPES = ("float32", "float16", "bfloat16")


class Generation(NamedTuple):
    """What `generate` wrote. `files` are the paths of the source and of the weights.

    `proved_shapes` lists the inputs on which the model agreed with onnxruntime. `batch_is_fixed` says that
    the file takes one sample, and that its graph allows no more.
    """

    files: list[str]
    source: str
    plan: Plan
    proved_shapes: list[dict[str, Shape]]
    batch_is_fixed: bool
    seconds: float

    @property
    def proved(self) -> bool:
        return bool(self.proved_shapes)


@public
def generate(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    layout: str,
    dtype: object = None,
    inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    proof: bool = True,
    force: bool = False,
    progress: Progress | None = None,
) -> Generation:
    """Write a folder with `model.py` and its weights. The module has `build()` and `load()`.

    Args:
        model: a path, an `hf://` address, bytes, or a loaded Model.
        output: the folder. It appears only once the model is proved.
        layout: "pytorch", "keras", "flax" or "mlx".
        dtype: "float16" or "bfloat16", for a model that is not float32.
        inputs, shapes: what the proof runs on, as for `verify`.
        proof: whether to run the model beside onnxruntime, which needs the framework.
        force: replace the two files in an existing folder.

    Raises:
        ConversionError: if an operation cannot be written, or the proof fails.
    """
    started, folder = time.perf_counter(), os.fspath(output)
    spelling, loaded = _spelling(layout, dtype), load(model)
    if not folder:
        raise ConfigError("there is no folder to write; name one")
    read = loaded.check_files()
    paths = [os.path.join(folder, name) for name in (_SOURCE_FILE, spelling.weights_file)]
    check_folder(paths[1], paths[0], read, force)
    proved: list[dict[str, Shape]] = []
    try:
        network = find_layers(loaded)
        with invalidity_named(loaded):
            program, source = translated(loaded, network, spelling)

        def prove(staging: str) -> None:
            from converter.proof.given import Trial

            proved.extend(_proved(loaded, network, program, spelling, Trial(inputs, shapes), staging))

        if proof:
            _import_framework(spelling)
        plan, writer = _plan(spelling.keys(source.members), spelling, paths[1])
        files = _CheckedFolder(plan, paths[1], (paths[0], source.text), None, read, force)
        files.inspect = prove if proof else None
        files.write(writer, metadata_for([loaded], plan), progress)
    except ConversionError as error:
        raise ConversionError(*(f"{loaded.label}: {problem}" for problem in error.problems)) from error
    first = next((var for var in program.inputs if var.rank > 1), None)
    is_fixed = first is not None and first.shape[0] == 1 and batch_axis(first.shape) is None
    return Generation(paths, source.text, plan, proved, is_fixed, time.perf_counter() - started)


class _CheckedFolder(FolderOutput):
    """`inspect` sees the files before they appear, and raises an error to keep them from it."""

    inspect: Callable[[str], None] | None = None

    def _stage(
        self, folder: str, writer: Writer, metadata: Mapping[str, str], progress: Progress | None
    ) -> None:
        super()._stage(folder, writer, metadata, progress)
        if self.inspect:
            self.inspect(folder)


def _spelling(layout: str, dtype: object) -> Spelling:
    settings = load_config(None, layout_name, layout=str(layout), dtype=dtype)
    name = settings.dtype.name if settings.dtype else _DTYPES[0]
    if name not in _DTYPES:
        raise ConfigError(f"a generated model can be {', '.join(_DTYPES)}, but not {name}")
    return spelling_for(str(settings.layout), name)


def _import_framework(spelling: Spelling) -> None:
    try:
        importlib.import_module(spelling.package)
    except ImportError as error:
        raise MissingExtraError(
            f"proving the model needs {spelling.layout.title}: pip install {spelling.requirement} ({error})\n"
            "To write it unproved, use --no-proof."
        ) from error


def _plan(entries: Mapping[str, Any], spelling: Spelling, path: str) -> tuple[Plan, Writer]:
    held = {
        key: steps.cast(entry, DTYPES[spelling.holding(entry.tensor.dtype.name)])
        for key, entry in entries.items()
    }
    plan, writer = Plan(held, spelling.layout.name), writer_for_path(path)
    plan.metadata_format = spelling.layout.metadata_format
    plan = fitted(plan, writer, path, None)
    return plan, writer


def _proved(
    model: Model, network: Network, program: Body, spelling: Spelling, trial: Trial, folder: str
) -> list[dict[str, Shape]]:
    from converter.generation.proving import Proof
    from converter.proof.reference import Reference

    reference = Reference(model, network.graph)
    try:
        with Factory(_SOURCE_FILE, "load", folder).built() as generated:
            proof = Proof(reference, adapt(generated), trial, program, spelling.dtype)
            proof.run()
    except (ConfigError, ConversionError) as error:
        # The folder that the messages name is about to go.
        place = re.compile(rf"\S*(?={re.escape(_SOURCE_FILE)})")
        raise type(error)(*(place.sub("", problem) for problem in error.problems)) from error
    finally:
        reference.close()
    return proof.shapes

"""`converter.convert`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.api.load import load
from converter.api.reporting import Report
from converter.collector import collector_paused
from converter.errors import ConfigError, ConversionError, OutputError
from converter.mapping.config import Config, ConfigSource, load_config
from converter.mapping.plan import Plan
from converter.mapping.planner import make_plan
from converter.pipeline import shards
from converter.pipeline.fitting import fit
from converter.pipeline.provenance import metadata_for
from converter.pipeline.run import Output
from converter.pipeline.staging import check_replaceable
from converter.pipeline.stream import Progress
from converter.reader import Model, ModelSource
from converter.writers import Writer, find_writer, writer_for_path

if TYPE_CHECKING:
    from converter.mapping.layout import Layout
    from converter.mapping.match import Match

_PROVED = "Proved: with these weights, your model gives the outputs that onnxruntime gives"
_UNPROVED = "Unproved: no model was run. To prove the port, use --like module:factory or `weightport verify`"


class Conversion(NamedTuple):
    """What `convert` did, or in a dry run would do.

    `files` are the paths written; with shards, the last is the index. `inputs` are the paths read.
    `match` is the port that `like` led to.
    """

    model: Model
    plan: Plan
    files: list[str]
    inputs: list[str]
    dry_run: bool
    seconds: float
    match: Match | None = None

    @property
    def proved(self) -> bool:
        """Whether the user's model was run with these weights, and agreed with onnxruntime."""
        return self.match is not None and self.match.proved

    def summary(self) -> list[str]:
        """The plan's notes; and for a port, what was restored and whether it was proved."""
        if not self.plan.layout:
            return self.plan.notes
        restored = self.match.restored_lines() if self.match else []
        return [*restored, *self.plan.notes, _PROVED if self.proved else _UNPROVED]

    def to_dict(self) -> dict[str, Any]:
        """The content of `--report`."""
        sources = self.model.tensors
        tensors = [
            {
                "name": name,
                "dtype": entry.tensor.dtype.name,
                "shape": entry.tensor.shape,
                "sources": [
                    {"name": source, "dtype": sources[source].dtype.name, "shape": sources[source].shape}
                    for source in entry.sources
                ],
                "steps": entry.steps,
            }
            for name, entry in self.plan.entries.items()
        ]
        from converter.layers import find_layers

        layers = self.plan.layers if self.plan.layout else find_layers(self.model).layers
        return {
            "model": self.model.label,
            "files": self.files,
            "dry_run": self.dry_run,
            "layout": self.plan.layout,
            "bytes": self.plan.nbytes,
            "tensors": tensors,
            "left_out": self.plan.unwritten(),
            "original_names": self.plan.original_names,
            "original_dtypes": self.plan.original_dtypes,
            "convs": [conv.to_dict() for conv in self.model.convs],
            "layers": [layer.to_dict() for layer in layers],
            "notes": self.plan.notes,
            "proved": self.proved,
            "kept": dict(self.match.kept) if self.match else {},
        }


def convert(
    model: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    config: ConfigSource | None = None,
    layout: str | None = None,
    like: object = None,
    dtype: object = None,
    dequantize: bool | None = None,
    fold_batchnorm: bool | None = None,
    batchnorm_epsilon: float | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    allow_missing: Sequence[str] | None = None,
    proof: bool = True,
    dry_run: bool = False,
    report: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    search_progress: Progress | None = None,
) -> Conversion:
    """Write a model's weights to `output`, whole or not at all. An argument overrides the config.

    Args:
        model: a path, an `hf://` address, bytes, or a loaded Model.
        output: the file to write; its suffix gives the format. A dry run needs none.
        config: a YAML or JSON file, a shipped config's name, or the same content as a dict.
        layout: pytorch, keras, flax, flax-linen or mlx.
        like: the target, whose keys the output gets: `package.module:factory`, `file.py:factory` or a live
            model, which is left unchanged; or a checkpoint of the untrained target, which proves nothing.
        dtype: the type for floating-point weights: float16, bfloat16, float32 or float64.
        dequantize: turn quantised weights into floats. A layout always does.
        fold_batchnorm: fold each batch norm into the conv or linear layer before it.
        batchnorm_epsilon: the target's epsilon; variances are adjusted to it.
        format: safetensors, npz, hdf5 or a plugin's name.
        max_shard_size: bytes, or a size such as "2GB".
        inputs, shapes, outputs, allow_missing, proof: as for `load_into`.
        dry_run: plan and check everything, but write no output. Only a proof reads weights.
        report: a JSON file to receive the plan, or else every problem.
        force: replace existing files. An input is never replaced.
        progress: called with the bytes written so far and the bytes in all.
        search_progress: as `load_into`'s `progress`.

    Raises:
        WeightportError: always before anything at `output` has changed.
    """
    started = time.perf_counter()
    settings = load_config(
        config,
        layout=layout,
        dtype=dtype,
        dequantize=dequantize,
        fold_batchnorm=fold_batchnorm,
        batchnorm_epsilon=batchnorm_epsilon,
        format=format,
        max_shard_size=max_shard_size,
    )
    path = None if output is None else os.fspath(output)
    writer = _choose_writer(path, settings, dry_run)
    loaded = load(model)
    read = [*loaded.check_files(), *filter(None, [settings.path])]
    target = found = None
    if like is not None:
        from converter.api.porting import Like, Options

        target = Like(like, Options(inputs, shapes, outputs, allow_missing, proof, search_progress))
        read += target.files
    elif inputs is not None or shapes or outputs or allow_missing:
        raise ConfigError("--inputs, --shape, --outputs and --allow-missing need a target; add --like")
    # A dry run does not mind an existing output, but it does mind an input in its place.
    may_replace, record = force or dry_run, Report(report, read, force)
    record.check([path] if path else [])
    with record.telling_refusals(loaded.label), _naming(loaded):
        if target:
            check_replaceable(shards.old_files(path, False) if path else [], read, may_replace)
            found = target.match(loaded, settings, _as_loaders_see_it(path, writer), layout)
        with collector_paused():
            plan = _plan_of(found) if found else make_plan(loaded, settings, _layout(settings.layout))
            if writer:
                fit(plan, writer, path or "", _layout(plan.layout))
            files = Output(plan, path, settings.max_shard_size, read, may_replace) if path else None
            result = Conversion(loaded, plan, files.paths if files else [], read, dry_run, 0.0, found)
            record.check(result.files)
            with record.staged({} if report is None else result.to_dict()):
                if files and dry_run:
                    files.check()
                elif files and writer:
                    files.write(writer, metadata_for(loaded, plan), progress)
    return result._replace(seconds=time.perf_counter() - started)


@contextmanager
def _naming(model: Model) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        raise ConversionError(*(f"{model.label}: {problem}" for problem in error.problems)) from error


def _plan_of(found: Match) -> Plan:
    from converter.frameworks import LAYOUTS
    from converter.mapping.porting.types import fit_types

    plan = found.plan()
    fit_types(plan, LAYOUTS[found.layout])
    return plan


def _as_loaders_see_it(path: str | None, writer: Writer | None) -> str | None:
    """The output's name, with the suffix of the format that it really has."""
    if path and writer and not path.lower().endswith(tuple(writer.suffixes)):
        return path + writer.suffixes[0]
    return path


def _layout(name: str | None) -> Layout | None:
    if name is None:
        return None
    from converter.frameworks import LAYOUTS

    return LAYOUTS[name]


def _choose_writer(path: str | None, config: Config, dry_run: bool) -> Writer | None:
    if not path and not dry_run:
        raise ConfigError("there is no output to write; name one, or ask for a dry run")
    if path and (os.path.isdir(path) or not os.path.basename(path)):
        raise OutputError(
            f"{path}: this is a folder; name the file, as in {os.path.join(path, 'model.safetensors')}"
        )
    if config.format:
        return find_writer(config.format)
    return writer_for_path(path) if path else None

"""`converter.convert`."""

from __future__ import annotations

import json
import os
import time
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.api.load import load
from converter.collector import collector_paused
from converter.errors import ConfigError, ConversionError, OutputError
from converter.mapping.config import Config, ConfigSource, load_config
from converter.mapping.plan import Plan
from converter.mapping.planner import make_plan
from converter.pipeline.fitting import fit
from converter.pipeline.provenance import metadata_for
from converter.pipeline.run import Output
from converter.pipeline.staging import text_staged
from converter.pipeline.stream import Progress
from converter.reader import Model, ModelSource
from converter.writers import Writer, find_writer, writer_for_path

if TYPE_CHECKING:
    from converter.mapping.layout import Layout


class Conversion(NamedTuple):
    """What `convert` did, or in a dry run would do.

    `files` are the paths written; with shards, the last is the index. `inputs` are the paths read.
    """

    model: Model
    plan: Plan
    files: list[str]
    inputs: list[str]
    dry_run: bool
    seconds: float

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
        }


def convert(
    model: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    config: ConfigSource | None = None,
    layout: str | None = None,
    like: str | os.PathLike[str] | None = None,
    dtype: object = None,
    dequantize: bool | None = None,
    fold_batchnorm: bool | None = None,
    batchnorm_epsilon: float | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    report: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Conversion:
    """Write a model's weights to `output`, whole or not at all. An argument overrides the config.

    Args:
        model: a path, an `hf://` address, bytes, or a loaded Model.
        output: the file to write; its suffix gives the format. A dry run needs none.
        config: a YAML or JSON file, a shipped config's name, or the same content as a dict.
        layout: pytorch, keras, flax, flax-linen or mlx.
        like: a checkpoint of the untrained target. The output gets exactly its keys.
        dtype: the type for floating-point weights: float16, bfloat16, float32 or float64.
        dequantize: turn quantised weights into floats. A layout always does.
        fold_batchnorm: fold each batch norm into the conv or linear layer before it.
        batchnorm_epsilon: the target's epsilon; variances are adjusted to it.
        format: safetensors, npz, hdf5 or a plugin's name.
        max_shard_size: bytes, or a size such as "2GB".
        dry_run: plan and check everything, but read no weights and write no output.
        report: a JSON file to receive the plan.
        force: replace existing files. An input is never replaced.
        progress: called with the bytes written so far and the bytes in all.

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
    with collector_paused():
        loaded = load(model)
        inputs = [*loaded.check_files(), *filter(None, [settings.path])]
        try:
            if like is None:
                plan = make_plan(loaded, settings, _layout(settings.layout))
            else:
                plan = _plan_like(loaded, like, settings, inputs)
            if writer:
                fit(plan, writer, path or "", _layout(plan.layout))
            # A dry run does not mind an existing output, but it does mind an input in its place.
            files = Output(plan, path, settings.max_shard_size, inputs, force or dry_run) if path else None
            result = Conversion(loaded, plan, files.paths if files else [], inputs, dry_run, 0.0)
            with _report(result, report, force):
                if files and dry_run:
                    files.check()
                elif files and writer:
                    files.write(writer, metadata_for(loaded, plan), progress)
        except ConversionError as error:
            raise ConversionError(*(f"{loaded.label}: {problem}" for problem in error.problems)) from error
    return result._replace(seconds=time.perf_counter() - started)


def _layout(name: str | None) -> Layout | None:
    if name is None:
        return None
    from converter.frameworks import LAYOUTS

    return LAYOUTS[name]


def _report(
    result: Conversion, path: str | os.PathLike[str] | None, force: bool
) -> AbstractContextManager[None]:
    if path is None:
        return nullcontext()
    if os.path.realpath(path) in map(os.path.realpath, result.files):
        raise OutputError(f"{os.fspath(path)}: the report and the output need different names")
    return text_staged(os.fspath(path), json.dumps(result.to_dict(), indent=2) + "\n", result.inputs, force)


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


def _plan_like(model: Model, like: str | os.PathLike[str], config: Config, inputs: list[str]) -> Plan:
    from converter.api.template import describe_template
    from converter.checkpoints import open_checkpoint
    from converter.mapping.matching import plan_for_target

    template = open_checkpoint(like)
    inputs += template.files
    return plan_for_target(model, describe_template(template), config)

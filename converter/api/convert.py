"""`converter.convert`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from converter.api.calls import public
from converter.api.conversion import Conversion
from converter.api.reporting import Report
from converter.api.sources import ModelSources, load_all
from converter.errors import ConfigError, ConversionError, OutputError
from converter.frameworks import FRAMEWORKS, layout_if_named, layout_name, layout_named
from converter.mapping.config import Config, ConfigSource, load_config
from converter.mapping.plan import Plan
from converter.mapping.planner import make_plan
from converter.pipeline import shards
from converter.pipeline.fitting import fitted
from converter.pipeline.provenance import EPSILON_KEY, metadata_for
from converter.pipeline.run import Output
from converter.pipeline.staging import check_replaceable
from converter.pipeline.stream import Progress
from converter.writers import Writer, find_writer, writer_for_path

if TYPE_CHECKING:
    from converter.mapping.match import Match


__all__ = ["Conversion", "convert"]


@public
def convert(
    model: ModelSources,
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
    calibrate: Any = None,
    proof: bool = True,
    dry_run: bool = False,
    report: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    search_progress: Progress | None = None,
) -> Conversion:
    """Write a model's weights to `output`, whole or not at all. An argument overrides the config.

    Args:
        model: a path, an `hf://` address, bytes, or a loaded Model. With `like`, also a list of them.
        output: the file to write; its suffix gives the format. A dry run needs none.
            With a Hugging Face config for `like`, it may be a folder.
        config: a YAML or JSON file, a shipped config's name, or the same content as a dict.
        layout: pytorch, keras, flax, flax-linen or mlx.
        like: the target, whose keys the output gets: `package.module:factory`, `file.py:factory` or a live
            model, which is left unchanged; a Hugging Face `config.json`, its folder or its `hf://` address;
            or a checkpoint of the untrained target, which proves nothing.
        dtype: the type for floating-point weights: float16, bfloat16, float32 or float64.
        dequantize: turn quantised weights into floats. A layout always does.
        fold_batchnorm: fold each batch norm into the conv or linear layer before it.
        batchnorm_epsilon: the target's epsilon; variances are adjusted to it.
        format: safetensors, npz, hdf5 or a plugin's name.
        max_shard_size: bytes, or a size such as "2GB".
        inputs, shapes, outputs, allow_missing, calibrate, proof: as for `load_into`.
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
        layout_name,
        layout=layout,
        dtype=dtype,
        dequantize=dequantize,
        fold_batchnorm=fold_batchnorm,
        batchnorm_epsilon=batchnorm_epsilon,
        format=format,
        max_shard_size=max_shard_size,
    )
    path = None if output is None else os.fspath(output)
    to_folder = _is_folder(path, like, settings)
    writer = _choose_writer(path, settings, dry_run, to_folder)
    loaded, *others = models = load_all(model)
    read = [*(file for each in models for file in each.check_files()), *filter(None, [settings.path])]
    read += [os.fspath(calibrate)] if isinstance(calibrate, str | os.PathLike) else []
    target = found = None
    if like is not None:
        from converter.api.filling import Options
        from converter.api.porting import Like

        options = Options(inputs, shapes, outputs, allow_missing, proof, search_progress, calibrate=calibrate)
        target = Like(like, options, to_folder)
        read += target.files
    elif inputs is not None or shapes or outputs or allow_missing:
        raise ConfigError("--inputs, --shape, --outputs and --allow-missing need a target; add --like")
    elif others:
        raise ConfigError("several ONNX files fill one model, which --like names; to convert each, use batch")
    # A dry run does not mind an existing output, but it does mind an input in its place.
    may_replace, record = force or dry_run, Report(report, read, force)
    config_path = None
    if path and to_folder and target and target.pretrained:
        record.check([path])
        path, config_path = _folder_files(path, target.pretrained.library, read, may_replace)
    record.check(list(filter(None, [path, config_path])))
    label = ", ".join(each.label for each in models)
    with record.telling_refusals(label), _naming(label):
        if target:
            check_replaceable(shards.old_files(path, False) if path else [], read, may_replace)
            found, text = target.find(models, settings, _as_loaders_see_it(path, writer), layout)
        if found:
            plan = _plan_of(found)
        else:
            plan = make_plan(loaded, settings, layout_if_named(settings.layout), list(FRAMEWORKS))
        if calibrate is not None and not found:
            from converter.api.calibrating import calibrated_plan

            plan = calibrated_plan(loaded, plan, calibrate)
        if writer:
            plan = fitted(plan, writer, path or "", layout_if_named(plan.layout), found is not None)
        limits = settings.max_shard_size, read, may_replace
        files = Output(plan, path, *limits) if path else None
        if path and config_path:
            from converter.pipeline.folders import FolderOutput

            files = FolderOutput(plan, path, (config_path, text), *limits)
        result = Conversion(loaded, plan, files.paths if files else [], read, dry_run, 0.0, found, others)
        record.check(result.files)
        with record.staged({} if report is None else result.to_dict()):
            if files and dry_run:
                files.check()
            elif files and writer:
                files.write(writer, metadata_for(models, plan) | _epsilon_of(plan), progress)
    return result._replace(seconds=time.perf_counter() - started)


def _is_folder(path: str | None, like: object, config: Config) -> bool:
    """Whether the output is a Hugging Face folder."""
    if not path or like is None:
        return False
    from converter.pretrained.configs import names_config

    is_bare = not (os.path.splitext(path)[1] or config.format)
    return (os.path.isdir(path) or not os.path.basename(path) or is_bare) and names_config(like, True)


def _folder_files(folder: str, library: str, inputs: Sequence[str], force: bool) -> tuple[str, str]:
    """The paths of the weights and of the config."""
    from converter.pipeline.folders import check_folder
    from converter.pretrained.configs import CONFIG_NAME
    from converter.pretrained.saving import WEIGHTS_NAMES

    weights, config = os.path.join(folder, WEIGHTS_NAMES[library]), os.path.join(folder, CONFIG_NAME)
    check_folder(weights, config, inputs, force)
    return weights, config


@contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        raise ConversionError(*(f"{label}: {problem}" for problem in error.problems)) from error


def _epsilon_of(plan: Plan) -> dict[str, str]:
    """For the metadata, so that `refit` can fold the restored batch norms again."""
    found = {layer.attributes["epsilon"] for layer in plan.layers if layer.kind == "batch_norm"}
    is_needed = any("restored" in layer.attributes for layer in plan.layers)
    return {EPSILON_KEY: repr(found.pop())} if is_needed and len(found) == 1 and None not in found else {}


def _plan_of(found: Match) -> Plan:
    from converter.mapping.porting.types import with_loadable_types

    return with_loadable_types(found.plan(), layout_named(found.layout))


def _as_loaders_see_it(path: str | None, writer: Writer | None) -> str | None:
    """The output's name, with the suffix of the format that it really has."""
    if path and writer and not path.lower().endswith(tuple(writer.suffixes)):
        return path + writer.suffixes[0]
    return path


def _choose_writer(path: str | None, config: Config, dry_run: bool, to_folder: bool) -> Writer | None:
    if to_folder:
        if config.format not in (None, "safetensors"):
            raise ConfigError(
                f"{path}: from_pretrained reads safetensors, not {config.format}; leave out --format"
            )
        return find_writer("safetensors")
    if not path and not dry_run:
        raise ConfigError("there is no output to write; name one, or ask for a dry run")
    if path and (os.path.isdir(path) or not os.path.basename(path)):
        raise OutputError(
            f"{path}: this is a folder; name the file, as in {os.path.join(path, 'model.safetensors')}"
        )
    if config.format:
        return find_writer(config.format)
    return writer_for_path(path) if path else None

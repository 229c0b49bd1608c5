"""`converter.refit`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, NamedTuple

from converter.api.calls import public
from converter.api.load import load
from converter.api.tuned import Solved, Tuned, from_checkpoint
from converter.checkpoints import is_checkpoint_path
from converter.errors import ConfigError, ConversionError, OutputError
from converter.frameworks import layout_name
from converter.mapping.config import ConfigSource, load_config
from converter.pipeline.staging import check_replaceable
from converter.pipeline.stream import Progress
from converter.reader import Model, ModelSource
from converter.reader.loading import TEXT_FORMS
from converter.refitting.goals import Unfit
from converter.refitting.ranges import refuse_calibrated
from converter.refitting.writing import NewFiles, output_paths
from converter.text import collapsed, counted, printable

__all__ = ["Refit", "refit"]


class Refit(NamedTuple):
    """What `refit` did, or in a dry run would do. Printed, it is the summary.

    Attributes:
        files: the paths written; the last is the model, and any others are its external data.
        changed: the stored tensors that have new values.
        added: the tensors that the file gained, each with the one that it was parted from.
        folded: the tuned keys that have no tensor of their own, and went into their neighbours.
        followed: the stored tensors that no key names, and that changed as copies of others.
        kept: the keys that the weights lack, and that keep the old file's values.
        ignored: the tuned keys that were left out, since no output of the file depends on them.
        quantisation_errors: by weight, its largest error as a share of its largest magnitude.
        rounded_away: the quantised weights whose rounding error is over half of their change in tuning.
        proved: whether the new file was compared with the tuned model.
        in_stretches: whether that comparison restarted inside the graph, and so was not end to end.
    """

    files: list[str]
    changed: Sequence[str]
    added: Mapping[str, str] = MappingProxyType({})
    folded: Sequence[str] = ()
    followed: Sequence[str] = ()
    kept: Sequence[str] = ()
    ignored: Sequence[str] = ()
    quantisation_errors: Mapping[str, float] = MappingProxyType({})
    proved: bool = False
    dry_run: bool = False
    seconds: float = 0.0
    in_stretches: bool = False
    rounded_away: Sequence[str] = ()

    def summary(self) -> list[str]:
        data = f" and {counted(len(self.files) - 1, 'data file')}" if self.files[1:] else ""
        amount = f"{self.files[-1]}{data}, with new values in {counted(len(self.changed), 'tensor')}"
        first = f"Would write {amount}" if self.dry_run else f"Wrote {amount}, in {self.seconds:.2f} s"
        return [first, *self._details()]

    def _details(self) -> Iterator[str]:
        if self.folded:
            yield f"Folded {counted(len(self.folded), 'tuned tensor')} into the layers beside them"
        for title, names in (
            (
                "Separated, since the nodes that shared them now need different values",
                list(dict.fromkeys(self.added.values())),
            ),
            ("Changed as copies of other tensors", self.followed),
            ("Kept their old values", self.kept),
            ("Left out, since the file has no use for them", self.ignored),
        ):
            if names:
                yield f"{title}, {counted(len(names), 'tensor')}:"
                yield from (f"  {row}" for row in collapsed(names))
        if errors := self.quantisation_errors:
            worst = max(errors, key=errors.__getitem__)
            yield (
                f"Quantised {counted(len(errors), 'weight')} again; the largest error is "
                f"{errors[worst]:.2%} of a weight's largest magnitude, in {worst!r}"
            )
        if self.rounded_away:
            yield (
                f"Warning: in {len(self.rounded_away):,} of them, rounding loses much of your tuning, "
                "which is small beside the quantisation step. Evaluate the new file before you use it"
            )
        caveat = ", apart from that error" if errors else ""
        if self.in_stretches:
            yield (
                "Proved in stretches: the new file agrees with your model on each stretch of the graph"
                f"{caveat}, but not end to end"
            )
        elif self.proved:
            yield f"Proved: the new file gives the outputs of your model{caveat}"
        else:
            yield "Unproved: no model was run. To prove the new file, use --like module:factory"

    def __str__(self) -> str:
        return "\n".join(map(printable, self.summary()))

    def __repr__(self) -> str:
        return (
            f"Refit({self.files[-1]!r}, {counted(len(self.changed), 'changed tensor')}, proved={self.proved})"
        )


@public
def refit(
    model: ModelSource,
    weights: object,
    output: str | os.PathLike[str],
    *,
    config: ConfigSource | None = None,
    layout: str | None = None,
    like: object = None,
    dtype: object = None,
    dequantize: bool | None = None,
    fold_batchnorm: bool | None = None,
    batchnorm_epsilon: float | None = None,
    inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    allow_missing: Sequence[str] | None = None,
    proof: bool = True,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    search_progress: Progress | None = None,
) -> Refit:
    """Write a copy of an ONNX model that has other weights, and is otherwise the same byte for byte.

    The options are those that made the port, as for `convert`.

    Args:
        model: a path, an `hf://` address, bytes, or a loaded Model.
        weights: a checkpoint's path; or a live model, which is left unchanged.
        output: the ONNX file to write. Its external data goes beside it.
        like: with a checkpoint, the model that it belongs to, or a template of it.
        allow_missing: patterns for the keys that either side may lack. The file keeps its values for them.
        dry_run: check everything, the proof too, but leave no file.
        force: replace existing files. An input is never replaced.

    Raises:
        WeightportError: always before anything at `output` has changed.
    """
    started, path = time.perf_counter(), os.fspath(output)
    if os.path.isdir(path) or not os.path.basename(path):
        raise OutputError(
            f"{path}: this is a folder; name the file, as in {os.path.join(path, 'model.onnx')}"
        )
    if os.path.splitext(path)[1].lower() in TEXT_FORMS or is_checkpoint_path(path):
        raise OutputError(f"{path}: refit writes binary ONNX; name the file with .onnx")
    if isinstance(model, list | tuple):
        raise ConfigError("refit takes one ONNX file at a time")
    settings = load_config(
        config,
        layout_name,
        layout=layout,
        dtype=dtype,
        dequantize=dequantize,
        fold_batchnorm=fold_batchnorm,
        batchnorm_epsilon=batchnorm_epsilon,
    )
    loaded = load(model)
    trial = {"inputs": inputs, "shapes": shapes, "outputs": outputs}
    tuned = Tuned(weights, like, settings, layout, trial, allow_missing, proof, search_progress)
    read = [*loaded.check_files(checksums=True), *filter(None, [settings.path]), *tuned.files]
    check_replaceable(output_paths(loaded, path), read, force or dry_run)
    in_stretches = False
    with ExitStack() as stack:
        try:
            solved = _solved(loaded, tuned, stack)
            files = NewFiles(solved.parted, solved.solution.new, path)
            with files.staged(read, force, dry_run, progress) as staged:
                if solved.prove:
                    with load(staged) as new:
                        in_stretches = solved.prove(new)
        except ConversionError as error:
            raise ConversionError(*(f"{loaded.label}: {problem}" for problem in error.problems)) from error
    seconds = time.perf_counter() - started
    return _result(solved, files)._replace(dry_run=dry_run, seconds=seconds, in_stretches=in_stretches)


def _solved(model: Model, tuned: Tuned, stack: ExitStack) -> Solved:
    try:
        if tuned.runs_a_model:
            from converter.api.tuned_model import from_model

            solved = stack.enter_context(from_model(model, tuned))
        else:
            solved = from_checkpoint(model, tuned)
    except Unfit:
        refuse_calibrated(model)  # That is the deeper cause.
        raise
    if solved.solution.new:
        refuse_calibrated(model)
    return solved


def _result(solved: Solved, files: NewFiles) -> Refit:
    parted, solution = solved.parted, solved.solution
    return Refit(
        files.paths,
        [name for name in parted.model.tensors if name in files.changed],
        {name: parted.original(name) for name in files.added},
        solved.folded,
        [name for name in solved.followed if name in files.changed],
        solved.kept,
        solved.ignored,
        solution.errors,
        solved.prove is not None,
        rounded_away=[name for name in solution.errors if name in solution.rounded_away],
    )

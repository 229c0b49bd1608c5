"""Runs a generated model beside onnxruntime: at two batch sizes, other open sizes, and other branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from converter.errors import ConversionError, ModelError
from converter.generation.batching import batch_axis
from converter.generation.program import Body
from converter.proof.failures import shapes_of
from converter.proof.inputs import Feed, Trial, branch_feeds, candidate_feeds, fresh_feed, rescaled_feeds
from converter.proof.judging import ATOL, Comparison, Tolerance
from converter.proof.live import LiveModel, RunError
from converter.proof.proving import compare
from converter.proof.reference import Reference
from converter.proof.result import OutputCheck, Verification
from converter.proof.roles import is_fixed
from converter.reader import ValueInfo
from converter.tensor import Array, Shape

_MOST_FEEDS = 8
# As shares of an output's largest element: what is surely rounding, and what may be.
_ROUNDING, _SLIGHT = 2e-5, 5e-2


class Proof:
    """`shapes` lists the inputs on which the two agreed."""

    def __init__(
        self, reference: Reference, live: LiveModel, trial: Trial, program: Body, dtype: str
    ) -> None:
        self._reference, self._live, self._trial, self._program = reference, live, trial, program
        self._stored, self._rounding = [dtype], _ROUNDING
        self._last: tuple[Feed, dict[str, Array]] | None = None
        # The generated model keeps the file's axis order, so no other may pass.
        live.channels_last = False
        self.shapes: list[dict[str, Shape]] = []

    def run(self) -> None:
        """Raises ConversionError if they differ, and ModelError if no inputs were found that run."""
        first = self._first()
        if any(batch_axis(var.shape) is not None for var in self._program.inputs):
            self._require_batch([first, fresh_feed(self._reference, self._trial, first, 0)])
        seen = [(first.shapes, first.recipe.settings)]
        for feed in self._others(first):
            if (
                (feed.shapes, feed.recipe.settings) not in seen
                and len(self.shapes) < _MOST_FEEDS
                and self._runs(feed)
            ):
                seen.append((feed.shapes, feed.recipe.settings))
                self._require(feed, self._compare(feed), may_be_unstable=True)
        if (masked := self._masked(first)) and self._runs(masked):
            self._require(masked, self._compare(masked), may_be_unstable=True)

    def _first(self) -> Feed:
        errors, last, doubtful = [], None, None
        for candidate in candidate_feeds(self._reference, self._live, self._trial):
            if last is candidate.onnx:
                continue
            last = candidate.onnx
            first = candidate._replace(
                ported=last, recipe=candidate.recipe._replace(moves={}, omitted=frozenset())
            )
            try:
                self._reference.run(first.onnx)
            except ModelError as error:
                errors.append(error)
                continue
            for feed in self._ranges(first):
                if not (result := self._compare(feed)).unstable:
                    self._require(feed, result)
                    return feed
            doubtful = doubtful or first
            if self._runs(first):
                break
        if doubtful is None:
            raise errors[0]
        self._require(doubtful, self._compare(doubtful))
        return doubtful

    def _ranges(self, first: Feed) -> Iterator[Feed]:
        """Where the first is only slightly off, those in which the two agree better go before it."""
        slightly_off: list[tuple[float, Feed]] = []
        for feed in filter(self._runs, chain([first], rescaled_feeds(self._reference, self._trial, first))):
            checks = self._plain_checks(feed, self._outputs(feed))
            error = max(check.relative_error for check in checks)
            if all(check.passed for check in checks) or (error > _SLIGHT and not slightly_off):
                yield feed
            else:
                slightly_off.append((error, feed))
        yield from (feed for _, feed in sorted(slightly_off, key=lambda pair: pair[0]))

    def _runs(self, feed: Feed) -> bool:
        with suppress(ModelError):
            outputs = self._reference.run(feed.onnx).values()
            return not any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs)
        return False

    def _others(self, first: Feed) -> Iterator[Feed]:
        reference, trial = self._reference, self._trial
        if trial.inputs is None:
            # JAX compiles anew for each shape, so one feed changes both where the file allows it.
            both = self._resized(first, 2, 3)
            yield from (
                [both] if self._runs(both) else [self._resized(first, 2, 0), self._resized(first, 1, 32)]
            )
        else:
            axes = {
                value.name: _batch_axes(value, first.shapes[value.name]) for value in reference.model.inputs
            }
            twice = {name: _joined([a, a], [*axes[name], None][0]) for name, a in first.onnx.items()}
            yield first._replace(onnx=twice, ported=twice)
        has_caches = any(role.kind == "cache" for role in reference.roles.values())
        if has_caches or any(op.bodies for op in reference.graph.ops):
            yield from branch_feeds(reference, trial, first)

    def _resized(self, first: Feed, batch: int, more: int) -> Feed:
        inputs = self._reference.model.inputs
        shapes = {value.name: _changed(value, first.shapes[value.name], batch, more) for value in inputs}
        blank = first._replace(onnx={name: np.broadcast_to(0, shape) for name, shape in shapes.items()})
        return fresh_feed(self._reference, self._trial._replace(shapes=None), blank, 1)

    def _masked(self, first: Feed) -> Feed | None:
        """With the last position hidden."""
        arrays = dict(first.onnx)
        for name, role in self._reference.roles.items():
            if role.kind == "mask" and self._trial.inputs is None and arrays[name].shape[-1:] > (1,):
                arrays[name] = arrays[name].copy()
                arrays[name][..., -1] = arrays[name][..., -1] == 0
        is_new = any(arrays[name] is not array for name, array in first.onnx.items())
        return first._replace(onnx=arrays, ported=arrays) if is_new else None

    def _outputs(self, feed: Feed) -> list[Array]:
        try:
            if self._last is None or self._last[0] is not feed:
                self._live.build(feed)
                self._last = feed, self._live.run(feed.ported)
            return list(self._last[1].values())
        except RunError as error:
            raise ConversionError(*(f"the generated {problem}" for problem in error.problems)) from error

    def _output_names(self, feed: Feed) -> list[str]:
        """A file may list an output twice, and a sequence has a name for each of its parts."""
        names, parts = [value.name for value in self._reference.model.outputs], self._reference.run(feed.onnx)
        return names if set(names) == set(parts) else list(parts)

    def _named(self, feed: Feed, outputs: Sequence[Array]) -> dict[str, Array]:
        expected, actual = self._reference.run(feed.onnx), dict(zip(self._output_names(feed), outputs))
        for name, array in actual.items():
            if array.shape != expected[name].shape:
                shapes = f"{list(array.shape)}, where onnxruntime gives {list(expected[name].shape)}"
                raise ConversionError(
                    f"on {shapes_of(feed.onnx)}, the generated model gives {name!r} the shape {shapes}"
                )
        return actual

    def _plain_checks(self, feed: Feed, outputs: Sequence[Array]) -> list[OutputCheck]:
        actual, tolerance = self._named(feed, outputs), Tolerance(0, self._rounding)
        expected = self._reference.run(feed.onnx).items()
        return [
            Comparison(name, wanted, actual.get(name), False, tolerance).check() for name, wanted in expected
        ]

    def _compare(self, feed: Feed, outputs: Sequence[Array] | None = None) -> Verification:
        """Measuring what rounding can do takes many runs, so it is done only for a new largest error."""
        given = self._outputs(feed) if outputs is None else outputs
        result = Verification(self._plain_checks(feed, given), feed.shapes, 0, self._rounding)
        if not result:
            places = list(self._last[1]) if self._last else []
            actual, pairing = dict(zip(places, given)), dict(zip(self._output_names(feed), places))
            if result := compare(
                self._reference, self._live, feed, actual, pairing, Tolerance(), self._stored
            ):
                seen = (
                    min(3 * check.error, check.allowed) / check.scale
                    for check in result.outputs
                    if check.scale > 100 * ATOL
                )
                self._rounding = max([self._rounding, *(error for error in seen if error < _SLIGHT)])
        return result

    def _require(self, feed: Feed, result: Verification, may_be_unstable: bool = False) -> None:
        if result:
            self.shapes += [] if feed.shapes in self.shapes else [feed.shapes]
        elif not (result.unstable and may_be_unstable):
            failed = [f"  {check}" for check in result.outputs if not check.passed]
            advice = [
                "Rounding alone moves the file's outputs that far; give it real inputs, with --inputs."
            ] * result.unstable
            lines = [
                f"the generated model differs from onnxruntime on {shapes_of(feed.onnx)}",
                *failed,
                *advice,
            ]
            raise ConversionError("\n".join(lines))

    def _require_batch(self, feeds: Sequence[Feed]) -> None:
        """The file takes one sample at a time, and the model takes them together."""
        if feeds[0].is_noisy or not self._runs(feeds[1]):
            return
        axes = dict(zip(feeds[0].onnx, (batch_axis(var.shape) for var in self._program.inputs)))
        # What the samples share must be the same for both.
        second = {name: (feeds[0] if axis is None else feeds[1]).onnx[name] for name, axis in axes.items()}
        feeds = [feeds[0], feeds[0]._replace(onnx=second, ported=second)]
        both = {name: _joined([feed.onnx[name] for feed in feeds], axis) for name, axis in axes.items()}
        outputs = self._outputs(together := feeds[0]._replace(onnx=both, ported=both))
        for at, feed in enumerate(feeds):
            own = [
                _sample(array, batch_axis(var.shape), at)
                for array, var in zip(outputs, self._program.results)
            ]
            self._require(together, self._compare(feed, own), may_be_unstable=True)


def _joined(arrays: Sequence[Array], axis: int | None) -> Array:
    return arrays[0] if axis is None else np.concatenate(arrays, axis)


def _sample(array: Array, axis: int | None, position: int) -> Array:
    return array if axis is None else array.take([position], axis)


def _batch_axes(value: ValueInfo, shape: Shape) -> list[int]:
    return [
        axis
        for axis, (dim, size) in enumerate(zip(value.shape or (), shape))
        if not is_fixed(dim) and size == 1
    ][:1]


def _changed(value: ValueInfo, shape: Shape, batch: int, more: int) -> Shape:
    """With that batch size, and with every other open size longer by `more`."""
    axes, dims = _batch_axes(value, shape), value.shape or shape
    return tuple(
        batch if at in axes else size if is_fixed(dims[at]) or size < 2 else size + more
        for at, size in enumerate(shape)
    )

"""What a verification found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from converter.proof.outputs import advice_on_outputs
from converter.tensor import Shape
from converter.text import printable

# Below this, inputs far from a model's own range may be all that is wrong.
_SMALL_ERROR = 1e-2


class OutputCheck(NamedTuple):
    """One ONNX output against the port's.

    `error` is the largest absolute difference that is past its allowance, or else the largest of all, and
    `allowed` is that element's allowance. `scale` is the largest magnitude in the ONNX output.
    `problem` says why the two could not be compared; `error` is then infinite.
    """

    name: str
    shape: Shape
    error: float
    scale: float
    allowed: float
    problem: str | None = None
    is_missing: bool = False

    @property
    def passed(self) -> bool:
        return self.problem is None and self.error <= self.allowed

    @property
    def relative_error(self) -> float:
        return self.error / self.scale if self.scale else self.error

    @property
    def finding(self) -> str:
        figures = f"error {self.error:.1e} ({self.relative_error:.1e} relative), allowed {self.allowed:.1e}"
        return f"{list(self.shape)}: {self.problem or figures}"

    def __str__(self) -> str:
        return f"output {self.name!r} {self.finding}"


class Divergence(NamedTuple):
    """The first module to go wrong: its `path` in the port, and the ONNX `node` if one corresponds."""

    path: str
    node: str | None
    cause: str


class Verification(NamedTuple):
    """True if every output is within its tolerance. `inputs` has the shapes that the port was given.

    `unstable` says that on these inputs, rounding alone moves the ONNX model too far for a verdict.
    `cuts` are the checks of inner values, if the models were compared in stretches. `notes` say what a match
    does not cover.
    """

    outputs: list[OutputCheck]
    inputs: dict[str, Shape]
    atol: float
    rtol: float
    divergence: Divergence | None = None
    unstable: bool = False
    cuts: Sequence[OutputCheck] = ()
    notes: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.outputs) and all(check.passed for check in (*self.outputs, *self.cuts))

    @property
    def only_lacks_outputs(self) -> bool:
        return not self and all(output.passed or output.is_missing for output in self.outputs)

    def __str__(self) -> str:
        verdict = "The port matches the ONNX model." if self else "The port does not match the ONNX model."
        return "\n".join([verdict, *self.findings()])

    def findings(self) -> list[str]:
        """The lines of the report that follow its verdict."""
        return list(map(printable, self._lines()))

    def __repr__(self) -> str:
        return str(self)

    def _lines(self) -> Iterator[str]:
        yield from (f"  input {name!r} {list(shape)}" for name, shape in self.inputs.items())
        yield from (f"  {cut.name} {cut.finding}" for cut in self.cuts)
        yield from (f"  {output}" for output in self.outputs)
        yield from self.notes
        if self.unstable:
            yield "On these inputs, rounding alone changes the ONNX model's output by more than is allowed."
            yield "Give it inputs in the range that it was trained on, with --inputs."
        elif any(output.is_missing for output in self.outputs) and not self.divergence:
            advice = advice_on_outputs([output.name for output in self.outputs if output.passed])
            yield f"Return every output; or, {advice}"
        elif self.divergence:
            path, node, cause = self.divergence
            counterpart = f" (ONNX node {node!r})" if node else ""
            yield f"First layer to diverge: {path or '(the model itself)'}{counterpart}"
            yield f"Likely cause: {cause}"
            if all(check.relative_error < _SMALL_ERROR for check in (*self.outputs, *self.cuts)):
                yield "The error is small. If the inputs were noise, try real ones first, with --inputs."
        elif not self:
            yield "No layer could be blamed. Check the steps after the last, and the order of the outputs."
        elif any(0 < output.scale < 100 * self.atol for output in self.outputs):
            yield "An output is hardly larger than atol, so this proves little. Try realistic inputs."

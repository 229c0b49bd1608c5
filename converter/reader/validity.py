"""Tells a model's fault from ours, by asking onnx and onnxruntime. That is slow, so it follows a failure."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from converter.errors import ModelError
from converter.reader.model import Model
from converter.reader.sessions import session_options
from converter.text import elide

if TYPE_CHECKING:
    import onnx


@contextmanager
def invalidity_named(model: Model) -> Iterator[None]:
    """For code that takes each node to fit its operator. If they all do, its exception goes on as it is."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        if (problem := _first_problem(model) or _runtime_problem(model)) is None:
            raise
        raise ModelError(f"{model.label}: the model is not valid ONNX: {problem}") from error


def _first_problem(model: Model) -> str | None:
    import onnx

    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, model.opsets
    try:
        proto = onnx.load_from_string(bytes(model.data))
        # The check of a whole model would also refuse harmless things, such as an output with no shape.
        graphs = [proto.graph]
        for graph in graphs:
            for node in graph.node:
                graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
                onnx.checker.check_node(_without_bodies(node), context)
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True, data_prop=True)
    except Exception as error:  # The parser, the checker and the inference each have their own.
        return _one_line(error)
    return None


def _runtime_problem(model: Model) -> str | None:
    """Only onnxruntime has the schemas of its own operators. It is given no files to open."""
    if "com.microsoft" not in model.domains or model.external_locations:
        return None
    import onnxruntime

    try:
        onnxruntime.InferenceSession(bytes(model.data), session_options(), ["CPUExecutionProvider"])
    except Exception as error:
        # A missing kernel, for one, is no fault of the model.
        if type(error).__name__ == "InvalidGraph":
            return _one_line(error)
    return None


def _one_line(error: Exception) -> str:
    return elide(" ".join(str(error).split()), 300)


def _without_bodies(node: onnx.NodeProto) -> onnx.NodeProto:
    """A body uses outer values, which the check of one node does not know."""
    bare = type(node)()
    bare.CopyFrom(node)
    for attribute in bare.attribute:
        if attribute.HasField("g"):
            attribute.g.Clear()
            attribute.g.name = attribute.name
    return bare

"""Runs the ONNX model in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from converter.errors import ModelError, import_extra
from converter.proof.failures import cause_of, shapes_of
from converter.reader import Model
from converter.tensor import Array
from converter.tensor.stored import map_file

_FATAL_ONLY = 4
_ADVICE = "\nIf it needs other inputs, give them with --shape or --inputs."


def run_outputs(model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, value in _run(model, inputs, ()).items():
        parts = (
            {f"{name}.{i}": part for i, part in enumerate(value)} if type(value) is list else {name: value}
        )
        if not all(map(_is_real_array, parts.values())):
            raise ModelError(
                f"{model.label}: output {name!r} is not made of real numbers, so cannot be compared"
            )
        arrays |= parts
    return arrays


def run_inner_values(model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs, and every numeric value of the main graph that depends on them."""
    computed = dict.fromkeys(inputs)
    for node in model.topological_order():
        if any(name in computed for name in node.reads()):
            computed |= dict.fromkeys(filter(None, node.outputs))
    visible = {*inputs, *(output.name for output in model.outputs)}
    values = {**inputs, **_run(model, inputs, [name for name in computed if name not in visible])}
    return {name: value for name, value in values.items() if _is_real_array(value)}


def _is_real_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _run(model: Model, inputs: Mapping[str, Array], exposed: Sequence[str]) -> dict[str, Any]:
    runtime = import_extra("onnxruntime", "onnxruntime", "verifying")
    paths = model.check_files()
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The graph as written is the truth: some optimisations approximate.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    data, folder = model.data, model.folder
    source: str | bytes
    if model.path and not exposed and not isinstance(data, bytes):
        source = model.path
    else:
        source = bytes(data) + _more_outputs(exposed)
        if folder and (locations := model.external_locations):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
            # Given only a folder, onnxruntime refuses the links of the Hugging Face cache.
            files = [np.frombuffer(map_file(path), np.uint8) for path in paths[-len(locations) :]]
            options.add_external_initializers_from_files_in_memory(locations, files, [f.size for f in files])
    try:
        session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, dict(inputs))))
    except Exception as error:  # onnxruntime's errors have no common base.
        shapes, cause = shapes_of(inputs), cause_of(error)
        raise ModelError(f"{model.label}: onnxruntime cannot run it on {shapes}: {cause}{_ADVICE}") from error


def _more_outputs(names: Sequence[str]) -> bytes:
    """Protobuf merges messages that follow one another, so the model need not be parsed."""
    if not names:
        return b""
    onnx = import_extra("onnx", "onnxruntime", "verifying")
    graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in names])
    encoded: bytes = onnx.ModelProto(graph=graph).SerializeToString()
    return encoded

"""Exports the zoo's source models to ONNX with random weights, with their names or without."""

import contextlib
import io
import logging
import random
import warnings
from pathlib import Path

import onnx
import torch
from torch import nn

from . import ARCHITECTURES

EXPORTERS = ("torchscript", "dynamo")


def export(name, exporter, stripped, folder) -> Path:
    """Write NAME-EXPORTER-named.onnx or NAME-EXPORTER-stripped.onnx. A named file in `folder` is reused."""
    named = Path(folder) / f"{name}-{exporter}-named.onnx"
    if not named.exists():
        named.write_bytes(_run_exporter(name, exporter))
    if not stripped:
        return named
    path = named.with_name(f"{name}-{exporter}-stripped.onnx")
    onnx.save(strip_names(onnx.load(named)), path)
    return path


def randomised_source(name):
    """The source model with the weights that `export` writes."""
    model = ARCHITECTURES[name].source()
    generator = torch.Generator().manual_seed(0)
    for path, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            owner, _, role = path.rpartition(".")
            _randomise(tensor, model.get_submodule(owner), role, generator)
    return model


def _randomise(tensor, owner, role, generator):
    """Keep activations near unit size, so that no layer saturates or fades from the output."""
    if tensor.ndim == 1 and role in ("weight", "running_var"):
        tensor.uniform_(0.6, 1.4, generator=generator)
    elif tensor.ndim == 1:
        tensor.normal_(0, 0.2, generator=generator)
    elif isinstance(owner, nn.Embedding) or "weight" not in role:
        tensor.normal_(0, 1, generator=generator)
    else:
        tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)


def _run_exporter(name, exporter):
    model, inputs = randomised_source(name), ARCHITECTURES[name].inputs()
    # With gradients off, the stock transformer layers take a fused path that neither exporter handles.
    with _quiet(), torch.enable_grad():
        if exporter == "dynamo":
            program = torch.onnx.export(model, inputs, dynamo=True, verbose=False)
            return program.model_proto.SerializeToString()
        if exporter == "torchscript":
            file = io.BytesIO()
            torch.onnx.export(model, inputs, file, dynamo=False, opset_version=17)
            return file.getvalue()
    raise ValueError(f"exporter must be one of {EXPORTERS}, not {exporter!r}")


@contextlib.contextmanager
def _quiet():
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def strip_names(model):
    """Leave only structure and values: no name, note or order of initializers says what a weight is."""
    generator = random.Random(0)
    aliases = {"": ""}  # the empty name marks an absent optional input

    def alias(name):
        return aliases.setdefault(name, f"{generator.getrandbits(48):012x}")

    for message in _messages(model):
        for field in ("doc_string", "metadata_props"):
            if hasattr(message, field):
                message.ClearField(field)
        if isinstance(message, onnx.GraphProto | onnx.NodeProto | onnx.TensorProto | onnx.ValueInfoProto):
            message.name = alias(message.name)
        if isinstance(message, onnx.NodeProto):
            message.input[:] = map(alias, list(message.input))
            message.output[:] = map(alias, list(message.output))

    # The names are random, so sorting by them shuffles. value_info would repeat the initializers' order.
    model.graph.initializer.sort(key=lambda tensor: tensor.name)
    model.graph.value_info.sort(key=lambda value: value.name)
    return model


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(child)

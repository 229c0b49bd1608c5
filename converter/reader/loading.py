"""Opens a model from a path or from bytes, and names the cause if it cannot."""

from __future__ import annotations

import os
from typing import TypeAlias

from converter.errors import ModelError
from converter.paths import absolute
from converter.reader.diagnosis import other_format, placeholder_cause
from converter.reader.model import Model
from converter.reader.wire import Data, WireError
from converter.tensor import MappedFile
from converter.text import elide

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Model

TEXT_FORMS = {
    **dict.fromkeys([".txtpb", ".textproto", ".prototxt", ".pbtxt"], "textproto"),
    **dict.fromkeys([".json", ".onnxjson"], "json"),
    **dict.fromkeys([".onnxtxt", ".onnxtext"], "onnxtxt"),
}
# Exporters put functions in these domains, and no runtime has operators there.
_FUNCTION_PREFIXES = ("pkg.onnxscript", "pkg.torch", "pkg.transformers", "torch.nn.")
_FUNCTION_DOMAINS = ("local", "this", "__main__")
# IR 3 requires them too, but some of its exporters wrote none.
_FIRST_IR_WITH_OPSETS = 4
_HEAD_BYTES = 1024


def load(source: ModelSource, external_data: str | os.PathLike[str] | None = None) -> Model:
    """Open an ONNX model, given as a path or as bytes, without reading its weights.

    `external_data` is the folder that holds its data files; the default is the model's own folder.
    """
    if isinstance(source, Model):
        return source
    folder = None if external_data is None else absolute(os.fspath(external_data))
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(MappedFile(bytes(source)), "<bytes>", None, folder)
    label = path = os.fspath(source)
    file = MappedFile.open(path)
    form = TEXT_FORMS.get(os.path.splitext(path)[1].lower())
    if form and not placeholder_cause(file.data[:_HEAD_BYTES]):
        file = MappedFile(_from_text(file.data, form, label), file.origin)
    model = _decode(file, label, path, folder or absolute(os.path.dirname(path)))
    model.is_text = form is not None
    return model


def _decode(file: MappedFile, label: str, path: str | None, folder: str | None) -> Model:
    data = file.data
    head = data[:_HEAD_BYTES]
    if cause := placeholder_cause(head):
        raise ModelError(f"{label}: the file is {cause}")
    # Every ONNX writer starts with the IR version.
    starts_as_onnx = head[0] == 0x08
    try:
        model = Model(file, label, path, folder)
    except (WireError, ModelError) as error:
        if found := other_format(head):
            cause = f"this is {found}, not an ONNX model"
        elif isinstance(error, ModelError):
            raise
        elif not starts_as_onnx:
            cause = "this is not an ONNX model"
        elif error.wanted and error.position == len(data):
            cause = f"the file is truncated: it has {len(data):,} bytes, and needs at least {error.wanted:,}"
        else:
            cause = f"the file is corrupt or truncated near byte {error.position:,}"
        raise ModelError(f"{label}: {cause}") from error
    _check_nothing_is_cut(model)
    return model


def _check_nothing_is_cut(model: Model) -> None:
    """Opsets and functions follow the graph, and a cut between two fields is still valid protobuf."""
    if not model.opsets and model.ir_version >= _FIRST_IR_WITH_OPSETS:
        raise ModelError(f"{model.label}: the file is truncated: it ends before its list of opsets")
    local_domains = {*_FUNCTION_DOMAINS, *(function.domain for function in model.functions)}
    for node in model.undefined_calls():
        if node.domain in local_domains or node.domain.startswith(_FUNCTION_PREFIXES) or node.overload:
            called = f"{node.domain}.{node.op_type}"
            missing = f"node {node.name!r} calls the function {called!r}, which the file does not define"
            raise ModelError(f"{model.label}: the file is truncated: {missing}")


def _from_text(data: Data, form: str, label: str) -> bytes:
    import onnx

    try:
        binary: bytes = onnx.load_model_from_string(data[:].decode("utf-8-sig"), form).SerializeToString()
    except Exception as error:  # Each of the three parsers has its own error types.
        raise ModelError(
            f"{label}: this is not an ONNX model in {form} form: {elide(str(error), 200)}"
        ) from error
    return binary

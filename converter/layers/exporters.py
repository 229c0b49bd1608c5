"""What PyTorch's two exporters leave behind about the module that they exported."""

from __future__ import annotations

import re

from converter.graph import Op
from converter.graph.values import PARAMETER_PATH
from converter.reader import Model

_SIGNATURE_ENTRY = re.compile(r"^(\w+): (?:PARAMETER|BUFFER) target='([^']*)'", re.MULTILINE)
_LITERAL = re.compile(r"(?:^|/)Constant(?:OfShape)?(?:_\d+)?_output_0$")


class Traces:
    """`state` holds the module's parameter and buffer names. Only torch.export records them."""

    def __init__(self, model: Model) -> None:
        signature = model.graph.metadata.get("pkg.torch.export.ExportedProgram.graph_signature", "")
        self._arguments = dict(_SIGNATURE_ENTRY.findall(signature))
        self._is_pytorch = model.producer_name == "pytorch"
        self.state = set(self._arguments.values())

    def call(self, op: Op) -> str:
        """The PyTorch call that the operation is a part of."""
        return op.node.metadata.get("pkg.torch.onnx.fx_node", "") if self.state else ""

    def parameters(self, op: Op) -> list[str]:
        """Only this still tells parameters apart that were merged under one name for being equal."""
        return [
            self._arguments[name] for name in re.findall(r"%(\w+)", self.call(op)) if name in self._arguments
        ]

    def scope(self, op: Op) -> str:
        """`/layer1/layer1.0/conv1/Conv` is `layer1.0.conv1`: a numbered child repeats its parent's name."""
        if self.state:
            scopes: list[str] = re.findall(
                r"'([^']*)'", op.node.metadata.get("pkg.torch.onnx.name_scopes", "")
            )
            return scopes[-2] if len(scopes) > 1 else ""
        parts: list[str] = []
        for part in op.name.partition(";")[0].split("/")[:-1]:
            if parts and part.startswith(f"{parts[-1]}."):
                parts.pop()
            parts.append(part)
        return ".".join(filter(None, parts))

    def is_parameter(self, name: str, reader: Op) -> bool:
        """Whether a constant certainly has the name that it had in the module's state dict."""
        if self.state:
            return name in self.state
        is_traced = self._is_pytorch and reader.name.startswith("/")
        if not (is_traced and PARAMETER_PATH.fullmatch(name)):
            return False
        return name.rpartition(".")[0] == self.scope(reader)

    def is_made_up(self, name: str) -> bool:
        """Whether the exporter named a constant, as it does with the literals in a model's code."""
        return name not in self.state if self.state else _LITERAL.search(name) is not None

"""The flat format: one line of JSON that lists the tensors, then their bytes, back to back."""

import json

from converter import Contents, Writer


class FlatWriter(Writer):
    suffixes = (".flat",)

    def write(self, path: str, contents: Contents) -> None:
        tensors = [
            {"name": name, "dtype": tensor.dtype.name, "shape": tensor.shape}
            for name, tensor in contents.tensors.items()
        ]
        header = json.dumps({"metadata": dict(contents.metadata), "tensors": tensors})
        with open(path, "wb") as file:
            file.write(header.encode() + b"\n")
            for _name, block in contents.stream():
                file.write(block)

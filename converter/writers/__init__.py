"""Output formats. A writer knows tensors and bytes; it knows nothing of ONNX."""

from converter.writers.protocol import Contents, Writer
from converter.writers.registry import find_writer, writer_for_path

__all__ = ["Contents", "Writer", "find_writer", "writer_for_path"]

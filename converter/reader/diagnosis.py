"""Says what a file really is, when it is not what it should be."""

from __future__ import annotations

import re

_SIGNATURES = {
    rb"PK\x03\x04": "a zip archive (such as .npz, .pt or .keras)",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a .npy file",
    rb"GGUF": "a GGUF file",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....ORTM": "a model in onnxruntime's .ort format",
    rb"....\x00{4}\{": "a safetensors file",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x1f\x8b": "a gzip archive",
    rb".{257}ustar": "a tar archive",
    rb"\s*[\[{]": "JSON text",
}


def placeholder_cause(head: bytes) -> str | None:
    """What a failed download left in place of a file, from its first bytes."""
    if not head:
        return "empty (0 bytes)"
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the data; run `git lfs pull`, or download the file itself"
    if re.match(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)", head):
        return "an HTML page, not the data; download the raw file instead of the page about it"
    return None


def other_format(head: bytes) -> str | None:
    return next((name for mark, name in _SIGNATURES.items() if re.match(mark, head, re.DOTALL)), None)

"""External data files: kept inside the model's folder, checked, and mapped on first use."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Mapping
from functools import cached_property

from converter.errors import ModelError
from converter.paths import native
from converter.reader.diagnosis import placeholder_cause
from converter.tensor import MappedFile
from converter.tensor.origins import Origin
from converter.tensor.stored import regular_file_size

# A process can have only so many mappings, and some models have a file for every tensor.
_MOST_MAPPED = 32
_HEAD_BYTES = 1024
_LONGEST_LOCATION = 4096


class ExternalData:
    """The data files that one model refers to."""

    def __init__(self, label: str, folder: str | None, model_path: str | None) -> None:
        self._label = label
        self._folder = folder
        self._model_path = model_path
        self._mapped: deque[weakref.ref[ExternalFile]] = deque()
        self.files: dict[str, ExternalFile] = {}

    def locate(self, name: str, entries: Mapping[str, str], nbytes: int) -> tuple[ExternalFile, int]:
        """The file and the offset of a tensor's data."""
        where = f"{self._label}: tensor {name!r}"
        location = entries.get("location", "")
        if not location or "\0" in location or len(location) > _LONGEST_LOCATION:
            raise ModelError(f"{where}: its external data has no usable location")
        offset, length = (_byte_count(entries, field, where) for field in ("offset", "length"))
        if length not in (0, nbytes):
            raise ModelError(
                f"{where}: its external data is {length:,} bytes, but its shape needs {nbytes:,}"
            )
        file = self.files.get(location) or self._add(location, where)
        if offset + nbytes >= file.needed_bytes:
            file.needed_bytes, file.where = offset + nbytes, where
        if entries.get("checksum"):
            file.checksums.add(entries["checksum"].lower())
        return file, offset

    @cached_property
    def _homes(self) -> list[str]:
        # In the Hugging Face cache, the model and its data are both links into another folder.
        homes = [] if self._folder is None else [self._folder]
        homes += [os.path.dirname(os.path.realpath(self._model_path))] if self._model_path else []
        return [os.path.join(os.path.realpath(home), "") for home in homes]

    @cached_property
    def _stores(self) -> tuple[str, ...]:
        return _hub_blob_folders(self._folder) if self._folder else ()

    def _add(self, location: str, where: str) -> ExternalFile:
        path = None
        if self._folder is not None:
            path = os.path.join(self._folder, native(location))
            climbs = os.pardir in location.replace("\\", "/").split("/")
            homes = (*self._homes, *(() if climbs else self._stores))
            inside = os.path.join(os.path.realpath(path), "").startswith(homes)
            if os.path.isabs(location) or not inside:
                problem = "is absolute or leads outside the model's folder"
                raise ModelError(f"{where}: the external data path {location!r} {problem}")
        file = self.files[location] = ExternalFile(location, path, self._mapped)
        return file


class ExternalFile(MappedFile):
    def __init__(self, location: str, path: str | None, mapped: deque[weakref.ref[ExternalFile]]) -> None:
        self.location = location
        self.path = path
        self.needed_bytes = 0
        self.where = ""
        self.checksums: set[str] = set()
        self._mapped = mapped
        # A file that comes later, as from the hub, is known from its first use.
        self.origin = _origin(path) if path else None

    @cached_property
    def memory(self) -> memoryview:  # type: ignore[override]
        path = self.check()
        if self.checksums:
            self._verify_checksums(path)
        file = MappedFile.open(path)
        self._expect(file.origin)
        self._mapped.append(weakref.ref(self))
        if len(self._mapped) > _MOST_MAPPED and (oldest := self._mapped.popleft()()):
            vars(oldest).pop("memory", None)
        return file.memory

    def check(self) -> str:
        """The path, once the file is known to be there and long enough. Only its start is read."""
        if self.path is None:
            raise self._error("cannot be found from bytes alone; pass its folder to load()")
        if not os.path.exists(self.path):
            raise self._error("is missing; it belongs beside the model")
        size = regular_file_size(self.path)
        if "memory" not in vars(self):
            self._expect(_origin(self.path))
        self.watch()
        # An HTML page can well be longer than the data that it stands in for.
        if (size or self.needed_bytes) and (cause := placeholder_cause(self._head(self.path))):
            raise self._error(f"is {cause}")
        if size < self.needed_bytes:
            raise self._error(f"is too short (truncated?): it has {size:,} bytes of {self.needed_bytes:,}")
        return self.path

    def _expect(self, found: Origin | None) -> None:
        """The offsets in the model hold for the file that was there when the model was opened."""
        if self.origin and found and not self.origin.is_as(found):
            raise self.origin.error()
        self.origin = found or self.origin

    def _head(self, path: str) -> bytes:
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read(_HEAD_BYTES)
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from error

    def _verify_checksums(self, path: str) -> None:
        import hashlib

        with open(path, "rb") as file:
            actual = hashlib.file_digest(file, lambda: hashlib.sha1(usedforsecurity=False)).hexdigest()
        if wrong := self.checksums - {actual}:
            raise self._error(f"has the SHA-1 checksum {actual}, but the model states {min(wrong)!r}")
        self.checksums = set()

    def _error(self, cause: str) -> ModelError:
        return ModelError(f"{self.where}: the external data file {self.path or self.location!r} {cause}")


def _origin(path: str) -> Origin | None:
    try:
        return Origin(path, os.stat(path))
    except (OSError, ValueError):
        return None


def _hub_blob_folders(folder: str) -> tuple[str, ...]:
    """Where the links of a Hugging Face snapshot lead: to the repository's blobs, or the whole cache's."""
    repository, snapshot, _ = os.path.realpath(folder).rpartition(f"{os.sep}snapshots{os.sep}")
    if not snapshot or not os.path.basename(repository).startswith(("models--", "datasets--", "spaces--")):
        return ()
    return tuple(os.path.join(home, "blobs", "") for home in (repository, os.path.dirname(repository)))


def _byte_count(entries: Mapping[str, str], field: str, where: str) -> int:
    value = entries.get(field, "").strip() or "0"
    if not (value.isascii() and value.isdigit() and len(value) < 20):
        raise ModelError(f"{where}: its external data {field}, {value[:40]!r}, is not a byte count")
    return int(value)

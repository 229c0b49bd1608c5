"""The resume state: for each output, one small file that says what it was made from and which files it is.

A record is written just before its files are renamed into place, and also lists the files that they
replace. So wherever a run is killed, whatever it left is known as ours. A record holds no absolute path.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple, TypeAlias

from converter import hub
from converter.errors import OutputError
from converter.interrupts import signals_deferred
from converter.pipeline.locking import flush_to_disk
from converter.pipeline.shards import SPARE_PREFIX
from converter.writers.shard_index import INDEX_SUFFIX, ShardIndex

FOLDER = ".weightport"
VERSION = 1

# The size and the time of modification: what a rename keeps and an edit changes.
Stamp: TypeAlias = list[int]


class Record(NamedTuple):
    """`recipe` is a digest of everything that decides the output. `files` and `replaced` are by file name."""

    model: str
    recipe: str
    external_data: list[str]
    files: dict[str, Stamp]
    replaced: dict[str, Stamp]
    run: str
    tensors: int
    nbytes: int
    notes: list[str]

    def existing(self, output: str) -> list[str]:
        """The files that are there now, under the names that this output has or had."""
        paths = [output + INDEX_SUFFIX, output, *beside(output, list(self.files | self.replaced))]
        spares = beside(output, [SPARE_PREFIX + name for name in self.replaced])
        return list(dict.fromkeys([*filter(os.path.lexists, paths), *filter(self.owns, spares)]))

    def is_intact(self, output: str) -> bool:
        return {os.path.basename(path): stamp(path) for path in self.existing(output)} == self.files

    def owns(self, path: str) -> bool:
        name = os.path.basename(path)
        if (found := stamp(path)) and found in (self.files.get(name), self.replaced.get(name)):
            return True
        # A run killed while it replaced shards leaves spares, and the old index pointed at them.
        if found and found == self.replaced.get(name.removeprefix(SPARE_PREFIX)):
            return True
        if name.endswith(INDEX_SUFFIX) and name in self.replaced:
            shards = {*ShardIndex.at(path).names}
            return any(SPARE_PREFIX + old in shards for old in self.replaced)
        return False


def beside(output: str, names: Sequence[str]) -> list[str]:
    return [os.path.join(os.path.dirname(output), name) for name in names]


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def model_identity(model: str, folder: str) -> str:
    """Stays the same when the models and the outputs move together."""
    if not hub.is_address(model):
        with suppress(ValueError):  # On Windows, they may be on different drives.
            model = os.path.relpath(model, folder).replace(os.sep, "/")
    return digest(os.fsencode(model))


def read(folder: str, place: str) -> Record | None:
    """None if there is no record, or it is damaged: the files then count as the user's."""
    path = _path(folder, place)
    try:
        with open(path, "rb") as file:
            fields = json.loads(file.read())
        if fields["version"] != VERSION:
            raise OutputError(
                f"{path}: another release of weightport wrote this record of {place}; use that, or --force"
            )
        record = Record(*(fields[name] for name in Record._fields))
        names = [*record.files.keys(), *record.replaced.keys()]
        sound = all(os.path.basename(name) == name for name in names)
        return record if sound and all(isinstance(n, str) for n in record.external_data) else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def write(folder: str, place: str, record: Record) -> None:
    """The caller holds the output's lock."""
    path = _path(folder, place)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with signals_deferred():
        try:
            with open(path + ".partial", "wb") as file:
                file.write(json.dumps({"version": VERSION, **record._asdict()}).encode())
                if record.replaced:  # The files are flushed too, and a power cut must not disown them.
                    file.flush()
                    flush_to_disk(file.fileno())
            os.replace(path + ".partial", path)
        except OSError:
            with suppress(OSError):
                os.unlink(path + ".partial")
            raise


def _path(folder: str, place: str) -> str:
    return os.path.join(folder, FOLDER, f"{digest(os.fsencode(place))}.json")

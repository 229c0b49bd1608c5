"""A .keras archive. Only its weights are read: nothing in its config is ever run."""

from __future__ import annotations

import shutil
import tempfile
from zipfile import ZipFile

from converter.checkpoints.archive import open_archive, plain_offset
from converter.checkpoints.checkpoint import Checkpoint, damage_named
from converter.checkpoints.hdf5 import read_into
from converter.errors import ModelError
from converter.tensor import MappedFile

_WEIGHTS = "model.weights.h5"


def read(path: str, file: MappedFile) -> Checkpoint:
    with damage_named(path, "the zip archive"):
        archive = open_archive(file)
        if _WEIGHTS not in archive.namelist():
            raise ModelError(f"{path}: the archive holds no {_WEIGHTS}")
        member = archive.getinfo(_WEIGHTS)
        offset = plain_offset(file, member)
        weights, start = (_inflated(archive, path), 0) if offset is None else (file, offset)
    return read_into(Checkpoint(path, "keras"), weights, start, member.file_size)


def _inflated(archive: ZipFile, path: str) -> MappedFile:
    """HDF5 is read out of order, which a compressed stream does not allow."""
    with archive.open(_WEIGHTS) as source, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(source, copy)
        copy.seek(0)
        return MappedFile.of(copy, path)

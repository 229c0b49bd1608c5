"""Writes a plan's tensors to their files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from converter.errors import OutputError, WeightportError
from converter.mapping.plan import Plan
from converter.pipeline import shards
from converter.pipeline.provenance import for_shard
from converter.pipeline.staging import check_replaceable, staging_folder
from converter.pipeline.stream import FileContents, Progress
from converter.tensor.origins import settle_watched
from converter.writers import Writer
from converter.writers.shard_index import INDEX_SUFFIX


class Output:
    """The files that a plan becomes."""

    def __init__(
        self, plan: Plan, path: str, max_shard_size: int | None, inputs: Sequence[str], force: bool
    ) -> None:
        self._plan = plan
        self._path = path
        self._inputs = inputs
        self._force = force
        self._files = shards.divide(path, plan.tensors, max_shard_size)
        self._sharded = len(self._files) > 1
        self.paths = [*self._files, *([path + INDEX_SUFFIX] if self._sharded else [])]
        if self._sharded and plan.group_attributes:
            raise OutputError(f"{path}: Keras cannot load this file in shards; leave out --max-shard-size")

    def check(self) -> list[str]:
        """The files that writing would replace."""
        old = shards.old_files(self._path, self._sharded)
        check_replaceable(old, self._inputs, self._force)
        return old

    def write(self, writer: Writer, metadata: Mapping[str, str], progress: Progress | None) -> None:
        with staging_folder(self._path) as folder:
            old = self.check()
            self._stage(folder, writer, metadata, progress)
            shards.replace(folder, self.paths, old)

    def _stage(
        self, folder: str, writer: Writer, metadata: Mapping[str, str], progress: Progress | None
    ) -> None:
        done, total = 0, self._plan.nbytes if progress else 0

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            if progress:
                progress(done, total)

        advance(0)
        for path, tensors in self._files.items():
            own = for_shard(metadata, self._plan, tensors) if self._sharded else metadata
            with FileContents(tensors, own, self._plan.group_attributes, progress and advance) as contents:
                self._run_writer(writer, os.path.join(folder, os.path.basename(path)), contents)
        if self._sharded:
            with open(os.path.join(folder, os.path.basename(self.paths[-1])), "w", encoding="utf-8") as file:
                file.write(shards.index_text(self._files))
        settle_watched()

    def _run_writer(self, writer: Writer, path: str, contents: FileContents) -> None:
        try:
            writer.write(path, contents)
        except OutputError as error:
            raise OutputError(f"{self._path}: {error}") from error
        except (WeightportError, OSError, MemoryError):
            raise
        except Exception as error:  # A plugin, or the HDF5 library, can fail in any way.
            raise OutputError(f"{self._path}: writing failed: {type(error).__name__}: {error}") from error

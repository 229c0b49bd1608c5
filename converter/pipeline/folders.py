"""An output folder: weights, and the config that a loader reads first."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress

from converter.errors import OutputError
from converter.interrupts import signals_deferred
from converter.mapping.plan import Plan
from converter.pipeline import shards
from converter.pipeline.run import Output
from converter.pipeline.staging import check_replaceable, prepare_to_replace, staging_folder
from converter.pipeline.stream import Progress
from converter.writers import Writer


def check_folder(weights: str, config: str, inputs: Sequence[str], force: bool) -> None:
    """What can be refused before the work."""
    folder = os.path.dirname(weights)
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise OutputError(f"{folder}: this is no folder")
    check_replaceable([config, *shards.old_files(weights, False)], inputs, force)


class FolderOutput(Output):
    """A new folder appears at once. In one that exists, other files stay as they are."""

    def __init__(
        self,
        plan: Plan,
        weights: str,
        config: tuple[str, str],
        max_shard_size: int | None,
        inputs: Sequence[str],
        force: bool,
    ) -> None:
        """`config` is a path beside the weights, and its text."""
        super().__init__(plan, weights, max_shard_size, inputs, force)
        self._config, self._text = config
        self._weights, self.paths = self.paths, [self._config, *self.paths]

    def check(self) -> list[str]:
        check_folder(self._path, self._config, self._inputs, self._force)
        return super().check()

    def write(self, writer: Writer, metadata: Mapping[str, str], progress: Progress | None) -> None:
        folder = os.path.dirname(self._path)
        if not os.path.isdir(folder):
            with staging_folder(os.path.normpath(folder)) as staging:
                # Another run may have made it while this one waited.
                if not os.path.lexists(folder):
                    os.mkdir(new := os.path.join(staging, "folder"))
                    self._stage(new, writer, metadata, progress)
                    os.rename(new, folder)
                    return
        with staging_folder(self._path) as staging:
            old = self.check()
            self._stage(staging, writer, metadata, progress)
            config = os.path.join(staging, os.path.basename(self._config))
            if os.path.exists(self._config):
                prepare_to_replace(config, self._config)
            # Beside the file itself, which a link may have put on another file system.
            with staging_folder(self._config) as beside, signals_deferred():
                # After a kill, one model's config must not stand beside another's weights.
                place, aside = os.path.realpath(self._config), os.path.join(beside, "old")
                with suppress(FileNotFoundError):
                    os.replace(place, aside)
                try:
                    shards.replace(staging, self._weights, old)
                except OSError:
                    with suppress(FileNotFoundError):
                        os.replace(aside, place)
                    raise
                os.replace(shutil.move(config, beside), place)

    def _stage(
        self, folder: str, writer: Writer, metadata: Mapping[str, str], progress: Progress | None
    ) -> None:
        super()._stage(folder, writer, metadata, progress)
        with open(
            os.path.join(folder, os.path.basename(self._config)), "w", encoding="utf-8", newline="\n"
        ) as file:
            file.write(self._text)

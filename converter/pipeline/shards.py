"""An output as one file or as Hugging Face's shards, and how to replace either with either."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from converter.interrupts import signals_deferred
from converter.pipeline.staging import move, prepare_to_replace
from converter.tensor import Tensor
from converter.tensor.origins import settle_watched
from converter.writers.shard_index import INDEX_SUFFIX, ShardIndex

# Files with this prefix get deleted, so it must be one that nobody would choose.
SPARE_PREFIX = ".weightport-old-"


def divide(
    output: str, tensors: Mapping[str, Tensor], most_bytes: int | None
) -> dict[str, Mapping[str, Tensor]]:
    """The tensors of each file, in order. A tensor larger than a shard gets one to itself."""
    if most_bytes is None:
        return {output: tensors}
    shards: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if shards[-1] and used + tensor.nbytes > most_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    if len(shards) == 1:
        return {output: tensors}
    stem, suffix = os.path.splitext(output)
    return {f"{stem}-{n:05}-of-{len(shards):05}{suffix}": shard for n, shard in enumerate(shards, start=1)}


def index_text(files: Mapping[str, Mapping[str, Tensor]]) -> str:
    total = sum(tensor.nbytes for tensors in files.values() for tensor in tensors.values())
    weight_map = {name: os.path.basename(path) for path, tensors in files.items() for name in tensors}
    return ShardIndex(weight_map, {"total_size": total}).text()


def old_files(output: str, sharded: bool) -> list[str]:
    """What an earlier run to this output left, in either form. Loaders would pick up a stale file."""
    index = output + INDEX_SUFFIX
    found = [path for path in (index, output) if os.path.lexists(path)]
    retired = [path for path in [_spare(index)] if os.path.lexists(path)]
    if sharded or index in found or retired:
        parent, name = os.path.split(output)
        stem, suffix = map(re.escape, os.path.splitext(name))
        shard = re.compile(rf"({re.escape(SPARE_PREFIX)})?{stem}-\d{{5,}}-of-\d{{5,}}{suffix}")
        with suppress(FileNotFoundError):
            found += [
                os.path.join(parent, name)
                for name in sorted(os.listdir(parent or "."))
                if shard.fullmatch(name)
            ]
    return found + retired


def replace(folder: str, paths: Sequence[str], old: Sequence[str]) -> None:
    """Move staged files to `paths`, the index last. Killed at any step, it leaves a whole output."""
    settle_watched()
    staged = {path: os.path.join(folder, os.path.basename(path)) for path in paths}
    if old and os.path.exists(old[0]):
        for source in staged.values():
            prepare_to_replace(source, old[0])
    with signals_deferred():
        spares = _step_aside(paths[-1], paths[:-1], folder) if len(paths) > 1 and paths[-1] in old else []
        for path, source in staged.items():
            move(source, path)
        stale = [path for path in dict.fromkeys([*old, *spares]) if path not in staged]
        if (index := paths[-1] + INDEX_SUFFIX) in stale:
            # Loaders must lose sight of it first, but after a kill it is the only sign of leftover shards.
            os.replace(index, retired := _spare(index))
            stale = [*(path for path in stale if path not in (index, retired)), retired]
        for path in stale:
            os.unlink(path)


def _spare(path: str) -> str:
    return os.path.join(os.path.dirname(path), SPARE_PREFIX + os.path.basename(path))


def _step_aside(index: str, needed: Sequence[str], folder: str) -> list[str]:
    """Point the old index at second names for its shards, so that their first names are free."""
    parent = os.path.dirname(index)
    table = ShardIndex.at(index)
    busy = {os.path.basename(path) for path in needed if os.path.exists(path)}.intersection(table.names)
    if not busy:
        return []
    homes = {tensor: SPARE_PREFIX + name if name in busy else name for tensor, name in table.homes.items()}
    # Whatever needs room is made in the staging folder, so that a full disk leaves nothing behind.
    bridge = os.path.join(folder, "bridge")
    with open(bridge, "w", encoding="utf-8") as file:
        file.write(table._replace(homes=homes).text())
    prepare_to_replace(bridge, index)
    spares = {SPARE_PREFIX + name: os.path.join(parent, name) for name in sorted(busy)}
    for spare, shard in spares.items():
        _duplicate(os.path.realpath(shard), os.path.join(folder, spare))
    for spare in spares:
        os.replace(os.path.join(folder, spare), os.path.join(parent, spare))
    move(bridge, index)
    return [os.path.join(parent, spare) for spare in spares]


def _duplicate(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        from shutil import copy2

        copy2(source, target)

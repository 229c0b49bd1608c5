"""The shards that an index names, as one checkpoint."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable

from converter.checkpoints.checkpoint import Checkpoint, damage_named
from converter.errors import ModelError
from converter.tensor import MappedFile
from converter.writers.shard_index import ShardIndex

# In these, each shard speaks of its own tensors only.
_TABLES_PER_SHARD = ("weightport.original_names", "weightport.original_dtypes")


def read(path: str, file: MappedFile, open_shard: Callable[[str], Checkpoint]) -> Checkpoint:
    with damage_named(path, "the index"):
        index = ShardIndex.parse(bytes(file.memory))
    homes, names = index.homes, index.names
    for name in names:
        if re.search(r"[/\\]|\A[A-Za-z]:", name):
            raise ModelError(f"{path}: the shard {name!r} is not a file in the index's own folder")
    shards = {name: open_shard(os.path.join(os.path.dirname(path), name)) for name in names}
    checkpoint = Checkpoint(path, next(iter(shards.values())).format)
    for tensor, name in homes.items():
        if tensor not in shards[name].tensors:
            raise ModelError(f"{path}: tensor {tensor!r} is not in {name!r}, where the index puts it")
        checkpoint.tensors[tensor] = shards[name].tensors[tensor]
    for name, shard in shards.items():
        for tensor in shard.tensors:
            if tensor not in homes:
                raise ModelError(f"{path}: {name!r} holds tensor {tensor!r}, which the index does not list")
        checkpoint.files += shard.files
        checkpoint.metadata |= shard.metadata
        checkpoint.group_attributes |= shard.group_attributes
    for key in _TABLES_PER_SHARD:
        with damage_named(path, f"the shards' metadata entry {key}"):
            tables = [json.loads(shard.metadata.get(key, "{}")) for shard in shards.values()]
            if merged := {name: value for table in tables for name, value in table.items()}:
                checkpoint.metadata[key] = json.dumps(merged, separators=(",", ":"))
    return checkpoint

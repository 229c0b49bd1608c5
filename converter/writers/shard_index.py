"""Hugging Face's index of shards: which file holds each tensor."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from converter.paths import as_text, native

INDEX_SUFFIX = ".index.json"


class ShardIndex(NamedTuple):
    """`homes` gives each tensor's file name, which the reader must not trust to stay in the folder."""

    homes: Mapping[str, str]
    metadata: Any

    @classmethod
    def parse(cls, data: bytes) -> ShardIndex:
        """Raises ValueError."""
        try:
            table = json.loads(data)
        except RecursionError as error:
            raise ValueError("it nests too deeply") from error
        if not isinstance(table, dict) or "weight_map" not in table:
            raise ValueError("'weight_map' is missing")
        homes = table["weight_map"]
        if not (isinstance(homes, dict) and homes and all(isinstance(name, str) for name in homes.values())):
            raise ValueError("its weight_map does not map tensors to files")
        return cls({tensor: native(name) for tensor, name in homes.items()}, table.get("metadata", {}))

    @classmethod
    def at(cls, path: str) -> ShardIndex:
        """Without shards, if the file is missing or damaged."""
        try:
            with open(path, "rb") as file:
                return cls.parse(file.read())
        except (OSError, ValueError):
            return cls({}, {})

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.homes.values()))

    def text(self) -> str:
        homes = {tensor: as_text(name) for tensor, name in self.homes.items()}
        return json.dumps({"metadata": self.metadata, "weight_map": homes}, indent=2) + "\n"


def shard_paths(index: str) -> list[str]:
    return [os.path.join(os.path.dirname(index), name) for name in sorted(ShardIndex.at(index).names)]

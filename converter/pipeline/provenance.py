"""The metadata that goes into every output. It holds no path and no time, so runs give equal bytes."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping, Sequence

from converter.mapping.plan import Plan
from converter.reader import Model
from converter.text import printable
from converter.version import __version__

# In a checkpoint's metadata: the epsilon that its batch norms were ported for.
EPSILON_KEY = "weightport.batchnorm_epsilon"


def _source(model: Model) -> dict[str, object]:
    return {
        "file": model.path and printable(os.path.basename(model.path)),
        "size": model.file_size,
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": model.opsets,
    }


def metadata_for(models: Sequence[Model], plan: Plan) -> dict[str, str]:
    records = {
        "source": _source(models[0]),
        "sources": [_source(model) for model in models] if len(models) > 1 else None,
        "convs": [conv.to_dict() for model in models for conv in model.convs],
        "original_names": plan.original_names,
        "original_dtypes": plan.original_dtypes,
    }
    return {
        "format": plan.metadata_format,
        "weightport.version": __version__,
        "weightport.layout": plan.layout or "onnx",
        **_encoded(records),
    }


def for_shard(metadata: Mapping[str, str], plan: Plan, names: Collection[str]) -> dict[str, str]:
    """Each shard records the originals of its own tensors only: a small one has little room."""
    tables = {"original_names": plan.original_names, "original_dtypes": plan.original_dtypes}
    own = {key: {name: table[name] for name in names if name in table} for key, table in tables.items()}
    shared = {key: text for key, text in metadata.items() if key.removeprefix("weightport.") not in tables}
    return shared | _encoded(own)


def _encoded(records: Mapping[str, object]) -> dict[str, str]:
    return {
        f"weightport.{key}": json.dumps(value, separators=(",", ":"))
        for key, value in records.items()
        if value
    }

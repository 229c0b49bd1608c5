"""The metadata that goes into every output. It holds no path and no time, so runs give equal bytes."""

from __future__ import annotations

import json
import os

from converter.mapping.plan import Plan
from converter.reader import Model
from converter.text import printable
from converter.version import __version__

# transformers rejects metadata that has no `format`.
_FORMATS = {"keras": "tf", "flax": "flax", "flax-linen": "flax", "mlx": "mlx"}


def metadata_for(model: Model, plan: Plan) -> dict[str, str]:
    source = {
        "file": model.path and printable(os.path.basename(model.path)),
        "size": model.file_size,
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": model.opsets,
    }
    records = {
        "source": source,
        "convs": [conv.to_dict() for conv in model.convs],
        "original_names": plan.original_names,
        "original_dtypes": plan.original_dtypes,
    }
    return {
        "format": _FORMATS.get(plan.layout or "", "pt"),
        "weightport.version": __version__,
        "weightport.layout": plan.layout or "onnx",
        **{
            f"weightport.{key}": json.dumps(value, separators=(",", ":"))
            for key, value in records.items()
            if value
        },
    }

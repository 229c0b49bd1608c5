"""python -m benchmarks.filling LOADER MODEL [OUTPUT]: builds a PyTorch model, fills it and checks it.

The peer loads ready-made weights from beside the model, and compares one output with onnxruntime's.
"""

import json
import sys
from pathlib import Path


def main(loader, model, output=None):
    from benchmarks import pytorch_models

    name, *arguments = json.loads(Path(model).with_name("target.json").read_text())
    target = getattr(pytorch_models, name)(*arguments).eval()
    if loader == "weightport":
        import converter

        converter.load_into(target, model)
    else:
        _load_and_compare(target, model)
    if output:
        from safetensors.torch import save_file

        save_file(target.state_dict(), output)


def _load_and_compare(target, model):
    import numpy as np
    import onnxruntime
    import torch
    from safetensors.torch import load_file

    target.load_state_dict(load_file(Path(model).with_name("ready.safetensors")))
    session = onnxruntime.InferenceSession(model)
    (declared,) = session.get_inputs()
    shape, random = [n if isinstance(n, int) else 1 for n in declared.shape], np.random.default_rng(0)
    x = random.integers(32, size=shape) if "int" in declared.type else random.standard_normal(shape, "f4")
    (expected,) = session.run(None, {declared.name: x})
    with torch.no_grad():
        error = np.abs(target(torch.from_numpy(x)).numpy() - expected).max()
    if not error <= 1e-4 * np.abs(expected).max():
        sys.exit(f"the ready-made weights are off by {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])

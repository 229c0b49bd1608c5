"""python -m benchmarks.filling LOADER MODEL [OUTPUT]: builds a PyTorch model, fills it and checks it.

The peer loads ready-made weights from beside the model, and compares one output with onnxruntime's.
"""

import json
import sys
from pathlib import Path


def build(model):
    from benchmarks import pytorch_models

    name, *arguments = json.loads(Path(model).with_name("target.json").read_text())
    return getattr(pytorch_models, name)(*arguments).eval()


def load_ready_made(target, model):
    from safetensors.torch import load_file

    target.load_state_dict(load_file(Path(model).with_name("ready.safetensors")))
    return target


def main(loader, model, output=None):
    target = build(model)
    if loader == "weightport":
        import converter

        converter.load_into(target, model)
    else:
        from benchmarks.peers.proof import require_agreement

        require_agreement(load_ready_made(target, model), model)
    if output:
        from safetensors.torch import save_file

        save_file(target.state_dict(), output)


if __name__ == "__main__":
    main(*sys.argv[1:])

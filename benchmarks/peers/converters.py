"""python -m benchmarks.peers.converters NAME MODEL FOLDER [prove]: makes a PyTorch model with another tool.

Each function does the conversion, and returns a function that gives the model.
"""

import os
import runpy
import subprocess
import sys
import types
from importlib.util import find_spec

BATCHES = (1, 2)


def onnx2fx(model, folder):
    import onnx2fx

    return onnx2fx.convert(model).eval


def onnx2pytorch(model, folder):
    import onnx

    _do_without_torchvision()
    import onnx2pytorch

    return onnx2pytorch.ConvertModel(onnx.load(model), experimental=True).eval


def onnx2torch(model, folder):
    _do_without_torchvision()
    import onnx2torch

    return onnx2torch.convert(model).eval


def pnnx(model, folder):
    # The program is run directly, since its Python launcher imports PyTorch. It writes beside its input.
    os.chdir(folder)
    os.symlink(model, "model.onnx")
    program = os.path.join(os.path.dirname(find_spec("pnnx").origin), "pnnx")
    subprocess.run([program, "model.onnx"], check=True)
    return lambda: runpy.run_path("model_pnnx.py")["Model"]().eval()


def _do_without_torchvision():
    """PyPI's build does not import beside a CPU build of PyTorch, and no model here needs it."""
    unused = dict.fromkeys(["decode_image", "ImageReadMode", "deform_conv2d", "roi_align", "roi_pool"])
    for name in "torchvision", "torchvision.io", "torchvision.ops":
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(unused)


CONVERTERS = {convert.__name__: convert for convert in (onnx2fx, onnx2pytorch, onnx2torch, pnnx)}


def main(name, model, folder, prove=False):
    converted = CONVERTERS[name](model, folder)
    if prove:
        from benchmarks.peers.proof import require_agreement

        require_agreement(converted(), model, BATCHES)


if __name__ == "__main__":
    main(*sys.argv[1:])

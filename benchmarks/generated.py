"""python -m benchmarks.generated FOLDER MODEL [PASSES]: checks a generated PyTorch model against onnxruntime.

With PASSES, it prints as JSON the median time of a forward pass, and that of the hand-written model.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.filling import build, load_ready_made
from benchmarks.peers.converters import BATCHES
from benchmarks.peers.proof import require_agreement

TIMED_BATCH, TIMED_TOKENS = 4, 128


def main(folder, model, passes=None):
    generated = runpy.run_path(str(Path(folder, "model.py")))["load"]()
    if passes is None:
        require_agreement(generated, model, BATCHES)
        return
    modules = {"by hand": _hand_written(model), "api": generated}
    for module in modules.values():
        tensors = require_agreement(module, model, [TIMED_BATCH], TIMED_TOKENS)
    times = {name: [] for name in modules}
    with torch.inference_mode():
        for _ in range(int(passes)):
            for name, module in modules.items():
                started = time.perf_counter()
                module(*tensors)
                times[name].append(time.perf_counter() - started)
    print(json.dumps({name: median(seconds) for name, seconds in times.items()}))


def _hand_written(model):
    if Path(model).with_name("config.json").exists():
        from benchmarks.peers.bert import ported

        return ported(model)
    return load_ready_made(build(model), model)


if __name__ == "__main__":
    main(*sys.argv[1:])

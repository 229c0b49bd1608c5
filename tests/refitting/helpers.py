"""Checkpoints to refit from, and what onnx and onnxruntime make of the result."""

import numpy as np
import onnx
import torch
from safetensors.numpy import save_file

import converter
from tests.layers.graphs import assert_close, session
from tests.support.models import stored_arrays


def saved(folder, arrays, name="tuned.safetensors", **metadata):
    save_file(
        {key: np.array(array, order="C") for key, array in arrays.items()}, folder / name, metadata or None
    )
    return folder / name


def ported(model, **options):
    plan = converter.convert(model, dry_run=True, **options).plan
    return {key: tensor.numpy() for key, tensor in plan.tensors.items()}


def nudged(arrays, rng, size=0.2):
    """Other values for every float. Signs stay, and so variances stay positive."""
    return {
        key: (
            a * rng.uniform(1 - size, 1 + size, a.shape)
            + np.sign(a + 1e-9) * rng.uniform(0, size / 4, a.shape)
        ).astype(a.dtype)
        if a.dtype.kind == "f"
        else a
        for key, a in arrays.items()
    }


def refitted(model, weights, folder, **options):
    """`weights` may be arrays by name. Gives the result, and the new file."""
    given = saved(folder, weights) if type(weights) is dict else weights
    return converter.refit(model, given, folder / "new.onnx", force=True, **options), folder / "new.onnx"


def stored(path):
    return {name: array for name, array, _, _ in stored_arrays(onnx.load(path).graph)}


def tuned(module, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator)
            tensor.copy_(noise + 0.5 if "var" in name else tensor * (0.7 + 0.6 * noise) + 0.1 * (noise - 0.4))
    return module.eval()


def state_of(module):
    return {key: value.detach().numpy().copy() for key, value in module.state_dict().items()}


def assert_computes(path, module, *inputs, tolerance=2e-5):
    onnx.checker.check_model(path)
    running = session(path)
    found = running.run(None, {value.name: x.numpy() for value, x in zip(running.get_inputs(), inputs)})[0]
    expected = module.eval()(*inputs)
    assert_close(found, (expected if torch.is_tensor(expected) else expected[0]).detach().numpy(), tolerance)

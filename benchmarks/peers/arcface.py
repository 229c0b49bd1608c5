"""ArcFace ResNet-50, ported by hand."""

import re

import numpy as np

NORM = ("weight", "bias", "running_mean", "running_var")
# The names of a kernel, of a PReLU's slopes and of a batch norm's four tensors.
LAYOUTS = {
    "pytorch": ("weight", "weight", NORM),
    "mlx": ("weight", "weight", NORM),
    "keras": ("kernel", "alpha", ("gamma", "beta", "moving_mean", "moving_variance")),
    "flax": ("kernel", "negative_slope", ("scale", "bias", "mean", "var")),
    "flax-linen": ("kernel", "negative_slope", ("scale", "bias", "mean", "var")),
}


def state_dict(model):
    weights = dict(model.weights())
    state = {name: array for name, array in weights.items() if not name.isdigit()}
    convs, prelus = iter(model.inputs_of("Conv")), iter(model.inputs_of("PRelu"))

    def conv(name, norm):
        # The export folded the batch norm into the conv. It comes back as one that only adds the bias.
        _, kernel, bias = next(convs)
        ones = np.ones_like(weights[bias])
        state[f"{name}.weight"] = weights[kernel]
        state.update(zip((f"{norm}.{role}" for role in NORM), (ones, weights[bias], 0 * ones, ones - 1e-5)))

    def prelu(name):
        state[f"{name}.weight"] = weights[next(prelus)[1]].ravel()

    conv("conv1", "bn1")
    prelu("prelu")
    for stage, depth in enumerate((3, 4, 14, 3), start=1):
        for index in range(depth):
            block = f"layer{stage}.{index}"
            conv(f"{block}.conv1", f"{block}.bn2")
            prelu(f"{block}.prelu")
            conv(f"{block}.conv2", f"{block}.bn3")
            if index == 0:
                conv(f"{block}.downsample.0", f"{block}.downsample.1")
    norms = [name.removesuffix("running_var") for name in state if name.endswith("running_var")]
    return state | {f"{norm}num_batches_tracked": np.array(0) for norm in norms}


def port(model, layout):
    state = state_dict(model)
    if layout == "pytorch":
        return state
    kernel, slope, norm = LAYOUTS[layout]
    # The other frameworks flatten the last feature map with its channels last.
    fc = state["fc.weight"]
    state["fc.weight"] = fc.reshape(len(fc), -1, 7, 7).transpose(0, 2, 3, 1).reshape(fc.shape)
    ported = {}
    for name, array in state.items():
        layer, role = name.rsplit(".", 1)
        if role == "num_batches_tracked":
            continue
        if f"{layer}.running_var" in state:
            role = norm[NORM.index(role)]
        elif layer.endswith("prelu"):
            role, array = slope, array.reshape(1, 1, -1) if layout == "keras" else array
        elif role == "weight" and layout == "mlx":
            array = np.moveaxis(array, 1, -1)
        elif role == "weight":
            role, array = kernel, array.transpose(*range(2, array.ndim), 1, 0)
        ported[_key(layer, role, layout)] = np.ascontiguousarray(array)
    return ported


def _key(layer, role, layout):
    if layout == "keras":
        return f"{layer.replace('.', '_')}/{role}"
    if layout == "flax-linen":
        collection = "batch_stats" if role in ("mean", "var") else "params"
        layer = collection + "." + re.sub(r"\.(\d+)", r"_\1", layer)
    return f"{layer}.{role}"

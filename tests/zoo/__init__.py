"""Tiny PyTorch architectures, each written twice, for testing automatic matching.

Each module has a `Source`, which is exported to ONNX, and a `Target`, which computes the same function
with other names, other nesting and another order of definition. A port is right when their outputs agree.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from . import (
    bilstm,
    bottleneck,
    causal_decoder,
    encoder_decoder,
    gru,
    inception,
    inverted_residual,
    mlp,
    plain_cnn,
    postnorm_encoder,
    preactivation,
    residual,
    stock_encoder,
    unet,
    vit,
)


class Architecture(NamedTuple):
    source: Callable[[], torch.nn.Module]
    target: Callable[[], torch.nn.Module]
    inputs: Callable[[], tuple[torch.Tensor, ...]]


def _architecture(module):
    return Architecture(
        source=lambda: module.Source().eval(),
        target=lambda: module.Target().eval(),
        inputs=lambda: module.inputs(torch.Generator().manual_seed(0)),
    )


ARCHITECTURES: dict[str, Architecture] = {
    module.__name__.rpartition(".")[2]: _architecture(module)
    for module in (
        plain_cnn,
        residual,
        bottleneck,
        preactivation,
        inverted_residual,
        unet,
        inception,
        mlp,
        postnorm_encoder,
        stock_encoder,
        causal_decoder,
        encoder_decoder,
        vit,
        bilstm,
        gru,
    )
}

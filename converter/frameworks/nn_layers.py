"""The stock layers that PyTorch and MLX spell alike in generated source."""

from __future__ import annotations

from converter.generation.spelling import Spelling, Stock
from converter.generation.stock_settings import conv_settings, even_padding, features, transposed_padding
from converter.layers import Layer

CONV_SETTINGS = "stride=stride, padding=padding, dilation=dilation, groups=groups"
_CONV_SIZES = "in_channels, out_channels, kernel_size"


class NnSpelling(Spelling):
    def _conv(self, layer: Layer) -> Stock | None:
        window = layer.attributes["window"]
        if not window.is_even or len(window.kernel) > 3:
            return None
        template = f"nn.Conv{len(window.kernel)}d({_CONV_SIZES}, {CONV_SETTINGS}, bias=bias)"
        return self.layer(layer, template, **conv_settings(layer), padding=even_padding(window))

    def _conv_transpose(self, layer: Layer) -> Stock | None:
        window = layer.attributes["window"]
        if not (padding := transposed_padding(window)) or len(window.kernel) > 3:
            return None
        template = (
            f"nn.ConvTranspose{len(window.kernel)}d({_CONV_SIZES}, {CONV_SETTINGS}, "
            "output_padding=output_padding, bias=bias)"
        )
        return self.layer(layer, template, **conv_settings(layer), **padding)

    def _linear(self, layer: Layer) -> Stock:
        return self.layer(layer, "nn.Linear(in_features, out_features, bias=bias)", **features(layer))

    def _embedding(self, layer: Layer) -> Stock:
        return self.layer(layer, "nn.Embedding(count, features)", **features(layer))

    def _layer_norm(self, layer: Layer) -> Stock:
        return self.layer(layer, "nn.LayerNorm(features, eps=epsilon, bias=bias)", **features(layer))

    def _prelu(self, layer: Layer) -> Stock:
        return self.layer(layer, "nn.PReLU(channels)", **features(layer))

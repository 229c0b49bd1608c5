from typing import ClassVar

from converter.generation.spelling import Spelling
from converter.generation.stock_settings import conv_settings, features
from converter.generation.tables import COMMON

from .layout import Toy


class ToySpelling(Spelling):
    layout = Toy()
    package, requirement = "tests.frameworks.tinynn", "tinynn"
    imports: ClassVar = {"nn": "from tests.frameworks import tinynn as nn"}
    table: ClassVar = {**COMMON, "relu": "x.maximum(0)", "transpose": "x.transpose(*order)"}
    type_template = '"{}"'
    reserved = "arrays load modules"

    def array(self, var, start):
        return "self.member = nn.filled(0, shape)", "self.member"

    def ending(self):
        return "def build():\n    return Model()\n\n\ndef load():\n    return build().load(WEIGHTS)\n"

    def _conv(self, layer):
        window = layer.attributes["window"]
        if window.is_padded or {*window.strides, *window.dilations} != {1} or "bias" not in layer.tensors:
            return None
        return self.layer(layer, "nn.Conv(in_channels, out_channels, kernel_size)", **conv_settings(layer))

    def _batch_norm(self, layer):
        return self.layer(layer, "nn.Norm(channels, epsilon)", **features(layer))

    def _linear(self, layer):
        return self.layer(layer, "nn.Dense(in_features, out_features)", **features(layer))

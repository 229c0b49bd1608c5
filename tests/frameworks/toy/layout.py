from converter.mapping.layout import Layout, role_names
from converter.tensor import steps


class Toy(Layout):
    name = "toy"
    title = "Toy"
    names = role_names("taps", ("gain", "shift", "centre", "spread"), "slope", "table")
    metadata_format = "toy"

    def conv_weight(self, layer, variant):
        if layer.kind != "conv" or layer.attributes["group"] > 1:
            raise ValueError("Toy has only plain convs")
        return steps.transpose(layer.tensors["weight"], [1, 2, 3, 0])

    def linear_weight(self, layer, variant):
        return steps.transpose(layer.tensors["weight"])

"""The two usual ways to get arrays out of an ONNX file."""


class WithOnnx:
    def __init__(self, path):
        import onnx

        self.graph = onnx.load(path).graph
        self.to_array = onnx.numpy_helper.to_array

    def weights(self):
        return ((tensor.name, self.to_array(tensor)) for tensor in self.graph.initializer)

    def constants(self):
        for node in self.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                yield node.output[0], self.to_array(node.attribute[0].t)

    def inputs_of(self, op):
        return [list(node.input) for node in self.graph.node if node.op_type == op]


class WithOnnxIr:
    def __init__(self, path):
        import onnx_ir

        self.graph = onnx_ir.load(path).graph

    def weights(self):
        return ((name, value.const_value.numpy()) for name, value in self.graph.initializers.items())

    def constants(self):
        for node in self.graph:
            # onnx_ir gives no value for the untyped attributes of the oldest files.
            attribute = node.attributes.get("value") if node.op_type == "Constant" else None
            if attribute is not None and attribute.value is not None:
                yield node.outputs[0].name, attribute.value.numpy()

    def inputs_of(self, op):
        return [[value.name for value in node.inputs] for node in self.graph if node.op_type == op]


READERS = {"onnx": WithOnnx, "onnx_ir": WithOnnxIr}

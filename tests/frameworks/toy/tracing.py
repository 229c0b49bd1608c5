from converter.lockstep.recording import Recorder, matmul_axes
from converter.lockstep.tape import Axes, Kind, Node, Tape, kinds_by_name
from tests.frameworks import tinynn

_KINDS = kinds_by_name(
    {
        Kind.PRODUCT: "matmul conv",
        Kind.ADD: "add",
        Kind.SUBTRACT: "subtract",
        Kind.MULTIPLY: "multiply",
        Kind.DIVIDE: "divide",
        Kind.RESHAPE: "reshape",
        Kind.TRANSPOSE: "transpose",
    }
)
_AXES = {"matmul": matmul_axes(2, 2), "conv": (Axes((3,)), Axes((0, 1, 2)))}


class Tracer:
    def __init__(self, live):
        self._live = live

    def trace(self, inputs):
        live, tensors = self._live, self._live.to_tensors(inputs)
        recorder = Recorder(Tape(tinynn.Array, live.to_numpy), lambda x: x.dtype.kind == "f", lambda x: x)

        def listen(name, function, operands, result):
            kind, read = _KINDS.get(name, Kind.OTHER), list(map(recorder.var_of, operands))
            recorder.record(
                Node(name, kind, lambda *xs: [function(*xs)], read, _AXES.get(name, ())), [result]
            )

        recorder.start(live.model.arrays(), tensors.values())
        tinynn.listeners.append(listen)
        try:
            return recorder.finish(live.results(live.call(tensors)))
        finally:
            tinynn.listeners.remove(listen)

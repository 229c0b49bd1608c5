"""ONNX's op types, grouped by what they do to a shape or to their weights."""

from converter.graph.values import TRANSPARENT

SAME_SHAPE = TRANSPARENT | frozenset(
    """
    Abs Atan BatchNormalization Ceil Celu Clip Cos CumSum DynamicQuantizeLinear Elu Erf Exp Floor Gelu
    GroupNormalization HardSigmoid HardSwish InstanceNormalization LRN LayerNormalization LeakyRelu Log
    LogSoftmax LpNormalization MeanVarianceNormalization Mish Neg Not PRelu RMSNormalization Reciprocal Relu
    RotaryEmbedding Round Selu Shrink Sigmoid Sign Sin Softmax Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu Trilu
    """.split()  # noqa: SIM905
)
BROADCASTING = frozenset(["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Where", "Mod"])
CONVOLUTIONS = frozenset(["Conv", "ConvTranspose"])
RECURRENT_OPS = frozenset(["LSTM", "GRU", "RNN"])
# The constants that these look up are sines and cosines, which every framework holds alike.
ROTATING = frozenset(["RotaryEmbedding", "GroupQueryAttention"])
POOLS = frozenset(["MaxPool", "AveragePool", "LpPool"])
GLOBAL_POOLS = frozenset(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
REDUCTIONS = frozenset(
    f"Reduce{name}" for name in ("Mean", "Sum", "Max", "Min", "L2", "L1", "Prod", "SumSquare")
)
# Operations that only move, pick or interpolate elements, so that they treat codes as they would floats.
# Each has the inputs that it does this to.
MOVED_INPUTS = {
    **dict.fromkeys(
        """
        Compress DepthToSpace Expand Flatten Gather GatherElements GatherND GlobalMaxPool Identity MaxPool
        ReduceMax ReduceMin Reshape Resize Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Upsample
        """.split(),  # noqa: SIM905
        slice(1),
    ),
    **dict.fromkeys(["Concat", "Max", "Min", "Clip"], slice(None)),
    "Pad": slice(0, 3, 2),
    "Where": slice(1, None),
}

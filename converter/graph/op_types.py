"""ONNX's op types, grouped by what they do to a shape."""

from converter.graph.values import TRANSPARENT

SAME_SHAPE = TRANSPARENT | frozenset(
    """
    Abs Affine Atan BatchNormalization BiasGelu Ceil Celu Clip Cos CumSum DynamicQuantizeLinear Elu Erf Exp
    FastGelu Floor Gelu GroupNormalization HardSigmoid HardSwish ImageScaler InstanceNormalization LRN
    LayerNormalization LeakyRelu Log LogSoftmax LpNormalization MeanVarianceNormalization Mish Neg Not
    PRelu QLinearLeakyRelu QLinearSigmoid QuickGelu RMSNormalization Reciprocal Relu RotaryEmbedding
    Round Selu Shrink Sigmoid Sign SimplifiedLayerNormalization Sin SkipLayerNormalization
    SkipSimplifiedLayerNormalization Softmax Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Trilu
    """.split()  # noqa: SIM905
)
BROADCASTING = frozenset(["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Where", "Mod"])
CONVOLUTIONS = frozenset(["Conv", "FusedConv", "ConvTranspose"])
POOLS = frozenset(["MaxPool", "AveragePool", "LpPool", "QLinearAveragePool"])
GLOBAL_POOLS = frozenset(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "QLinearGlobalAveragePool"])
REDUCTIONS = frozenset(
    f"Reduce{name}" for name in ("Mean", "Sum", "Max", "Min", "L2", "L1", "Prod", "SumSquare")
)

"""What tract runs. `passes/tract` sees to the sizes, which tract must be able to work out as it loads."""

from fx2onnx.core.dtypes import DType
from fx2onnx.targets.onnxruntime import CPU_KERNELS
from fx2onnx.targets.quantized_forms import QuantizedForms
from fx2onnx.targets.target import EVERY_OPERATOR, ON_EMPTY_TENSORS, Target

# Those that its loader registers, up to opset 18. It registers Compress too, but cannot give it a type.
_OPERATORS = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BitShift
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil Celu Clip Concat Constant
    ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumSum DFT DepthToSpace DequantizeLinear Div
    Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather
    GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual
    GridSample GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity If
    InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    LpNormalization MatMul MatMulInteger Max MaxPool Mean MeanVarianceNormalization MelWeightMatrix Min Mish
    Mod Mul Multinomial Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow QLinearConv QLinearMatMul
    QuantizeLinear RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Resize Round STFT Scan ScatterElements ScatterND Selu Shape Shrink Sigmoid
    Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where Xor
"""

_UNSUPPORTED = (
    *(f"{name}.varying_channels" for name in ("AveragePool", "DepthToSpace", "MaxPool")),
    "BatchNormalization.computed_parameters",
    *("Conv.weights_of_varying_size", "ConvTranspose.weights_of_varying_size"),
    "Celu",  # it leaves out the factor alpha
    "DFT.positive_axis",  # its inference takes any for 1
    "Div.whole_quotients",  # it multiplies by the reciprocal, so 41 / 41 is below 1
    "Equal.booleans",
    "GridSample.cubic_border",  # it clamps the point, and not each neighbour
    "MaxPool.indices",  # only at static sizes
    "LogSoftmax",  # it takes the logarithm of a probability, which underflows
    "LSTM.lengths",
    "GRU.lengths",
    "RNN.lengths",
    "RNN.relu",  # it computes tanh
    "Loop.without_a_count",  # the others become a Scan
    "Mul.integer_square",
    "ReduceLogSumExp",  # it overflows
    "Resize.dynamic",  # of a tensor with any size that varies, other than by whole factors
    # NaN becomes a number, and the extreme of infinities is finite.
    *(f"{name}.nan" for name in ("Clip", "Max", "Min", "Relu")),
    *("ReduceMax.infinity", "ReduceMin.infinity"),
    "Softplus",  # it overflows above 88
)

_NOWHERE = frozenset(DType) - {
    *(DType.BOOL, DType.FLOAT16, DType.FLOAT, DType.DOUBLE),
    *(DType.INT8, DType.INT16, DType.INT32, DType.INT64),
    *(DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64),
}
_INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer())
_UNSUPPORTED_DTYPES = {
    EVERY_OPERATOR: _NOWHERE,
    **dict.fromkeys(("Erf", "IsInf", "IsNaN", "Round"), frozenset([DType.DOUBLE])),
    "Gemm": frozenset([DType.FLOAT16]),  # with a bias, its result is float32
    "Pad": frozenset([DType.BOOL]),
}

TRACT = Target(
    "tract",
    runtime="tract",
    version="0.23.9",
    source="onnx/src/ops, hir/src/ops and core/src/ops in its source distribution",
    default_opset=18,
    # Its authors test 9 to 18. Only CastLike, of opset 15, gives it an int64 that is not a size.
    opsets=range(15, 19),
    kernels=CPU_KERNELS,
    fusions=frozenset(),  # none of their operators is in opset 18, and tract finds such patterns itself
    operators=frozenset(_OPERATORS.split()),
    unsupported=frozenset(_UNSUPPORTED),
    avoided=ON_EMPTY_TENSORS,
    unsupported_dtypes=_UNSUPPORTED_DTYPES,
    proves_sizes=True,
    # Rounded activations run there, but slower than floats.
    quantized=QuantizedForms(integer_kernels=frozenset(), bits_in_blocks=frozenset()),
)

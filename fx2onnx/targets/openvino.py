"""What OpenVINO runs, and what its CPU plugin computes otherwise than the standard says."""

from fx2onnx.core.dtypes import DType
from fx2onnx.targets.onnxruntime import CPU_KERNELS, PORTABLE
from fx2onnx.targets.quantized_forms import QuantizedForms
from fx2onnx.targets.target import EVERY_OPERATOR, ON_EMPTY_TENSORS, Target

# Those up to opset 23 that its ONNX frontend converts. It takes sequences only in a few patterns.
_OPERATORS = """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil
    Celu CenterCropPad Clip Col2Im Compress Concat Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos
    Cosh CumSum DFT DeformConv DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu
    Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow
    HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul MatMulInteger Max MaxPool
    MaxRoiPool MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul Multinomial Neg
    NegativeLogLikelihoodLoss NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow QLinearConv QLinearMatMul
    QuantizeLinear RMSNormalization RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign RotaryEmbedding Round STFT Scan
    ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax
    SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu
    Tile TopK Transpose Trilu Unique Unsqueeze Where Xor
"""

_UNSUPPORTED = (
    # Refused, or computed wrongly, on ordinary inputs.
    *("Conv.weights_of_varying_size", "ConvTranspose.weights_of_varying_size"),
    "DFT",  # it ignores the axis from opset 20, and a one-sided result has an axis too many
    "STFT",  # which it converts to such transforms
    "GatherElements.partial",  # an index that is smaller on another axis gives an empty result
    "GatherND.varying_index",  # it may lose the last size of the index, and with it the rank of the result
    "GridSample.volumes",
    *("GRU.lengths", "LSTM.lengths", "RNN.lengths"),  # they are ignored if the sizes are dynamic
    "If.varying_results",  # a later tensor that needs more room may take their memory before they are read
    "MaxRoiPool",  # it draws its bins otherwise
    "Resize.antialias",  # it is ignored
    # A constant that follows for each channel is read at the wrong place.
    *(f"Reduce{kind}.fused_at_rank_3" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")),
    *("GlobalAveragePool.fused_at_rank_3", "GlobalMaxPool.fused_at_rank_3"),
    # Floats are divided by way of the reciprocal, and integers in float32.
    "Div.last_bit",
    "Mod.floats",
    *(f"{name}.large_integers" for name in ("Div", "Mod", "ReduceMax", "ReduceMin", "ReduceSum")),
    "BitShift.right",
    # NaN becomes a number, or compares as the greater. The extreme of infinities is finite.
    *(f"{name}.nan" for name in ("Cast", "Celu", "Clip", "Exp", "HardSigmoid", "Max", "Min", "Relu")),
    *("Greater.nan", "GreaterOrEqual.nan", "ReduceMax.infinity", "ReduceMin.infinity"),
    # At the edges.
    *("Identity.empty_constant", "Loop.empty_constant", "Loop.no_iterations"),
    "NonMaxSuppression.threshold",
    "Range.backwards",
    "TopK.order",
)

_INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer())
_SHORT_INTEGERS = frozenset((DType.INT8, DType.UINT8, DType.INT16, DType.UINT16))
_UNSUPPORTED_DTYPES = {
    EVERY_OPERATOR: frozenset([DType.DOUBLE]),  # it is accepted, and computed in float32
    # Bytes saturate where they should wrap around, and their quotients are rounded to the nearest.
    **dict.fromkeys(("Abs", "Add", "CumSum", "Div", "Mod", "Mul", "Neg", "Sub"), _SHORT_INTEGERS),
    **dict.fromkeys(("Einsum", "MatMul"), _INTEGERS),  # computed in float32
}

OPENVINO = Target(
    "openvino",
    runtime="OpenVINO",
    version="2026.5.1",
    source="its ONNX frontend and CPU plugin, given each operator and compared with ONNX Runtime",
    default_opset=20,
    kernels=CPU_KERNELS,
    fusions=PORTABLE.fusions,
    operators=frozenset(_OPERATORS.split()),
    unsupported=frozenset(_UNSUPPORTED),
    avoided=ON_EMPTY_TENSORS,
    unsupported_dtypes=_UNSUPPORTED_DTYPES,
    integer_bits=32,
    # MatMulInteger runs in floats there. Blocks of int8 load, and are slower than a scale for each channel.
    quantized=QuantizedForms(
        integer_kernels=frozenset({"static"}),
        bits_in_blocks=frozenset({4}),
        has_short_blocks=False,
        rearranges_codes=False,
    ),
)

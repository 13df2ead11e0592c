"""What TensorRT's ONNX parser takes, by its published table and its source. Nothing here was run."""

from fx2onnx.core.dtypes import FLOAT8_DTYPES, DType
from fx2onnx.targets.onnxruntime import CPU_KERNELS
from fx2onnx.targets.quantized_forms import QuantizedForms
from fx2onnx.targets.target import Target

_HALF_AND_SINGLE = {DType.FLOAT, DType.FLOAT16}
_FLOATS = _HALF_AND_SINGLE | {DType.BFLOAT16}
_NUMBERS = _FLOATS | {DType.INT32, DType.INT64}

# The operators, by the dtypes of their data.
_TABLE = [
    ({DType.FLOAT}, "STFT"),
    ({DType.BOOL}, "And Not Or Xor"),
    (
        _HALF_AND_SINGLE,
        # The table gives the Random operators bfloat16 too, which the parser refuses.
        """BlackmanWindow DeformConv GridSample HammingWindow HannWindow Mish NonMaxSuppression NonZero
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike RoiAlign""",
    ),
    (
        _FLOATS,
        """Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Celu Clip Conv ConvTranspose
        Cos Cosh Dropout Einsum Elu Erf Exp Floor GRU Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool
        GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization IsInf IsNaN LRN LSTM
        LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool MatMul MaxPool
        MeanVarianceNormalization PRelu RMSNormalization RNN Reciprocal Resize RotaryEmbedding Round Selu
        Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh ThresholdedRelu""",
    ),
    (
        _NUMBERS,
        # The table gives CumSum no integers. The layer that it becomes is documented with them.
        """Abs Add ArgMax ArgMin CumSum DepthToSpace Div Equal Greater GreaterOrEqual Less LessOrEqual Max
        Mean Min Mod Mul Neg Pad Pow Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu ScatterElements ScatterND Shrink Sign SpaceToDepth
        Sub Sum TopK""",
    ),
    (
        _NUMBERS | {DType.BOOL},
        """Cast CastLike Concat Constant ConstantOfShape Expand EyeLike Flatten Gather GatherElements GatherND
        Identity If Loop OneHot Reshape ReverseSequence Scan Shape Size Slice Split Squeeze Tile Transpose
        Trilu Unsqueeze Where""",
    ),
    (_FLOATS | {DType.INT8, DType.INT4}, "DequantizeLinear QuantizeLinear"),
]
# Attention is in the table too. The parser forbids TensorRT to take it apart, so a build fails wherever the
# GPU has no fused kernel for it. Spelt out, it gets the same kernel if there is one.
_DTYPES_OF = {operator: dtypes for dtypes, operators in _TABLE for operator in operators.split()}

_LIMITS = """
    AveragePool.dilations AveragePool.one_axis BatchNormalization.training Clip.dtypes
    DequantizeLinear.asymmetric GridSample.volumes LayerNormalization.statistics Loop.carries_that_change_size
    Loop.index_without_a_count Loop.stacking_until_a_condition MaxPool.dilations MaxPool.indices
    MaxPool.one_axis QuantizeLinear.asymmetric Reshape.more_than_8_axes Resize.antialias Resize.cubic
    ScatterND.reduction TopK.3840_or_more Unsqueeze.more_than_8_axes
"""

TENSORRT = Target(
    "tensorrt",
    runtime="TensorRT",
    version="10.15",
    source="docs/operators.md and onnxOpImporters.cpp of onnx/onnx-tensorrt",
    default_opset=20,
    kernels=CPU_KERNELS,
    fusions=frozenset(("gelu", "rms_norm", "rotary")),
    operators=frozenset(_DTYPES_OF),
    unsupported=frozenset(_LIMITS.split()),
    unsupported_dtypes={operator: frozenset(DType) - dtypes for operator, dtypes in _DTYPES_OF.items()},
    absent_dtypes=FLOAT8_DTYPES
    | {DType.DOUBLE, DType.INT8, DType.INT16, DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64},
    interface_dtypes={DType.INT8: "", DType.UINT8: "", DType.DOUBLE: "TensorRT makes it float32"},
    interface_containers=frozenset(),
    quantized=QuantizedForms(
        activations="symmetric",
        integer_kernels=frozenset({"static"}),
        bits_in_blocks=frozenset({4}),
        block_sizes=(64, 128),
        has_short_blocks=False,
        has_blocks_in_convolutions=False,
        rearranges_codes=False,
    ),
)

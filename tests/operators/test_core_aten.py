"""Each Core ATen operator of a forward pass is called by its overload, exported, and compared with eager."""

from types import SimpleNamespace

import pytest
import torch

import fx2onnx
from fx2onnx.core.op_schemas import registered_overloads
from tests.support import check

aten = torch.ops.aten


def inputs(seed):
    torch.manual_seed(seed)
    shapes = {"x": (3, 4), "y": (3, 4), "square": (4, 4), "row": (4,), "one": (), "signal": (2, 4, 6)}
    shapes |= {"image": (2, 4, 4, 6), "volume": (1, 2, 4, 4, 4), "kernel": (2, 4, 3, 3), "grid": (2, 3, 3, 2)}
    shapes |= {"batch": (2, 6, 4), "spectrum": (3, 4, 2)}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {
        "unit": torch.rand(3, 4) * 0.8 + 0.1,
        "large": torch.rand(3, 4) + 1.5,
        "variance": torch.rand(4) + 0.5,
        "m": torch.randint(-9, 9, (3, 4)),
        "n": torch.randint(1, 9, (3, 4)),
        "mask": torch.rand(3, 4) > 0.5,
        "places": torch.rand(3, 4).argsort(1),
        "rows": torch.randperm(3),
        "offsets": torch.tensor([0, 1 + seed]),
    }


def arguments(t):
    """The arguments for each overload. A dict at the end holds keywords."""
    table = {
        "abs alias asinh atan ceil clone cos cosh elu erf exp expm1 floor gelu hardtanh isinf isnan": (t.x,),
        "leaky_relu mean neg prod relu round sigmoid sign sin sinh tanh trunc argmax argmin": (t.x,),
        "diagonal sort _pdist_forward sym_numel sym_storage_offset sym_is_contiguous": (t.x,),
        "acos asin atanh log log10 log1p log2 reciprocal rsqrt sqrt tan": (t.unit,),
        "acosh": (t.large,),
        "any logical_not nonzero": (t.mask,),
        "bitwise_not": (t.m,),
        "_local_scalar_dense": (t.one,),
        "add.Tensor sub.Tensor mul.Tensor div.Tensor atan2 maximum minimum copy clamp.Tensor": (t.x, t.y),
        "pow.Tensor_Tensor": (t.large, t.y),
        "eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor fmod.Tensor remainder.Tensor": (
            t.m,
            t.n,
        ),
        "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor": (t.m, t.n),
        "logical_and logical_or logical_xor": (t.mask, t.m),
        "add.Scalar sub.Scalar mul.Scalar div.Scalar pow.Tensor_Scalar fill.Scalar full_like topk": (t.x, 2),
        "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar fmod.Scalar remainder.Scalar": (t.m, 3),
        "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": (t.m, 5),
        "atan2.out": (t.x, t.y, {"out": t.x.clone()}),
        "pow.Scalar": (2.0, t.x),
        "div.Tensor_mode": (t.m, t.n, {"rounding_mode": "floor"}),
        "div.Scalar_mode": (t.m, 3, {"rounding_mode": "trunc"}),
        "clamp": (t.x, -0.5, 0.5),
        "_to_copy": (t.x, {"dtype": torch.int32}),
        "where.self": (t.mask, t.x, t.y),
        "masked_scatter": (t.x, t.mask, t.y),
        "cumsum max.dim min.dim prod.dim_int unsqueeze sym_size.int sym_stride.int": (t.x, 1),
        "amax amin flip mean.dim sum.dim_IntList var.correction var.dim": (t.x, [1]),
        "any.dim": (t.mask, 1),
        "any.dims": (t.mask, [0]),
        "_softmax _log_softmax": (t.x, 1, False),
        "squeeze.dim": (t.volume, 0),
        "squeeze.dims": (t.volume, [0]),
        "permute": (t.x, [1, 0]),
        "view repeat": (t.x, [2, 6]),
        "resize_": (t.x.clone(), [2, 5]),
        "expand": (t.x, [2, 3, 4]),
        "as_strided": (t.x, [2, 3], [1, 2], 1),
        "cat": ([t.x, t.y], 1),
        "split_with_sizes": (t.x, [1, 3], 1),
        "select.int": (t.x, 1, 2),
        "slice.Tensor": (t.x, 1, 1, 4, 2),
        "select_scatter": (t.x, t.row, 0, 1),
        "slice_scatter": (t.square, t.x, 0, 1, 4),
        "gather": (t.x, 1, t.places),
        "index_select": (t.x, 0, t.rows),
        "embedding": (t.x, t.rows),
        "_embedding_bag": (t.x, t.rows, t.offsets),
        "index.Tensor": (t.x, [None, t.rows]),
        "index_put": (t.x, [t.rows], t.y),
        "scatter.src scatter_add": (t.x, 1, t.places, t.y),
        "scatter.value": (t.x, 1, t.places[:, :2], 7.0),
        "scatter_reduce.two": (t.x, 1, t.places, t.y, "amax"),
        "mm": (t.x, t.square),
        "addmm": (t.y, t.x, t.square),
        "bmm": (t.signal, t.batch),
        "_cdist_forward": (t.x, t.square, 2.0, None),
        "_fft_r2c": (t.x, [1], 0, True),
        "_fft_c2r": (torch.view_as_complex(t.spectrum), [1], 0, 6),
        "arange.start_step": (1, 9, 2),
        "full": ([2, 3], 1.5),
        "scalar_tensor": (1.5,),
        "constant_pad_nd reflection_pad1d": (t.signal, [1, 2]),
        "reflection_pad2d replication_pad2d": (t.image, [1, 2, 0, 1]),
        "reflection_pad3d replication_pad3d": (t.volume, [1, 2, 0, 1, 1, 1]),
        "avg_pool1d adaptive_avg_pool1d": (t.signal, [2]),
        "avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices": (t.image, [2, 2]),
        "avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices": (t.volume, [2, 2, 2]),
        "convolution": (t.image, t.kernel, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1),
        "col2im": (t.signal, [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
        "grid_sampler_2d": (t.image, t.grid, 0, 0, False),
        "upsample_bilinear2d.vec": (t.image, [5, 7], False, None),
        "upsample_nearest2d.vec": (t.image, None, [2.0, 2.0]),
        "native_dropout": (t.x, 0.5, False),
        "native_layer_norm": (t.x, [4], t.row, t.row, 1e-5),
        "native_group_norm": (t.image, t.row, t.row, 2, 4, 24, 2, 1e-5),
        "_native_batch_norm_legit_no_training": (t.image, t.row, t.row, t.row, t.variance, 0.1, 1e-5),
        "_native_batch_norm_legit": (t.image, None, None, t.row.clone(), t.variance.clone(), True, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": (t.image, t.row, t.row, True, 0.1, 1e-5),
    }
    return {name: args for names, args in table.items() for name in names.split()}


# Their elements are random or undefined, so only types can be compared.
UNDEFINED = {
    "rand": ([2, 3],),
    "randn": ([2, 3],),
    "randperm": (5,),
    "empty.memory_format": ([2, 3],),
    "empty_strided": ([2, 3], [1, 2]),
}
NAMES = sorted(arguments(SimpleNamespace(**inputs(0))))


def call(name, args):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    return op(*args[:-1], **args[-1]) if isinstance(args[-1], dict) else op(*args)


def test_every_core_operator_of_a_forward_pass_has_a_call():
    core = {str(op) for op in registered_overloads("aten") if torch.Tag.core in op.tags}
    forward = {
        name.removeprefix("aten.").removesuffix(".default") for name in core if "_backward" not in name
    }
    assert len(forward) > 150
    assert forward - {*NAMES, *UNDEFINED} == set()


@pytest.mark.parametrize("names", [NAMES[i : i + 12] for i in range(0, len(NAMES), 12)], ids=" ".join)
def test_core_operators_match_eager(names):
    def model(tensors):
        table = arguments(SimpleNamespace(**tensors))
        results = {name: call(name, table[name]) for name in names}
        # The other results of _embedding_bag have a test of their own, below.
        return [result[0] if name == "_embedding_bag" else result for name, result in results.items()]

    check(model, (inputs(0),), (inputs(1),))


@pytest.mark.xfail(
    raises=AssertionError, strict=True, reason="eager's kernel for sums leaves offset2bag empty"
)
def test_the_results_of_embedding_bag_for_the_backward_pass_match_eager():
    t = SimpleNamespace(**inputs(0))
    check(lambda *args: aten._embedding_bag(*args), (t.x, t.rows, t.offsets))


def test_random_and_uninitialized_core_operators_have_the_types_of_eager():
    def model(x):
        return [x, *(call(name, args) for name, args in UNDEFINED.items())]

    x = torch.ones(1)
    got = fx2onnx.export(model, (x,))(x)
    assert [(y.dtype, y.shape) for y in got] == [(y.dtype, y.shape) for y in model(x)]

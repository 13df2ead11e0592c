"""Builds small graphs, and runs them before and after a pass."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from fx2onnx.builder import Builder, DType, Type, Value, empty_model
from fx2onnx.core.onnx_graph import subgraphs_of
from fx2onnx.core.symbolic import Symbolic, size_symbol
from fx2onnx.passes import OPTIMIZATIONS, remove_dead_code
from fx2onnx.passes.legalize.naming import name_everything

B, N = Symbolic(size_symbol("B")), Symbolic(size_symbol("N"))
SIZES = ({"B": 2, "N": 3}, {"B": 1, "N": 5})


def f32(*dims):
    return Type(DType.FLOAT, dims)


def i64(*dims):
    return Type(DType.INT64, dims)


def bools(*dims):
    return Type(DType.BOOL, dims)


def weight(g, name, *dims, dtype=DType.FLOAT):
    """A weight of positive values, seeded by its name."""
    data = np.random.default_rng(list(name.encode())).uniform(0.5, 1.5, dims)
    return g.weight(ir.Tensor(data.astype(dtype.numpy())), name)


def build(body, *types, opset=20):
    g = Builder(empty_model(opset))
    with g.active():
        results = body(g, *(g.input(f"x{index}", typed) for index, typed in enumerate(types)))
        g.set_outputs([results] if isinstance(results, Value) else results)
    return g.model


def finish(model):
    """Names the model, and checks it against the standard."""
    name_everything(model, [f"y{index}" for index in range(len(model.graph.outputs))])
    assert all(isinstance(value, Value) for node in model.graph.all_nodes() for value in node.outputs)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(finish(model).SerializeToString(), options)


def run(model, *arrays):
    return session_of(model).run(None, {f"x{index}": array for index, array in enumerate(arrays)})


def dims_at(dims, sizes):
    symbols = {size_symbol(name): size for name, size in sizes.items()}
    return [dim if isinstance(dim, int) else dim.expr.subs(symbols) for dim in dims]


def sample(typed, sizes, rng):
    data = rng.normal(0, 3, [int(dim) for dim in dims_at(typed.dims, sizes)])
    return np.asarray(data > 0 if typed.dtype == DType.BOOL else data).astype(typed.dtype.numpy())


def check_graph(graph, outer=frozenset()):
    """Asserts what each pass must preserve: typed values, defined before use, with true use-def links."""
    defined = {*outer, *graph.inputs, *graph.initializers.values()}
    for node in graph:
        assert node.graph is graph, node
        for index, value in enumerate(node.inputs):
            assert value is None or value in defined, f"{node} reads {value}, which is not in scope"
            assert value is None or (node, index) in value.uses(), node
        for subgraph in subgraphs_of(node):
            check_graph(subgraph, defined)
        for value in node.outputs:
            assert isinstance(value, Value), node
            assert value.producer() is node, node
            assert all(consumer.graph is not None for consumer in value.consumers()), node
        defined.update(node.outputs)
    assert len(set(graph.outputs)) == len(graph.outputs), "an output is listed twice"
    assert all(value.producer() and value.producer().graph is graph for value in graph.outputs)


def optimize(model, target):
    """Runs the optimizations, and checks the graph after each."""
    remove_dead_code(model)
    check_graph(model.graph)
    with (g := Builder(model, target)).active():
        for onnx_pass in OPTIMIZATIONS:
            onnx_pass(g)
            check_graph(model.graph)


def optimized(body, *types, sizes=SIZES, tolerance=0.0):
    """The optimized graph, once it is seen to compute the same as before and to declare true shapes."""
    model = build(body, *types)
    optimize(model, "portable")
    before, after = session_of(build(body, *types)), session_of(model)
    rng = np.random.default_rng(0)
    for size in sizes:
        feed = {f"x{index}": sample(typed, size, rng) for index, typed in enumerate(types)}
        for value, got, expected in zip(model.graph.outputs, after.run(None, feed), before.run(None, feed)):
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)
            declared = dims_at(value.dims, size)
            assert all(
                d == n for d, n in zip(declared, got.shape, strict=True) if not getattr(d, "free_symbols", ())
            )
    return model


def ops(model_or_graph):
    """The operators of one graph, in order."""
    return [node.op_type for node in getattr(model_or_graph, "graph", model_or_graph)]


def op_counts(model):
    return Counter(node.op_type for node in model.graph.all_nodes())

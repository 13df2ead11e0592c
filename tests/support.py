"""Exports a model, runs the graph in ONNX Runtime, and compares it with eager."""

import copy

import onnx
import torch
from torch import nn

import fx2onnx
from fx2onnx.core.pytree import leaves

ANY = torch.export.Dim.DYNAMIC
ROWS = {0: ANY}


def net(forward, **members):
    """A module in eval mode with this forward, which takes self, and these attributes."""
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module.eval()


def check(model, *calls, rtol=1e-4, atol=1e-5, **options):
    """Exports on the first call, and compares on all. A call is a tuple of arguments, or one tensor."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    program = fx2onnx.export(model, calls[0], **options)
    onnx.checker.check_model(program.model_proto, full_check=True)
    for call in calls:
        with torch.no_grad():
            result = copy.deepcopy(model)(*copy.deepcopy(call))
        expected = [leaf for _, leaf in leaves(result) if isinstance(leaf, (torch.Tensor, int, float))]
        actual = program(*call)
        assert len(actual) >= len(expected)
        for got, want, declared in zip(actual, expected, program.model.graph.outputs):
            want = want if torch.is_tensor(want) else torch.tensor(want, dtype=got.dtype)
            torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
            assert all(size == dim for size, dim in zip(got.shape, declared.shape) if isinstance(dim, int))
    return program


def operators(program):
    """The type of every node, those in subgraphs too."""
    return [node.op_type for node in program.model.graph.all_nodes()]

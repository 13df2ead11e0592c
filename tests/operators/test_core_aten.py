import torch

from fx2onnx.core.op_schemas import registered_overloads
from fx2onnx.pipeline.coverage import means_of


def test_every_core_operator_of_a_forward_pass_is_supported():
    core = [op for op in registered_overloads("aten") if torch.Tag.core in op.tags]
    assert len(core) > 150
    assert [str(op) for op in core if not means_of(op) and "_backward" not in str(op)] == []

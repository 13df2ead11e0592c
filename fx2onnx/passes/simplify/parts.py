"""A lazy weight that is cut into parts, such as a stack of experts, is computed once for all of them."""

import weakref
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from fx2onnx.builder.metadata import MetaKey

_CUTS = ("Gather", "Slice", "Split")


class _Whole:
    """Holds a weight from the read of one part until all have been read, or another whole is needed."""

    _latest: ClassVar["weakref.ref[_Whole] | None"] = None

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self.parts, self._tensor = 0, tensor
        self._array: np.ndarray | None = None
        self._unread = 0

    def read(self) -> np.ndarray:
        """The whole weight, for the sake of one part."""
        if (array := self._array) is None:
            if _Whole._latest is not None and (other := _Whole._latest()) is not None:
                other._array = None
            array, self._unread = self._tensor.numpy(), self.parts
            _Whole._latest = weakref.ref(self)
        self._unread -= 1
        self._array = array if self._unread > 0 else None
        return array


_WHOLE = MetaKey[_Whole]("whole")


def whole_cut_by(node: ir.Node) -> _Whole | None:
    """The lazy weight that the node takes parts of, if it does. They are counted among its parts."""
    value = node.inputs[0] if node.op_type in _CUTS else None
    if value is None or not isinstance(value.const_value, ir.LazyTensor):
        return None
    whole = _WHOLE.setdefault(value, _Whole(value.const_value))
    whole.parts += len(node.outputs)
    return whole

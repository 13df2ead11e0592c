"""Counts multiply-adds at the example's sizes. Only multiplications and divisions count."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fx2onnx.capture.provenance.elementary import Elementary
from fx2onnx.capture.provenance.example_sizes import ExampleSizes, Unknown
from fx2onnx.capture.provenance.operations import Enclosure
from fx2onnx.core.fx_graph import bodies_of
from fx2onnx.core.op_schemas import bind, name_of
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.types import TensorType

# A rule takes the type of the first result, then the operator's arguments.
Rule = Callable[..., float]
_RULES: dict[str, Rule] = {}

# With neither a rule nor steps, an aten operator moves, adds or compares, unless it is one of these.
_MULTIPLIES = re.compile(r"linalg|conv(?!ert)|mm\b|matmul|linear|einsum|dot|attention|norm|dist|sampl|fft")
_BY_DATA = "its sizes depend on the data, so it is not counted"
_NO_RULE = "its multiplications are not known, so it is not counted"
_ONCE = "how often it runs depends on the data, so it is counted once"


@dataclass(frozen=True)
class Count:
    """A number of multiply-adds, and why it is inexact if it is."""

    multiply_adds: int = 0
    caveat: str = ""


class CostCounter:
    """Counts the multiply-adds of traced nodes: by a rule, or else through their elementary steps."""

    def __init__(self, example: ExampleSizes, elementary: Elementary) -> None:
        self._example, self._elementary = example, elementary

    def count(self, nodes: Sequence[fx.Node], enclosures: Sequence[Enclosure] = ()) -> Count:
        """What the nodes cost over all the times that the example runs them."""
        runs = [self._runs(*enclosure) for enclosure in enclosures]
        if 0 in runs:
            return Count()
        once = _total(map(self._count_node, nodes))
        caveat = once.caveat or (_ONCE if None in runs and once.multiply_adds else "")
        return Count(once.multiply_adds * math.prod(filter(None, runs)), caveat)

    def _count_node(self, node: fx.Node) -> Count:
        if bodies := bodies_of(node):
            return _total(self.count(list(body.nodes), [(node, body)]) for body in bodies)
        if (name := name_of(node.target)) is None:
            return Count()
        if name in _RULES:
            typed = node.meta["type"]
            arguments = bind(node.target, node.args, node.kwargs).values()  # type: ignore[arg-type]
            try:
                given = self._example([typed[0] if isinstance(typed, tuple) else typed, *arguments])
            except Unknown:
                return Count(caveat=_BY_DATA)
            return Count(round(_RULES[name](*given)))
        if (steps := self._elementary(node)) is not None:
            return self.count(list(steps.graph.nodes))
        is_free = name.startswith(("aten::", "prims::")) and not _MULTIPLIES.search(name)
        return Count(caveat="" if is_free else _NO_RULE)

    def _runs(self, node: fx.Node, body: fx.Graph) -> int | None:
        """How often the example runs a body of a branch or loop. None if that depends on the data."""
        try:
            if node.target is Primitive.BRANCH:
                return int(self._example(node.args[0]) == (body is node.args[1]))
            count, starts, keep_going = self._example([*node.args[:2], body.output_node().args[0][0]])  # type: ignore[index]
        except Unknown:
            return None
        return max(count, 0) if isinstance(count, int) and starts is True and keep_going is True else None


def _total(counts: Iterable[Count]) -> Count:
    listed = list(counts)
    return Count(sum(c.multiply_adds for c in listed), next((c.caveat for c in listed if c.caveat), ""))


def _counts(names: str, namespace: str = "aten") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({f"{namespace}::{name}": rule for name in names.split()})
        return rule

    return register


def _numel(tensor: TensorType) -> int:
    return math.prod(tensor.shape)  # type: ignore[arg-type]


@_counts("mul multiply div divide true_divide reciprocal square lerp addcmul addcdiv outer ger")
def _one_for_each_result(result: Any, *_: Any) -> int:
    """One for each element of the result. Integer arithmetic is mostly on indices, and is free."""
    is_real = isinstance(result, TensorType) and (result.dtype.is_floating_point or result.dtype.is_complex)
    return _numel(result) if is_real else 0


@_counts("var var_mean std std_mean prod cumprod")
def _one_for_each_operand(result: Any, x: Any, *_: Any) -> int:
    return _numel(x)


@_counts("pow")
def _power(result: Any, base: Any, exponent: Any) -> int:
    """Squares and cubes are multiplied out. Other powers are a function, like `exp`."""
    return _numel(result) * int(exponent - 1) if exponent in (2, 3) else 0


@_counts("linalg_vector_norm")
def _norm(result: Any, x: Any, order: float, *_: Any) -> int:
    return _numel(x) if order == 2 else 0


@_counts("matmul linalg_matmul mm bmm mv dot vdot linear _int_mm")
def _product(result: Any, a: Any, *_: Any) -> float:
    return _numel(result) * a.shape[-1]


@_counts("addmm addmv baddbmm")
def _added_product(result: Any, start: Any, a: Any, *_: Any) -> float:
    return _product(result, a)


@_counts("addbmm")
def _summed_products(result: Any, start: Any, a: Any, *_: Any) -> float:
    return _product(result, a) * a.shape[0]


@_counts("bilinear")
def _bilinear(result: Any, a: Any, b: Any, *_: Any) -> int:
    return _numel(result) * (a.shape[-1] + 1) * b.shape[-1]


@_counts("conv1d conv2d conv3d _convolution_mode")
@_counts("deform_conv2d", "torchvision")
def _convolution(result: Any, x: Any, weight: Any, *_: Any) -> int:
    return _numel(result) * math.prod(weight.shape[1:])


@_counts("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(result: Any, x: Any, weight: Any, *_: Any) -> int:
    return _numel(x) * math.prod(weight.shape[1:])


@_counts("convolution _convolution")
def _either_convolution(result: Any, x: Any, weight: Any, *options: Any) -> float:
    is_transposed = options[4]
    return (_transposed_convolution if is_transposed else _convolution)(result, x, weight)


@_counts("conv_tbc")
def _time_first_convolution(result: Any, x: Any, weight: Any, *_: Any) -> int:
    return _numel(result) * math.prod(weight.shape[:2])


@_counts("scaled_dot_product_attention")
@_counts("_scaled_dot_product_attention_math _scaled_dot_product_flash_attention_for_cpu")
def _attention(result: Any, query: Any, key: Any, value: Any, *_: Any) -> int:
    return math.prod(result.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


@_counts("lstm gru rnn_tanh rnn_relu")
def _recurrence(result: Any, x: Any, *options: Any) -> int:
    """One product of each token with each weight matrix. The parameters are the last list argument."""
    parameters = [option for option in options if isinstance(option, tuple)][-1]
    return math.prod(x.shape[:-1]) * sum(_numel(p) for p in parameters if len(p.shape) == 2)


def _real_transform(signal: Any, axes: Sequence[int]) -> float:
    """The radix-2 count: n/2 log2(n) complex products of four multiply-adds, halved for a real signal."""
    return _numel(signal) * math.log2(max(math.prod(signal.shape[axis] for axis in axes), 1))


_counts("_fft_r2c")(lambda spectrum, signal, axes, *_: _real_transform(signal, axes))
_counts("_fft_c2r")(lambda signal, spectrum, axes, *_: _real_transform(signal, axes))
_counts("_fft_c2c")(lambda spectrum, signal, axes, *_: 2 * _real_transform(signal, axes))

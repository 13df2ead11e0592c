"""Refuses inputs, outputs and weights that the target's runtime cannot take, and warns of its caveats."""

import math

from fx2onnx.builder import Builder, DType, Value, inputs_of, origin_of, outputs_of
from fx2onnx.builder.metadata import WEIGHT_NAME
from fx2onnx.core.dtypes import name_of_dtype
from fx2onnx.core.errors import Location, Problem, UnsupportedError, WarningKind
from fx2onnx.core.onnx_graph import nodes_of
from fx2onnx.passes.expansions import EXPANSIONS

_CONTAINERS = {
    "optional": ("a tensor that may be None", "Export one graph with the tensor, and one without."),
    "sequence": ("a list whose length varies", "Stack or concatenate the list into one tensor."),
}


def check_interface(g: Builder) -> None:
    """Raises for an input or output of a kind or dtype that the target lacks. Warns of one that it limits."""
    target, graph, problems = g.target, g.model.graph, []
    caveats: dict[DType, Problem] = {}
    named = [(f"The input {value.name}", value) for value in inputs_of(graph)]
    named += [(f"Output {index}", value) for index, value in enumerate(outputs_of(graph))]
    for name, value in named:
        if (container := value.typed.container) and container not in target.interface_containers:
            kind, remedy = _CONTAINERS[container]
            what = f"{name} is {kind}, which {target.runtime} cannot take or give"
            problems.append(Problem(what, _line_of(value), remedy))
        elif value.dtype in target.absent_dtypes and not target.native_dtypes:
            what = f"{name} is {name_of_dtype(value.dtype)}"
            remedy = f"Make it {'float32' if value.dtype.is_floating_point() else 'int32 or int64'}."
            if (caveat := target.interface_dtypes.get(value.dtype)) is None:
                problems.append(Problem(f"{what}, which {target.runtime} lacks", _line_of(value), remedy))
            elif caveat:
                warning = Problem(f"{what}, so {caveat}", _line_of(value), remedy, WarningKind.RUNTIME)
                caveats.setdefault(value.dtype, warning)
    if problems:
        raise UnsupportedError.of(*problems)
    g.warnings += caveats.values()


def warn_of_caveats(g: Builder) -> None:
    """Warns once of each caveat that the target has for a feature which the graph uses."""
    caveats, warnings = g.target.caveats, dict[str, Problem]()
    features = [expansion for expansion in EXPANSIONS if expansion.name in caveats]
    for node in nodes_of(g.model.graph) if features else ():
        for feature in features:
            if node.op_type == feature.op_type and feature.is_used_by(node):
                what, remedy = caveats[feature.name]
                warnings.setdefault(
                    what, Problem(what, origin_of(node).location, remedy, WarningKind.RUNTIME)
                )
    g.warnings += warnings.values()


def check_weight_sizes(g: Builder) -> None:
    """Raises for a weight that is larger than the target's largest file, since none is split between two."""
    most = g.target.largest_file
    for weight in g.model.graph.initializers.values() if most else ():
        assert isinstance(weight, Value) and most is not None
        if weight.use_count and (size := math.prod(weight.dims) * weight.dtype.bitwidth // 8) > most:
            what = f"{WEIGHT_NAME.get(weight) or 'A constant'} takes {size / 1e9:.1f} GB"
            what += f", and {g.target.runtime} reads no file of more than {most / 1e9:g} GB"
            raise UnsupportedError.of(Problem(what, _line_of(weight), "Quantize the model."))


def _line_of(value: Value) -> Location | None:
    """The line that makes the value, or else the first that reads it."""
    nodes = filter(None, (value.producer(), *value.consumers()))
    return next((location for node in nodes if (location := origin_of(node).location).source), None)

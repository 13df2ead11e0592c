"""An explanation as a tree for the terminal."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from fx2onnx.explanation.records import Cost, Operation, Outcome, Place, Step, costs_by, enclosing_modules

if TYPE_CHECKING:
    from fx2onnx.explanation.result import Explanation

_Level = str | Place  # a module or a source line
_Entry = tuple[Sequence[_Level], Operation]  # the levels that are left above an operation
_COSTLIEST_OPERATORS = 5
_WIDEST_ALIGNED_STEP = 48


def tree_of(explanation: "Explanation", is_detailed: bool) -> Iterator[str]:
    """The lines of the tree of modules, source lines and operations."""

    def branches(entries: Sequence[_Entry]) -> Iterator[list[str]]:
        for level, grouped in itertools.groupby(entries, lambda entry: next(iter(entry[0]), None)):
            inner = [(levels[1:], operation) for levels, operation in grouped]
            operations = [operation for _, operation in inner]
            if level is None:
                yield from (_operation(operation, is_detailed) for operation in operations)
            else:
                kind = explanation.module_types.get(level) if isinstance(level, str) else None
                label = f"{level} ({kind})" if kind else str(level)
                yield [label + _cost_note(operations), *_drawn(branches(inner))]

    yield explanation.model + _cost_note(explanation.operations)
    yield from _drawn(branches([(_levels(operation), operation) for operation in explanation.operations]))


def summary_of(explanation: "Explanation") -> Iterator[str]:
    """The lines below the tree: totals, the costliest operators, blockers and warnings."""
    operations, total = explanation.operations, Cost.of(explanation.operations)
    sizes = ", ".join(f"{name}={size}" for name, size in explanation.sizes.items())
    yield f"{total.multiply_adds:,} multiply-adds" + (f" at {sizes} (as are sizes marked ~)" if sizes else "")
    by_operator = Counter(
        {k: c.multiply_adds for k, c in costs_by(lambda o: [o.operator], operations).items()}
    )
    for name, count in (+by_operator).most_common(_COSTLIEST_OPERATORS):
        yield f"  {count / total.multiply_adds:6.1%}  {name}  {count:,}"
    for name, caveat in dict.fromkeys((o.operator, o.caveat) for o in operations if o.caveat):
        yield f"  {name}: {caveat}"
    yield f"{total.parameter_bytes:,} bytes of parameters, {total.buffer_bytes:,} of buffers"
    if explanation.blockers:
        yield f"The model cannot be exported at opset {explanation.opset}, so no passes ran:"
    else:
        nodes = sum(len(operation.onnx.nodes) for operation in operations)
        yield f"{len(operations):,} operation(s), {nodes:,} ONNX node(s) at opset {explanation.opset}"
    yield from str(explanation.quantization or "").splitlines()
    yield from (f"blocked: {problem}" for problem in explanation.blockers)
    yield from (f"warning: {problem.with_kind()}" for problem in explanation.warnings)


def _levels(operation: Operation) -> list[_Level]:
    outer = enclosing_modules(operation.source_module)[1:]
    line = [operation.source] if operation.source.file else []
    return [*outer, *line, *enclosing_modules(operation.module)[1 + len(outer) :][-1:]]


def _drawn(branches: Iterable[list[str]]) -> Iterator[str]:
    listed = list(branches)
    for branch in listed:
        fork, trunk = ("└─ ", "   ") if branch is listed[-1] else ("├─ ", "│  ")
        yield fork + branch[0]
        yield from (trunk + line for line in branch[1:])


def _cost_note(operations: Sequence[Operation]) -> str:
    cost = Cost.of(operations)
    amounts = {"multiply-adds": cost.multiply_adds, "parameter bytes": cost.parameter_bytes}
    note = ", ".join(f"{amount:,} {unit}" for unit, amount in amounts.items() if amount)
    return f"  [{note}]" if note else ""


def _operation(operation: Operation, is_detailed: bool) -> list[str]:
    arguments = ", ".join(f"{name}={value}" for name, value in operation.arguments.items())
    heading = f"{operation.operator}({arguments})" if operation.name else operation.operator
    heading += f" -> {', '.join(operation.results)}" if operation.results else ""
    rows = {"BLOCKED": [operation.onnx.blocker], "inside": [", ".join(operation.inside)]}
    rows |= _details(operation) if is_detailed else {"onnx": [_outcome_in_brief(operation.onnx)]}
    width = 14 if is_detailed else 8
    labelled = (zip([label, *[""] * len(lines)], lines) for label, lines in rows.items() if any(lines))
    return [heading, *(f"  {label:{width}} {line}".rstrip() for row in labelled for label, line in row)]


def _details(operation: Operation) -> dict[str, list[str]]:
    onnx = operation.onnx
    cost = f"{operation.multiply_adds:,} multiply-adds" if operation.multiply_adds else ""
    has_changed = onnx.lowered_to != tuple(node.op_type for node in onnx.nodes)
    return {
        "name": [operation.name],
        "steps": list(_steps(operation.steps)),
        "equivalent": operation.equivalent.splitlines(),
        "decomposition": [str(operation.decomposition or "")],
        "lowering": [str(place) for place in operation.lowerings],
        "kernel": [str(kernel) for kernel in operation.kernels],
        "lowered to": [_tallied(onnx.lowered_to) if has_changed else ""],
        "passes": list(onnx.passes),
        "onnx": [str(node) for node in onnx.nodes],
        "cost": ["; ".join(filter(None, [cost, operation.caveat]))],
    }


def _steps(steps: Sequence[Step]) -> Iterator[str]:
    width = min(max((len(step.name + step.call) + 3 for step in steps), default=0), _WIDEST_ALIGNED_STEP)
    for source, group in itertools.groupby(steps, lambda step: step.source):
        if source is not None:
            yield f"# {source.code}  ({'/'.join(source.file.split('/')[-2:])}:{source.line})"
        elif any(step.source for step in steps):
            yield "# in PyTorch's C++"
        for step in group:
            update = f"  updates {step.updates}" if step.updates else ""
            yield f"{f'{step.name} = {step.call}':{width}}  {step.result}{update}"


def _outcome_in_brief(outcome: Outcome) -> str:
    return "; ".join(filter(None, [_tallied(node.op_type for node in outcome.nodes), *outcome.passes]))


def _tallied(op_types: Iterable[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(op_types).items())

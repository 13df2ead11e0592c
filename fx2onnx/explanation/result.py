"""The result of `explain`."""

import difflib
import fnmatch
import html
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from fx2onnx.core.errors import InputError, Problem
from fx2onnx.explanation.page import page_of
from fx2onnx.explanation.records import Cost, Operation, costs_by, enclosing_modules
from fx2onnx.explanation.text import summary_of, tree_of
from fx2onnx.pipeline.quantization.report import QuantizationReport, json_fields
from fx2onnx.serialization.atomic import replacing
from fx2onnx.serialization.destination import as_save_error, check_destination, is_device, path_of, real_path

_MOST_OPERATIONS_IN_DETAIL = 12
_MOST_SUGGESTIONS = 6


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a model computes, one operation for each operator that it calls."""

    model: str
    opset: int
    target: str
    sizes: Mapping[str, int]  # the example's, for each dynamic dimension; costs are counted at these
    module_types: Mapping[str, str]
    operations: tuple[Operation, ...]
    blockers: tuple[Problem, ...]  # empty if the model can be exported
    warnings: tuple[Problem, ...]
    quantization: QuantizationReport | None = None

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds of all operations, at the example's sizes."""
        return Cost.of(self.operations).multiply_adds

    @property
    def parameter_bytes(self) -> int:
        """The bytes of the parameters that the operations read."""
        return Cost.of(self.operations).parameter_bytes

    def only(self, module: str | None = None, *, operator: str | None = None) -> Self:
        """The part within a module ("layer1.*.bn1"), or of the operators whose name contains a text."""
        operations = self.operations
        if module:
            names = {name for o in operations for name in enclosing_modules(o.module)}
            chosen = {name for name in names if name == module or fnmatch.fnmatchcase(name, module)}
            operations = tuple(o for o in operations if chosen.intersection(enclosing_modules(o.module)))
            if not operations:
                raise _nothing_called("module", module, names - {""})
        if operator:
            wanted, names = operator.lower().replace("::", "."), {o.operator for o in operations}
            operations = tuple(o for o in operations if wanted.removesuffix(".default") in o.operator.lower())
            if not operations:
                raise _nothing_called("operator", operator, names)
        return replace(self, operations=operations)

    def as_text(self, *, details: bool | None = None) -> str:
        """A tree of modules, lines and operators. By default, a dozen operations at most get details."""
        is_detailed = len(self.operations) <= _MOST_OPERATIONS_IN_DETAIL if details is None else details
        lines = [*tree_of(self, is_detailed), "", *summary_of(self)]
        if details is None and not is_detailed:
            lines += [
                "",
                "Narrow to a module or an operator, or ask for details, to see steps, code and kernels.",
            ]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        """The totals, the costs by module, line and operator, and every operation, as plain data."""
        operations = self.operations
        modules = costs_by(lambda o: enclosing_modules(o.module), operations)
        lines = costs_by(lambda o: [o.source], operations)
        operators = costs_by(lambda o: [o.operator], operations)
        return {
            "model": self.model,
            "opset": self.opset,
            "target": self.target,
            "sizes": dict(self.sizes),
            **asdict(Cost.of(operations)),
            "blockers": [str(problem) for problem in self.blockers],
            "warnings": [str(problem) for problem in self.warnings],
            "warning_kinds": [problem.kind and problem.kind.value for problem in self.warnings],
            "quantization": self.quantization
            and {**asdict(self.quantization, dict_factory=json_fields), "text": str(self.quantization)},
            "modules": [
                {"module": name, "type": self.module_types.get(name, ""), **asdict(cost)}
                for name, cost in modules.items()
            ],
            "lines": [{**asdict(place), **asdict(cost)} for place, cost in lines.items()],
            "operators": [{"operator": name, **asdict(cost)} for name, cost in operators.items()],
            "operations": [asdict(operation) for operation in operations],
        }

    def as_html(self) -> str:
        """One page that needs no other file. It quotes the functions of the model that ran."""
        return page_of(self.as_json())

    def save(self, destination: str | os.PathLike[str]) -> None:
        """Writes the page, atomically."""
        check_destination(destination)
        content, path = self.as_html().encode(), path_of(destination)
        with as_save_error(destination):
            if is_device(path):
                path.write_bytes(content)
                return
            with replacing([real_path(path)]) as (stream,):
                stream.write(content)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        """The page for a notebook, in a frame that isolates its styles and script."""
        style, page = "width: 100%; height: 760px; border: 1px solid #8884", html.escape(self.as_html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _nothing_called(kind: str, name: str, names: Iterable[str]) -> InputError:
    close = difflib.get_close_matches(name, sorted(names), _MOST_SUGGESTIONS, cutoff=0)
    remedy = f"The closest are {', '.join(close)}." if close else f"Leave the {kind} out."
    return InputError.of(Problem(f"No {kind} that runs matches {name!r}", None, remedy))

"""Binds what `--input` and `--inputs` give to the parameters of `forward`."""

import re
from collections.abc import Iterable, Mapping
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch

from fx2onnx.cli.loading.input_specs import InputSpec
from fx2onnx.cli.loading.pickles import Skipped, require_built
from fx2onnx.cli.loading.problems import bad_input, some_of, suggestion
from fx2onnx.cli.loading.tensor_files import read_tensors
from fx2onnx.core.errors import Problem, WarningKind
from fx2onnx.core.signature import Call
from fx2onnx.core.warning import warn

_NUMBERS = (int, float, bool)


class InputBinder:
    """Turns the inputs of the command line into calls of a `forward` with this signature."""

    def __init__(self, signature: Signature, allows_code: bool = False) -> None:
        self._allows_code = allows_code
        self._parameters = signature.parameters
        self._positional = self._named(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self._known = self._positional + self._named(Parameter.KEYWORD_ONLY)
        self._takes_more_positions = bool(self._named(Parameter.VAR_POSITIONAL))
        self._takes_more_keywords = bool(self._named(Parameter.VAR_KEYWORD))

    def bind(self, specs: list[InputSpec], files: list[Path]) -> tuple[list[Call], Any]:
        """One call for each file, or the one that the specs describe; and their `dynamic_shapes`."""
        declared = self._by_name([(spec.name, spec) for spec in specs], "--input")
        generated = {name: spec.example for name, spec in declared.items()}
        given = [generated | self._from_file(file, declared) for file in files] or [generated]
        calls = [self._call_of(values) for values in given]
        positions, keywords = self._positions(given[0]), list(calls[0].kwargs)
        axes = {name: spec.dynamic_axes for name, spec in declared.items() if spec.dynamic_axes}
        if not axes:
            return calls, None
        if keywords:
            return calls, {name: axes.get(name) for name in positions + keywords}
        return calls, tuple(axes.get(name) for name in positions)

    def call_from(self, content: Any, file: Path) -> Call:
        """The call that something read from this file stands for."""
        return self._call_of(self._values_in(content, file, {}))

    def _call_of(self, values: Mapping[str, Any]) -> Call:
        self._check_complete(values)
        positions = self._positions(values)
        keywords = {name: value for name, value in values.items() if name not in positions}
        return Call(tuple(values[name] for name in positions), keywords)

    def _named(self, *kinds: object) -> list[str]:
        return [name for name, parameter in self._parameters.items() if parameter.kind in kinds]

    def _by_name(self, items: Iterable[tuple[str | None, Any]], origin: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in items:
            if name is None:
                name = next((name for name in self._positional if name not in values), None)
            if name is None and not self._takes_more_positions:
                raise bad_input(f"{origin} gives more inputs than forward takes", self._usage())
            name = name or f"args_{len(values)}"
            if name in values:
                raise bad_input(f"{origin} gives {name} twice", "Give each input once.")
            if name not in self._known and not (self._takes_more_positions or self._takes_more_keywords):
                what = f"{origin} names {name!r}, which is not a parameter of forward"
                raise bad_input(what, suggestion(name, self._known) or self._usage())
            values[name] = value
        return values

    def _from_file(self, file: Path, declared: Mapping[str, InputSpec]) -> dict[str, Any]:
        return self._values_in(read_tensors(file, "inputs file", self._allows_code), file, declared)

    def _values_in(self, content: Any, file: Path, declared: Mapping[str, InputSpec]) -> dict[str, Any]:
        items = _items_of(content)
        unknown = [item for item in items if item[0] not in self._known and not self._takes_more_keywords]
        if notes := [name for name, value in unknown if name and _is_text(value)]:
            what = f"Left out {some_of(notes)} of {file}: forward has no such parameter, and it is no tensor."
            warn(Problem(what, None, "", WarningKind.OMITTED))
        values = self._by_name([item for item in items if item[0] not in notes], str(file))
        require_built(values, file, "inputs file")
        for name, value in values.items():
            if name in declared:
                _check_agrees(value, declared[name], f"{name} in {file}")
            elif isinstance(value, torch.Tensor) and value.ndim == 0 and self._is_number(name):
                values[name] = value.item()  # .npz and .safetensors cannot hold a Python number
        return values

    def _is_number(self, name: str) -> bool:
        if name not in self._parameters:
            return False
        parameter = self._parameters[name]
        annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
        return isinstance(parameter.default, _NUMBERS) or annotation in [kind.__name__ for kind in _NUMBERS]

    def _check_complete(self, values: Mapping[str, Any]) -> None:
        required = [name for name in self._known if self._parameters[name].default is Parameter.empty]
        missing = [name for name in required if name not in values]
        if missing or (not values and self._parameters):
            name = (missing or self._known or ["x"])[0]
            remedy = (
                f"Give its dtype and sizes, as in --input '{name}=float32[batch=2,3]', or --inputs FILE.npz."
            )
            raise bad_input(f"The model needs an example for {', '.join(missing) or 'its input'}", remedy)

    def _positions(self, values: Mapping[str, Any]) -> list[str]:
        """The names to pass by position, in order."""
        unknown = [name for name in values if name not in self._known]
        # With both *args and **kwargs, a name that the user chose is meant as a keyword.
        extra = [n for n in unknown if not self._takes_more_keywords or re.fullmatch(r"args_\d+", n)]
        if extra and self._takes_more_positions and values.keys() >= set(self._positional):
            return self._positional + extra
        present = [name in values for name in self._positional]
        return self._positional[: [*present, False].index(False)]

    def _usage(self) -> str:
        return f"It is forward({', '.join(self._parameters)})."


def _items_of(content: Any) -> list[tuple[str | None, Any]]:
    """A file's inputs with their names: a dict's by name, a tuple's by position, else one input."""
    if isinstance(content, Mapping):
        # numpy.savez calls its unnamed arrays arr_0, arr_1 and so on.
        items = [(None if re.fullmatch(r"arr_\d+", str(k)) else str(k), v) for k, v in content.items()]
        return sorted(items, key=lambda item: item[0] is not None)
    return [(None, value) for value in (content if isinstance(content, tuple) else [content])]


def _is_text(value: Any) -> bool:
    """Whether the value is text or a skipped object, as labels and notes beside the inputs are."""
    if isinstance(value, (str, bytes, Skipped)):
        return True
    return isinstance(value, list) and bool(value) and _is_text(value[0])


def _check_agrees(value: Any, spec: InputSpec, origin: str) -> None:
    def type_text(item: Any) -> str:
        if not isinstance(item, torch.Tensor):
            return type(item).__name__
        sizes = [spec.dynamic_axes.get(axis, str(size)) for axis, size in enumerate(item.shape)]
        return f"{str(item.dtype).removeprefix('torch.')}[{','.join(sizes)}]"

    if type_text(value) != type_text(spec.example):
        what = f"{origin} is {type_text(value)}, but --input declares {type_text(spec.example)}"
        raise bad_input(what, "Make the two agree.")

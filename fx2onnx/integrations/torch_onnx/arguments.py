"""The arguments of one call of `torch.onnx.export`, and what they mean to `fx2onnx.export`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.onnx import ExportableModule, OperatorExportTypes, TrainingMode

from fx2onnx.capture.inputs.source import in_parameter_order
from fx2onnx.core.errors import InputError, Problem, brief
from fx2onnx.core.pytree import leaves, map_leaves
from fx2onnx.core.signature import Call, Parameters
from fx2onnx.integrations.torch_onnx.conventions import AxisLabels
from fx2onnx.pipeline.options import Options
from fx2onnx.pipeline.preparation import prepare
from fx2onnx.targets import OPSETS

_PASSED_ON = (
    "input_names",
    "output_names",
    "opset_version",
    "dynamic_shapes",
    "dynamic_axes",
    "optimize",
    "verify",
)
_IGNORED_BY_DYNAMO = (
    "custom_opsets",
    "do_constant_folding",
    "export_modules_as_functions",
    "operator_export_type",
    "training",
)
_IGNORED_BY_TORCHSCRIPT = ("external_data",)


@dataclass(frozen=True)
class Arguments:
    """The arguments of `torch.onnx.export`, by its names. None stands for one that was left out."""

    model: Any
    args: Any = ()
    f: Any = None
    kwargs: Mapping[str, Any] | None = None
    dynamo: bool = True
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    opset_version: int | None = None
    dynamic_shapes: Any = None
    dynamic_axes: Mapping[str, Any] | None = None
    custom_translation_table: Mapping[Any, Any] | None = None
    custom_opsets: Mapping[str, int] | None = None
    optimize: bool | None = None
    do_constant_folding: bool = True
    verify: bool | None = None
    training: TrainingMode | None = None
    external_data: bool | None = None
    export_params: bool = True
    keep_initializers_as_inputs: bool | None = None
    verbose: bool | None = None
    report: bool = False
    profile: bool = False
    dump_exported_program: bool = False
    artifacts_dir: str | os.PathLike[str] = "."
    operator_export_type: OperatorExportTypes | None = None
    export_modules_as_functions: Any = False
    autograd_inlining: bool = True  # without it, torch only refuses more models

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """The arguments of a call, without those that torch ignores in it. Refuses unknown ones."""
        known = {field.name for field in dataclasses.fields(cls)}
        if unknown := [name for name in given if name not in known]:  # from a newer torch
            raise InputError(
                f"fx2onnx does not know torch.onnx.export's argument {unknown[0]}. Leave it out."
            )
        is_legacy = cls(**given).is_legacy
        ignored = {*(_IGNORED_BY_TORCHSCRIPT if is_legacy else _IGNORED_BY_DYNAMO)}
        if not is_legacy and given.get("dynamic_shapes") is not None:
            ignored.add("dynamic_axes")
        return cls(**{name: value for name, value in given.items() if name not in ignored})

    @property
    def is_legacy(self) -> bool:
        """Whether torch would use its TorchScript exporter, whose conventions differ."""
        return not self.dynamo and not isinstance(self.model, (ExportedProgram, ExportableModule))

    def require_supported(self, defaults: Mapping[str, Any]) -> None:
        """Raises one error that names every argument that fx2onnx cannot honour."""
        remedies = {}
        if self.operator_export_type == OperatorExportTypes.ONNX_ATEN:  # the others only allow them
            remedies["operator_export_type"] = "fx2onnx writes no ATen nodes. Leave it out."
        if self.export_modules_as_functions:
            remedies["export_modules_as_functions"] = (
                "Each node names its module in its metadata. Leave it out."
            )
        if self.opset_version not in (None, *OPSETS) and defaults.get("opset_version") is None:
            remedies["opset_version"] = (
                f"Use {OPSETS[0]} to {OPSETS[-1]}. To overrule this call, give torch_onnx_backend an "
                "opset_version, or `fx2onnx run` an --opset."
            )
        if self.training is not None and not isinstance(self.training, TrainingMode):
            remedies["training"] = "Give one of torch.onnx.TrainingMode."
        if remedies:
            what = "torch.onnx.export({}={}) cannot be honoured by fx2onnx"
            raise InputError.of(
                *(Problem(what.format(n, brief(getattr(self, n))), None, r) for n, r in remedies.items())
            )

    def call(self) -> Call:
        """The example call. As in torch, a dict at the end of `args` holds the keyword arguments."""
        args = self._positional()
        call = Call(args, dict(self.kwargs or {}))
        if isinstance(self.model, ExportedProgram):
            return Call((), {}) if self.model.example_inputs is not None else call
        has_keywords = self.kwargs is not None if self.is_legacy else bool(self.kwargs)
        if not has_keywords and args and isinstance(args[-1], dict):
            call = Call(args[:-1], dict(args[-1]))
        if self.is_legacy or (self.dynamic_axes is not None and self.dynamic_shapes is None):
            call = in_parameter_order(self._parameters(), call)
        return call

    def options(self, call: Call, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for `fx2onnx.export`: this call's, over the backend's `defaults`."""
        given = {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None}
        if self.opset_version not in OPSETS:
            given.pop("opset_version", None)
        if not self.do_constant_folding:
            given["optimize"] = False
        table = "custom_translation_table"
        given[table] = {**(defaults.get(table) or {}), **(self.custom_translation_table or {})}
        options = {**defaults, **given}
        if self.is_legacy and len(self.input_names or ()) > _count(call, torch.Tensor):
            options |= self._with_numbers_as_inputs(call, options)
        return options

    def axis_labels(self, call: Call, options: Mapping[str, Any]) -> AxisLabels | None:
        """The call's `dynamic_axes`. None if it has none, or the model brings its own example."""
        if not self.dynamic_axes or isinstance(self.model, (ExportedProgram, ExportableModule)):
            return None
        named = Options(input_names=options.get("input_names") or ())
        source, _ = prepare(self.model, *call, options.get("examples", ()), named)
        inputs = source.signature(options.get("dynamic_shapes"), {}, named.input_names).inputs
        return AxisLabels(self.dynamic_axes, inputs, self.is_legacy)

    def weight_names(self, call: Call) -> dict[str, str]:
        """New names for weights: the TorchScript exporter gives them the surplus `input_names`, in order."""
        if not self.is_legacy or not isinstance(self.model, nn.Module):
            return {}
        surplus = list(self.input_names or ())[_count(call, (torch.Tensor, int, float)) :]
        unique = {
            id(tensor): name for name, tensor in reversed(self.model.state_dict(keep_vars=True).items())
        }
        return dict(zip((name for name in self.model.state_dict() if name in unique.values()), surplus))

    def _parameters(self) -> Parameters:
        return Parameters(self.model.forward if isinstance(self.model, nn.Module) else self.model)

    def _positional(self) -> tuple[Any, ...]:
        """To the TorchScript exporter a list is one argument. It is unpacked if the model needs more."""
        if type(self.args) is list and self.is_legacy:
            with suppress(InputError):
                self._parameters().bind(Call((self.args,), dict(self.kwargs or {})))
                return (self.args,)
        return tuple(self.args) if type(self.args) in (tuple, list) else (self.args,)

    def _with_numbers_as_inputs(self, call: Call, options: Mapping[str, Any]) -> dict[str, Any]:
        """Options that make Python numbers inputs, as the TorchScript exporter does."""
        names = list(self.input_names or ())[: _count(call, (torch.Tensor, int, float))]
        arguments = self._parameters().bind(call)
        named = [path for path, leaf in leaves(arguments) if isinstance(leaf, (torch.Tensor, int, float))]
        shapes = map_leaves(
            lambda path, leaf: (
                Dim.DYNAMIC if isinstance(leaf, (int, float)) and path in named[: len(names)] else None
            ),
            arguments,
        )
        return {"input_names": names, "dynamic_shapes": options.get("dynamic_shapes") or shapes}


def _count(call: Call, kinds: Any) -> int:
    return sum(isinstance(leaf, kinds) for _, leaf in leaves(call))

"""The model and its example calls, whichever form they were given in."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import OptimizedModule
from torch.export import ExportedProgram

from fx2onnx.capture.control_flow.replay import replay
from fx2onnx.capture.environment.eager import copied, preserving_state
from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.environment.script_state import class_name_of, is_in_training_mode
from fx2onnx.capture.inputs.dynamic_shapes import Declared, declared_by_shapes
from fx2onnx.capture.inputs.examples import find_inputs
from fx2onnx.capture.inputs.exported_program import dimensions_of, example_of
from fx2onnx.capture.torchscript.interception import through_its_module
from fx2onnx.core.errors import InputError
from fx2onnx.core.op_schemas import bind
from fx2onnx.core.pytree import leaves
from fx2onnx.core.signature import Call, Dimension, Parameters, Signature


class Source:
    """A model with its example calls. `Source(model, ...)` gives the subclass for the model's form."""

    exported_program: ExportedProgram | None = None  # what the user passed, if it was one

    def __new__(cls, model: Any = None, *args: Any, **kwargs: Any) -> "Source":
        return object.__new__(_form_of(model) if cls is Source else cls)

    def __init__(
        self, model: Any, args: Any, kwargs: Mapping[str, Any] | None, examples: Sequence[Any]
    ) -> None:
        _require_traceable(model)
        self.model: Callable[..., Any] = _unwrapped(model)
        self.parameters = Parameters(self.model.forward if isinstance(self.model, nn.Module) else self.model)
        if isinstance(examples, (torch.Tensor, Mapping)):
            raise InputError("`examples` is a list of further calls, each a tuple like `args`.")
        first = Call(_as_tuple(args), dict(kwargs or {}))
        self.calls = [first, *(self._further_call(example, first) for example in examples)]

    @property
    def name(self) -> str:
        """The model's name. A function that is bound to a module goes by the module's class."""
        model = self.model
        if isinstance(model, functools.partial):
            model = next((arg for arg in model.args if isinstance(arg, nn.Module)), model.func)
        return getattr(model, "__name__", type(model).__name__)

    def signature(
        self, dynamic_shapes: Any, dynamic_axes: Mapping[str, Any], input_names: Sequence[str]
    ) -> Signature:
        """The graph's inputs, from the example calls and the user's declarations."""
        bound = [self.parameters.bind(call) for call in self.calls]
        names = {name: None for arguments in bound for name in arguments}
        defaults = {self.parameters.star_args: ()} | self.parameters.defaults
        calls = [{name: arguments.get(name, defaults.get(name)) for name in names} for arguments in bound]
        inputs = find_inputs(calls, self._declared(dynamic_shapes, bound[0]), dynamic_axes, input_names)
        return Signature(self.parameters, calls[0], inputs)

    def run_traced(self, arguments: dict[str, Any]) -> Any:
        """Runs the model under the active tracer, on arguments given by parameter name."""
        raise NotImplementedError

    def rejection_of_example(self) -> Exception | None:
        """The exception that the model raises on its first example in eager, or None."""
        if any(tensor.is_meta for tensor in ModuleState(self.model).tensors.values()):
            return None
        try:
            args, kwargs = copied(self.calls[0])
            with preserving_state(self.model), torch.no_grad(), torch.random.fork_rng(devices=[]):
                self.model(*args, **kwargs)
        except Exception as error:
            return error
        return None

    def is_training(self) -> bool:
        """Whether any of the model's modules is in training mode."""
        modules = ModuleState(self.model).modules
        return any(is_in_training_mode(module) for module in modules if not _ignores_its_mode(module))

    def call_of(self, example: Any) -> Call:
        """A further call, given as `examples` takes it."""
        return self._further_call(example, self.calls[0])

    def _further_call(self, example: Any, first: Call) -> Call:
        if isinstance(example, Call):
            return example
        if isinstance(example, Mapping) and example.keys() <= {*self.parameters.names, *first.kwargs}:
            return Call((), dict(example))
        args = _as_tuple(example)
        by_position = self.parameters.names[: len(args)]
        return Call(args, {name: value for name, value in first.kwargs.items() if name not in by_position})

    def _declared(self, dynamic_shapes: Any, arguments: dict[str, Any]) -> Declared:
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(self.model, *self.calls[0])
        return declared_by_shapes(dynamic_shapes, self.parameters, arguments)


class CallableSource(Source):
    """A module or a function, whose Python is run to trace it."""

    def run_traced(self, arguments: dict[str, Any]) -> Any:
        call = self.parameters.unbind(arguments, self.calls[0])
        return self.model(*call.args, **call.kwargs)


class ScriptSource(CallableSource):
    """A TorchScript module, method or function. The trace runs its translation to Python."""

    def __init__(
        self, model: Any, args: Any, kwargs: Mapping[str, Any] | None, examples: Sequence[Any]
    ) -> None:
        if isinstance(model, torch.ScriptMethod):
            model = through_its_module(model)
        super().__init__(model, args, kwargs, examples)

    @property
    def name(self) -> str:
        if isinstance(self.model, torch.jit.ScriptFunction):
            return str(self.model.name)
        return class_name_of(getattr(self.model, "__self__", self.model))


class GraphSource(Source):
    """An `fx.GraphModule`. It is replayed node by node, so that each node keeps its source location."""

    model: fx.GraphModule

    def run_traced(self, arguments: dict[str, Any]) -> Any:
        call = self.parameters.unbind(arguments, self.calls[0])
        # An `fx.Interpreter` takes no keywords.
        return self.model(*call.args, **call.kwargs) if call.kwargs else replay(self.model)(*call.args)


class ExportedProgramSource(Source):
    """An `ExportedProgram`, which brings its own example call and dynamic dimensions."""

    model: fx.GraphModule
    exported_program: ExportedProgram

    def __init__(
        self, model: ExportedProgram, args: Any, kwargs: Mapping[str, Any] | None, examples: Sequence[Any]
    ) -> None:
        self.exported_program = model
        if not _as_tuple(args) and not kwargs:
            args, kwargs = example_of(model)
        super().__init__(model.module(), args, kwargs, examples)

    def run_traced(self, arguments: dict[str, Any]) -> Any:
        return replay(self.model)(*(arguments[name] for name in self.parameters.names))

    def is_training(self) -> bool:
        return False  # the mode is baked into the graph

    def _declared(self, dynamic_shapes: Any, arguments: dict[str, Any]) -> Declared:
        """The program's own dynamic dimensions. `dynamic_shapes` can only name them."""
        ordered = {name: arguments[name] for name in self.parameters.names}
        own = zip((path for path, _ in leaves(ordered)), dimensions_of(self.exported_program))
        spec = None if dynamic_shapes == "auto" else dynamic_shapes
        named = declared_by_shapes(spec, self.parameters, arguments)
        return {
            path: {
                axis: _renamed(dimension, named.get(path, {}).get(axis)) for axis, dimension in axes.items()
            }
            for path, axes in own
            if axes is not None
        }


def _ignores_its_mode(module: nn.Module) -> bool:
    """Whether this is what torch's quantization makes: in training mode, but fit only for inference."""
    if isinstance(module, fx.GraphModule):  # PT2E's refuses `eval()`, and has the mode in its operators
        calls = [node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
        given = (bind(node.target, node.args, node.kwargs) for node in calls)
        is_quantized = any(node.target.namespace == "quantized_decomposed" for node in calls)
        return is_quantized and not any(call.get("train") or call.get("training") for call in given)
    home = type(module).__module__
    is_quantized = home.startswith("torch.ao.nn.") and ".quantized." in home
    is_inert = type(module) in (nn.Module, nn.Identity) or home.startswith("torch.export.")
    return is_inert or (is_quantized and not getattr(module, "dropout", 0))


def _form_of(model: Any) -> type[Source]:
    if isinstance(model, ExportedProgram):
        return ExportedProgramSource
    if isinstance(_unwrapped(model), (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod)):
        return ScriptSource
    return GraphSource if isinstance(_unwrapped(model), fx.GraphModule) else CallableSource


def in_parameter_order(parameters: Parameters, call: Call) -> Call:
    """The same call, with its keywords in the order in which they could be passed by position."""
    order = [name for name in parameters.names if name in call.kwargs]
    return Call(call.args, dict.fromkeys(order) | call.kwargs)


def _as_tuple(args: Any) -> tuple[Any, ...]:
    return tuple(args) if type(args) in (tuple, list) else (args,)


def _renamed(dimension: Dimension, wanted: Dimension | None) -> Dimension:
    return replace(dimension, name=wanted.name) if wanted and wanted.name else dimension


def _require_traceable(model: Any) -> None:
    if inspect.isclass(model) or not callable(model):
        what = f"the class {model.__name__}" if inspect.isclass(model) else f"a {type(model).__name__}"
        raise InputError(f"The model is {what}. Pass a module, a function or an ExportedProgram.")
    if isinstance(model, torch.jit.ScriptModule) and not hasattr(model, "forward"):
        methods = ", ".join(model._c._method_names()) or "none"
        raise InputError(f"The TorchScript module has no forward. Pass one of its methods: {methods}.")
    if isinstance(model, nn.Module) and any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy layers with no weights yet. Run it once before exporting.")


def _unwrapped(model: Any) -> Callable[..., Any]:
    """The model inside a data-parallel or `torch.compile` wrapper."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _unwrapped(model.module)
    return model._orig_mod if isinstance(model, OptimizedModule) else model

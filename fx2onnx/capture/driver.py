"""One trace of a model, from its example calls to a functional aten graph."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch import fx
from torch._ops import OpOverload

from fx2onnx.capture import autograd  # noqa: F401 - registers overrides
from fx2onnx.capture.arguments import call_traced, input_proxies
from fx2onnx.capture.autograph import Autograph
from fx2onnx.capture.autograph.guards import UserGuardHandler
from fx2onnx.capture.autograph.paths.operator_errors import raise_as_eager_would
from fx2onnx.capture.autograph.paths.paths import active_paths, problem_of
from fx2onnx.capture.control_flow.higher_order import generic_scans_as_loops
from fx2onnx.capture.control_flow.join import abstract_value_of, to_graph_value
from fx2onnx.capture.custom_operators import CustomOperators
from fx2onnx.capture.environment import interrupts
from fx2onnx.capture.environment.gradient_state import preserving_gradients
from fx2onnx.capture.environment.locations import Locator
from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.environment.monitoring import suspended
from fx2onnx.capture.environment.patches import exclusive, exporting
from fx2onnx.capture.environment.signals import Abort, Exhausted, NeedsAutograd, Restart
from fx2onnx.capture.function_mode import Overrides
from fx2onnx.capture.inputs.source import Source
from fx2onnx.capture.number_methods import python_numbers
from fx2onnx.capture.provenance.call_log import CallLog
from fx2onnx.capture.provenance.intermediates import Intermediate
from fx2onnx.capture.python_state import PythonState
from fx2onnx.capture.shapes.inference import Inference, Inferred
from fx2onnx.capture.shapes.input_sizes import InputSizes
from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.capture.state import Update, find_updates
from fx2onnx.capture.torchscript import Translations
from fx2onnx.capture.tracer.decomposer import Decomposer
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import CaptureError, ExportError, InputError, Problem, brief
from fx2onnx.core.pytree import Path
from fx2onnx.core.signature import Dimension, Signature
from fx2onnx.core.tensors import identity_of
from fx2onnx.core.types import TensorType


@dataclass
class Captured:
    """A traced model. Its graph takes the signature's inputs, and gives results, updates, intermediates."""

    graph: fx.Graph
    result_paths: list[Path]
    updates: list[Update]
    sizes: InputSizes
    definitions: dict[sympy.Symbol, sympy.Expr]
    decompose: Decomposer
    warnings: list[Problem]
    has_converted_python: bool  # source was rewritten or translated, or paths through it were merged
    loops_in_torchscript: bool
    caches: set[str]  # the updated tensors that no later call's result depends on
    has_autograd: bool  # the model takes derivatives
    has_quantized_layers: bool  # eager runs torch's integer kernels
    intermediates: list[Intermediate] = field(default_factory=list)


class NeedsStaticSizes(Restart):
    """A lowering needs dimensions to be static that the user left us free to specialize."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(f"an operator needs {', '.join(sorted(names))} to be static")
        self.names = names


@dataclass
class RetraceHints:
    """Facts from earlier traces that change the next one."""

    static_dimensions: set[str] = field(default_factory=set)
    state: dict[str, set[int]] = field(default_factory=dict)  # updated tensors, and their axes that grow
    has_autograd: bool = False
    inferred: dict[Any, Inferred] = field(default_factory=dict)  # the results of meta functions
    autograph: Autograph = field(default_factory=Autograph)  # rewritten functions, and branches' fallbacks
    torchscript: Translations = field(default_factory=Translations)

    def add(self, restart: Restart) -> None:
        """Takes in what a restart asks for. The others have updated these hints before they were raised."""
        if isinstance(restart, NeedsAutograd):
            self.has_autograd = True
        elif isinstance(restart, NeedsStaticSizes):
            self.static_dimensions |= restart.names


def capture(
    source: Source,
    signature: Signature,
    hints: RetraceHints,
    state_as_inputs: bool,
    custom: CustomOperators,
    call_log: CallLog | None = None,
) -> Captured:
    """Traces the model once. Raises `Restart` if it must be traced again, with what `hints` then holds."""
    module_state = ModuleState(source.model)
    trace = _Trace(source, signature, module_state, hints, state_as_inputs, custom, call_log)
    try:
        with (
            exclusive(),
            interrupts.held(),
            preserving_gradients(module_state.tensors.values()),
            hints.torchscript.as_python(module_state.modules),
            call_log.following(trace.tracer, trace.sizes, module_state) if call_log else nullcontext(),
        ):
            return trace.run()
    except Exhausted as limit:
        raise CaptureError.of(limit.problem) from None
    except ExportError:
        raise
    except (Exception, Abort) as error:
        failure = _error_for(error, source, trace.tracer.locator)
        # Torch's code takes a dynamic size for more than 1, so it may fail where the example's broadcasts.
        units = trace.sizes.optional_units() if isinstance(error, Exception) else None
    if units and isinstance(failure, CaptureError):
        hints.autograph = Autograph()  # what it has given up on may have failed for the same reason
        raise NeedsStaticSizes(units)
    raise failure


def _error_for(error: Exception | Abort, source: Source, locator: Locator) -> ExportError:
    """The error for a failed trace. If the real model fails on the example too, that is the cause."""
    if (rejection := source.rejection_of_example()) is not None:
        what = f"The model rejects the example: {type(rejection).__name__}: {brief(rejection)}"
        return InputError.of(
            Problem(what, locator.of_exception(rejection), "Pass arguments that it runs on.")
        )
    failure = CaptureError.of(problem_of(error, locator))
    failure.__context__, failure.__suppress_context__ = None if isinstance(error, Abort) else error, True
    return failure


class _Trace:
    """One run of the model under the tracer."""

    def __init__(
        self,
        source: Source,
        signature: Signature,
        module_state: ModuleState,
        hints: RetraceHints,
        state_as_inputs: bool,
        custom: CustomOperators,
        call_log: CallLog | None,
    ) -> None:
        self._source, self._signature, self._module_state, self._hints = (
            source,
            signature,
            module_state,
            hints,
        )
        self._state_as_inputs, self._custom = state_as_inputs, custom
        shape_env = TracingShapeEnv()
        dispatch = custom.dispatch_from_model
        self._route = call_log.logging(dispatch) if call_log else dispatch
        self._is_in_an_operator = False
        self.tracer = Tracer(shape_env, Inference(shape_env), Locator(module_state.modules), self._dispatch)
        self.tracer.weight_names, self.tracer.has_autograd = module_state.names, hints.has_autograd
        self.sizes = InputSizes(shape_env, hints.static_dimensions)
        self._guards = shape_env.guard_handler = UserGuardHandler(self.tracer, self.sizes, hints.autograph)

    def run(self) -> Captured:
        """Traces the model, and puts its Python state back whatever happens."""
        tracer, autograph = self.tracer, self._hints.autograph
        state = self._state = PythonState(self._source, self._module_state, self._signature, tracer.locator)
        try:
            with (
                exporting(),
                tracer.locator.following(sys._getframe()),
                tracer.tracing(),
                python_numbers(),
                self._custom.traced_through(tracer),
                self._custom.symbolics.following(tracer),
                generic_scans_as_loops(),
                self._hints.torchscript.intercepting(),
                Overrides(tracer),
            ):
                self._declare_state()
                given = input_proxies(tracer, self.sizes, self._signature)
                tracer.infer.share(self._hints.inferred)
                with autograph.following(tracer, self._guards, state):
                    results = call_traced(tracer, self._signature, given, self._call, state.roots)
                    nodes = [
                        to_graph_value(tracer, value, abstract_value_of(tracer, value))
                        for value in results.values()
                    ]
                    updates = list(find_updates(tracer, self._module_state))
        finally:
            state.restore()
        self._restart_for_new_state(updates)
        if not nodes and not updates:
            raise InputError("The model returns no tensor or number, so there is nothing to export.")
        tracer.graph.output((*nodes, *(update.after for update in updates)))
        warnings, caches = state.review(updates)
        return Captured(
            tracer.graph,
            list(results),
            updates,
            self.sizes,
            tracer.shape_env.definitions,
            Decomposer(tracer.shape_env, tracer.infer, self._custom.dispatch),
            [*self._guards.warnings, *tracer.stored_gradients.warnings, *warnings],
            autograph.has_converted_python or self._hints.torchscript.has_any,
            self._hints.torchscript.has_loops,
            caches,
            tracer.has_autograd,
            bool(tracer.unpacked),
        )

    def _call(self, arguments: dict[str, Any]) -> Any:
        """Runs the model from its first state. It runs several times where it has paths of its own."""
        self._require_first_buffers()
        self._state.start_call()
        self.tracer.stored_gradients.start_call(len(self.tracer.scopes))
        result = self._source.run_traced(arguments)
        if len(self.tracer.scopes) > 1:  # the last of the paths has no next one to notice
            self._require_first_buffers()
        return result

    def _require_first_buffers(self) -> None:
        module_state, present = self._module_state, dict(self._module_state.present_tensors())
        assigned = (
            name for name, first in module_state.tensors.items() if present.get(name, first) is not first
        )
        if any(
            module_state.is_buffer(n) or identity_of(module_state.tensors[n]) in self.tracer.weights
            for n in assigned
        ):
            self.tracer.abort(
                "The model assigns to its buffers, and is traced once for each side of a condition.",
                "Update the buffers in place, with `copy_`, or export one graph for each case.",
            )

    def _dispatch(self, tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_in_an_operator:
            return self._route(tracer, op, args, kwargs)
        interrupts.deliver()
        self._is_in_an_operator = True
        try:
            with suspended():
                if (paths := active_paths.get(None)) is None:
                    return self._route(tracer, op, args, kwargs)
                self._hints.autograph.scout.step()
                raise_as_eager_would(paths, op, args, kwargs)
                result = self._route(tracer, op, args, kwargs)
                paths.promotions.follow(op, args, kwargs, result)
                return result
        finally:
            self._is_in_an_operator = False

    def _declare_state(self) -> None:
        for name, axes in self._hints.state.items():
            tensor = self._module_state.tensors[name]
            dimensions = {axis: Dimension(f"{name}_dim{axis}", declared=False) for axis in axes}
            shape = self.sizes.shape_of(name, tensor, dimensions)
            self.tracer.variable_weights[name] = TensorType.contiguous(tensor.dtype, shape)

    def _restart_for_new_state(self, updates: list[Update]) -> None:
        """Restarts if state was taken for constant, or for fixed in size."""
        known = {name: set(axes) for name, axes in self._hints.state.items()}
        for update in updates:
            axes = update.changing_axes if self._state_as_inputs else []
            if axes or update.before.meta["weight"].is_baked_in:
                self._hints.state.setdefault(update.name, set()).update(axes)
        if known != self._hints.state:
            raise Restart("a tensor that was taken for a constant is updated, or grows")

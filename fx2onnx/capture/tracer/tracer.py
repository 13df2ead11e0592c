"""Records the aten operators that the model calls, as an fx graph without mutation."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from fx2onnx.capture.environment.locations import Locator
from fx2onnx.capture.environment.module_state import Weight
from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.shapes.inference import CPU, Inference
from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.capture.tracer import aliasing
from fx2onnx.capture.tracer.constants import is_constant, value_of
from fx2onnx.capture.tracer.gradients import GradientCuts, StoredGradients
from fx2onnx.capture.tracer.numpy_sharing import NumpySharing
from fx2onnx.capture.tracer.quantized import Grid, Quantized, is_real_quantized
from fx2onnx.capture.tracer.tensors import AliasLink, MaybeClobbered, Storage, Traced, View, ViewOp
from fx2onnx.core.errors import Location, Problem, Refusal
from fx2onnx.core.op_schemas import writes
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Symbolic
from fx2onnx.core.tensors import identity_of, overlap
from fx2onnx.core.types import TensorType

_active: ContextVar["Tracer"] = ContextVar("active_tracer")
PLAIN_TENSORS = (Traced, torch.Tensor, torch.nn.Parameter)
# Protobuf reads 30 nested subgraphs. The rest is left for the loops that lowerings add.
MAX_NESTING = 28


def active_tracer() -> "Tracer":
    """The tracer of the trace that is running in this context."""
    return _active.get()


def is_plain_tensor(x: torch.Tensor) -> bool:
    """Whether a tensor is neither of a user's subclass nor a wrapper made by `vmap` or `grad`."""
    return type(x) in PLAIN_TENSORS and not torch._C._functorch.is_functorch_wrapped_tensor(x)


@dataclass(eq=False)
class Scope:
    """The main graph, a branch, or the body of a loop. Its nodes read outer ones directly."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    facts: dict[Any, Any] = field(default_factory=dict)
    # For each outer storage that the scope writes: its last content, and its content before the scope.
    written: dict[Storage, fx.Node | MaybeClobbered] = field(default_factory=dict)
    overwritten: dict[Storage, fx.Node | MaybeClobbered] = field(default_factory=dict)
    data_dependent_calls: dict[Any, fx.Node] = field(default_factory=dict)
    undo_log: list[tuple[Storage, fx.Node | MaybeClobbered]] = field(default_factory=list)


class Tracer(TorchDispatchMode):
    """The dispatch mode that holds the graph being traced. `dispatch` decides what each operator becomes.

    The tracer functionalizes as it goes. A write to a view becomes a scatter into its base, and other views
    are recomputed when next read.
    """

    def __init__(self, shape_env: TracingShapeEnv, infer: Inference, locator: Locator, dispatch: Any) -> None:
        super().__init__()
        self.shape_env, self.infer, self.locator, self._dispatch = shape_env, infer, locator, dispatch
        self.scopes = [Scope()]
        self.operator_count = 0
        self.on_stored: Callable[[Any], None] = lambda item: None  # told of what goes into a dynamic list
        self.has_autograd = False
        self.has_run_with_grad = False  # whether an operator was called while gradients were enabled
        self.weight_names: dict[tuple[Any, ...], str] = {}
        self.variable_weights: dict[str, TensorType] = {}  # state, which must not be taken for constant
        self.weights: dict[tuple[Any, ...], tuple[fx.Node, Traced]] = {}
        self.unpacked: dict[Any, Any] = {}  # the plain tensors in quantized tensors and packed parameters
        self.decomposing: list[OpOverload] = []  # the operators being decomposed, outermost first
        self.numpy = NumpySharing(self)
        self.gradient_cuts, self.stored_gradients = GradientCuts(), StoredGradients()
        self.addresses: dict[Storage, int] = {}  # made up, for storages whose `data_ptr` was asked for
        # Where the strides of an unknown layout were asked for, and whether `as_strided` then took them back.
        self.guessed_strides: dict[Storage, Location | None] = {}
        self._by_storage: defaultdict[int, list[tuple[fx.Node, Storage]]] = defaultdict(list)
        self._proxies: dict[int, tuple[torch.Tensor, Traced]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that would shield us from Dynamo costs more than most operators

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in PLAIN_TENSORS for kind in types):
            return NotImplemented  # a tensor subclass first turns the call into plain ones
        self.operator_count += 1
        self.has_run_with_grad |= torch.is_grad_enabled()
        with torch._C.DisableTorchFunction():
            if args and is_real_quantized(args[0]) and not writes(op):
                with self:
                    return op(self.quantized(args[0]), *args[1:], **(kwargs or {}))
            return self._dispatch(self, op, args, kwargs or {})

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Within this, the tracer is active and torch calls are traced."""
        token = _active.set(self)
        try:
            # Below autograd, operators such as `linear` arrive whole.
            level = nullcontext() if self.has_autograd else torch._C._AutoDispatchBelowADInplaceOrView()
            with torch.set_grad_enabled(self.has_autograd), level, self.numpy.following(), self:
                yield
            if location := next(filter(None, self.guessed_strides.values()), None):
                raise Abort(unknown_layout("stride()", location))
        finally:
            _active.reset(token)

    def reentered(self) -> AbstractContextManager[Any]:
        """Within this, torch calls are traced, also while the tracer is handling one."""
        return nullcontext() if _get_current_dispatch_mode() is self else self

    @property
    def graph(self) -> fx.Graph:
        """The graph of the innermost scope, to which nodes are added."""
        return self.scopes[-1].graph

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        """Records into a scope, which may be entered again. Its writes and facts hold only inside it."""
        if len(self.scopes) > MAX_NESTING:
            self.abort(
                f"Branches and loops nest more than {MAX_NESTING} deep, which no ONNX tool can read.",
                "Nest them less deeply, or choose with torch.where or by indexing a tensor.",
            )
        self.scopes.append(scope)
        self.shape_env.facts = self.shape_env.facts.new_child(scope.facts)
        for storage, node in scope.written.items():
            storage.node = node
        try:
            yield scope
        finally:
            for storage, node in scope.overwritten.items():
                storage.node = node
            self.shape_env.facts = self.shape_env.facts.parents
            self.scopes.pop()

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back the writes and facts of this scope from here on. The nodes stay."""
        scope, start = self.scopes[-1], len(self.scopes[-1].undo_log)
        tables: list[dict[Any, Any]] = [scope.written, scope.overwritten, self.shape_env.facts.maps[0]]  # type: ignore[list-item]
        saved = [table.copy() for table in tables]

        def undo() -> None:
            while len(scope.undo_log) > start:
                storage, node = scope.undo_log.pop()
                storage.node = node
            for table, content in zip(tables, saved):
                table.clear()
                table.update(content)

        return undo

    def is_in_scope(self, graph: fx.Graph) -> bool:
        """Whether the nodes of this graph can be read from here."""
        return graph is self.scopes[-1].graph or any(graph is scope.graph for scope in self.scopes)

    def cut_gradients(self, values: Any) -> None:
        """Notes that these values, in any nest of lists, go where autograd does not follow them."""
        if self.has_autograd:
            self.gradient_cuts.add(flattened(values), self.locator.here())

    def abort(self, what: str, remedy: str) -> NoReturn:
        """Ends the trace with a problem at the model's current line."""
        raise Abort(Problem(what, self.locator.here(), remedy))

    # Recording

    def record(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], refusal: Refusal | None = None
    ) -> Any:
        """Records an operator that writes to nothing, and returns its traced results."""
        inputs: list[Any] = []
        input_views: list[View] = []

        def as_input(arg: Any) -> Any:
            if isinstance(arg, torch.Tensor):
                input_views.append(self.traced(arg).storage_view)
            arg = self.argument(arg)
            inputs.append(arg)
            return arg

        node_args = map_nested(as_input, args)
        node_kwargs = {name: map_nested(as_input, arg) for name, arg in kwargs.items()}
        types = map_nested(self._type_of, args)
        inferred = self.infer(
            op, types, {name: map_nested(self._type_of, arg) for name, arg in kwargs.items()}
        )
        typed, copy = inferred.result, None
        if op in aliasing.COPY_IF_NEEDED:
            copy = aliasing.type_if_sometimes_copied(
                op, self.traced(args[0]).storage_view, args, kwargs, typed
            )
        elif inferred.may_alias and isinstance(typed, TensorType):
            copy = TensorType.contiguous(typed.dtype, typed.shape)
        if inferred.is_identity and copy is None:
            return args[0]

        is_repeatable = torch.Tag.nondeterministic_seeded not in op.tags
        constant = is_repeatable and all(map(_is_constant_input, inputs))
        if inferred.depends_on_data and is_repeatable:
            key = (op, node_args, *node_kwargs.items())
            node = self.once(key, lambda: self.node(op, node_args, node_kwargs, typed))
        else:
            node = self.node(op, node_args, node_kwargs, copy or typed)
        node.meta.update(constant=constant, refusal=refusal)
        if inferred.depends_on_data and constant:
            return map_nested(
                lambda real: self.literal(real) if torch.is_tensor(real) else real, value_of(node)
            )
        if inferred.is_view and copy is None:
            step = ViewOp(op, tuple(args[1:]), kwargs, None)
            return self.results(node, self.traced(args[0]).storage_view, step)
        result = self.results(node)
        if copy is not None:
            AliasLink(op, self.traced(args[0]).storage_view, result.storage_view)
            result.storage_view.storage.is_layout_known = aliasing.is_copy_layout_known(op)
        elif not aliasing.has_known_layout(op, kwargs, input_views):
            aliasing.forget_layouts(result, input_views)
        return result

    def once(self, key: Any, record: Callable[[], fx.Node]) -> fx.Node:
        """The node of an equal data-dependent call in scope, or else a new one from `record`.

        Equal calls thus share their symbols, so that `a[mask]` and `b[mask]` are known to match.
        """
        for scope in self.scopes:
            if key in scope.data_dependent_calls:
                return scope.data_dependent_calls[key]
        return self.scopes[-1].data_dependent_calls.setdefault(key, record())

    def primitive(self, target: Primitive, args: Sequence[Any], typed: Any) -> fx.Node:
        """Adds a node for one of our primitives, with the result type `typed`."""
        self.cut_gradients(args)
        return self.node(target, map_nested(self.argument, args), {}, typed)

    def node(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], typed: Any, name: str = ""
    ) -> fx.Node:
        """Adds a call node with the result type `typed`, located at the model's current line."""
        name = name or (target._opname if isinstance(target, OpOverload) else str(target))
        node = self.graph.create_node("call_function", target, args, kwargs, name=name)
        node.meta = {"type": typed, "location": self.locator.here()}
        if self.decomposing:
            node.meta["within"] = self.decomposing[0]
        return node

    def placeholder(self, name: str, typed: Any) -> fx.Node:
        """Adds an input to the innermost graph."""
        node = self.graph.placeholder(name)
        node.meta["type"] = typed
        return node

    def item_of(self, node: fx.Node, index: int) -> fx.Node:
        """Adds a node that picks one of a node's several results."""
        item = self.node(operator.getitem, (node, index), {}, node.meta["type"][index], name=node.name)
        item.meta["constant"] = is_constant(node)
        return item

    def results(self, node: fx.Node, parent: View | None = None, step: ViewOp | None = None) -> Any:
        """What the model sees of a node: tensors, symbolic numbers, or a list of them."""
        typed = node.meta["type"]
        if isinstance(typed, tuple):
            steps = [step and step._replace(piece=index) for index in range(len(typed))]
            return [self.results(self.item_of(node, index), parent, step) for index, step in enumerate(steps)]
        if not isinstance(typed, TensorType):
            return self.shape_env.wrap(typed)
        storage = Storage(node, len(self.scopes)) if parent is None else parent.storage
        return Traced(self, View(node, storage, parent, step))

    # Reading and writing

    def argument(self, arg: Any) -> Any:
        """An argument as a node holds it."""
        if isinstance(arg, torch.Tensor):
            return self.read(self.traced(arg).storage_view)
        if isinstance(arg, SYMBOLIC_TYPES):
            return self.shape_env.unwrap(arg)
        return CPU if isinstance(arg, torch.device) else arg

    def read(self, view: View) -> fx.Node:
        """The view's current node. Its view ops are replayed if the storage has been written since."""
        present = self.present(view.storage)
        if view.parent is None or view.step is None:
            return present
        if view.seen is not present or not self.is_in_scope(view.node.graph):
            op, args, kwargs, index = view.step
            taken = self.record(op, (Traced(self, view.parent), *args), kwargs)
            view.node, view.seen = self.argument(taken if index is None else taken[index]), present
        return view.node

    def present(self, storage: Storage) -> fx.Node:
        """The storage's current node. Aborts if that may be clobbered, or is out of scope."""
        if storage in self.numpy.borrowed:
            self.numpy.before_read(storage)
        if isinstance(storage.node, MaybeClobbered):
            self.abort(
                f"A tensor is read after the in-place write at {storage.node.location.source}, "
                "which may or may not have changed it: the two share memory in some runs only.",
                "Write `x = x + y` there instead of updating in place, or `.clone()` the tensor first.",
            )
        if not self.is_in_scope(storage.node.graph):
            made = storage.node.meta.get("location", Location()).source
            self.abort(
                f"A tensor that was made inside a branch or a loop{f', at {made},' if made else ''} "
                "is read outside it.",
                "Pass it out through a local variable, not through a cache, a global or a callback.",
            )
        return storage.node

    def overwrite(self, storage: Storage, node: fx.Node | MaybeClobbered) -> None:
        """Sets the storage's content, and logs the write so that the scope can undo or export it."""
        scope = self.scopes[-1]
        scope.undo_log.append((storage, storage.node))
        if storage.depth < len(self.scopes):
            scope.overwritten.setdefault(storage, storage.node)
            scope.written[storage] = node
        storage.node = node

    # Real tensors

    def traced(self, tensor: torch.Tensor) -> Traced:
        """The tensor itself if it is traced, or else its proxy, so that no write reaches a real tensor."""
        if isinstance(tensor, Traced) and tensor.tracer is self:
            return tensor
        if id(tensor) not in self._proxies:
            real = tensor.outside_its_trace() if isinstance(tensor, Traced) else tensor
            self._proxies[id(tensor)] = tensor, self._weight(real)
        return self._proxies[id(tensor)][1]

    def quantized(self, real: torch.Tensor) -> Quantized:
        """The proxy for a real quantized tensor."""
        if id(real) not in self.unpacked:
            with _disable_current_modes():
                self.unpacked[id(real)] = real, real.int_repr()
        levels = self.unpacked[id(real)][1]
        self.weight_names[identity_of(levels)] = self.weight_names.get(identity_of(real), "")
        return Quantized(self.traced(levels), Grid.of(real))

    def literal(self, tensor: torch.Tensor) -> Traced:
        """A new tensor with this content."""
        return self.results(
            self._attribute(Weight(tensor, ""), TensorType.contiguous(tensor.dtype, tensor.shape))
        )

    def _weight(self, tensor: torch.Tensor) -> Traced:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            self.abort(
                "A tensor in vmap or a torch.func transform goes through a branch, a loop or Python data.",
                "Keep that function to plain operators, such as torch.where.",
            )
        if tensor.is_quantized:
            self.abort(
                "A quantized tensor goes through a branch, a loop or a call that cannot take one.",
                "Dequantize it first.",
            )
        if tensor.layout != torch.strided:
            self.abort(
                "This line needs a sparse tensor, which ONNX cannot hold.", "Call `.to_dense()` on it first."
            )
        identity = identity_of(tensor)
        if identity not in self.weights:
            weight = Weight(tensor, self.weight_names.get(identity, ""))
            typed = self.variable_weights.get(weight.name)
            node = self._attribute(
                weight, typed or TensorType(tensor.dtype, tuple(tensor.shape), tensor.stride())
            )
            node.meta["constant"] &= typed is None
            proxy = Traced(self, View(node, Storage(node, depth=1)))
            self._link_overlapping(node, proxy.storage_view.storage)
            self.weights[identity] = node, proxy
        return self.weights[identity][1]

    def _link_overlapping(self, node: fx.Node, storage: Storage) -> None:
        """Marks overlapping weights as may-alias, since they cannot follow each other's writes."""
        tensor = node.meta["weight"].tensor
        neighbours = self._by_storage[tensor.untyped_storage()._cdata]
        for other_node, other in neighbours:
            if overlap(tensor, other_node.meta["weight"].tensor):
                storage.may_alias[other] = other.may_alias[storage] = None
                if isinstance(other.node, MaybeClobbered):
                    storage.node = other.node
                elif other.node is not other_node:
                    storage.node = MaybeClobbered(other.node.meta.get("location", Location()))
        neighbours.append((node, storage))

    def _attribute(self, weight: Weight, typed: TensorType) -> fx.Node:
        node = self.scopes[0].graph.create_node("get_attr", weight.name or "constant", name="weight")
        node.meta = {"type": typed, "weight": weight, "constant": not weight.tensor.is_meta}
        return node

    def _type_of(self, arg: Any) -> Any:
        return self.traced(arg).storage_view.type if isinstance(arg, torch.Tensor) else self.argument(arg)


def unknown_layout(query: str, location: Location) -> Problem:
    """The problem with a query whose result rests on a layout that the trace does not know."""
    what = f"The result of {query} depends on a memory layout that is known only at run time."
    return Problem(what, location, "Call `.contiguous()` on the tensor first, whatever its layout.")


def _is_constant_input(arg: Any) -> bool:
    return is_constant(arg) if isinstance(arg, fx.Node) else not isinstance(arg, Symbolic)

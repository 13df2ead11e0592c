"""Translates a TorchScript graph to a Python function whose source autograph can read."""

import collections
import functools
import inspect
import itertools
import keyword
import linecache
import math
import re
import warnings
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from fx2onnx.capture.autograph.paths.pairing import UNSET
from fx2onnx.capture.environment.locations import ORIGINS
from fx2onnx.capture.environment.script_state import ScriptInstance
from fx2onnx.capture.torchscript import nested, runtime
from fx2onnx.capture.torchscript.origins import origin_of
from fx2onnx.capture.torchscript.spellings import PRIMITIVES, is_dispatched, is_text_method, spelling_of

# Types of `torch._C`, whose stubs lack most of what is used here.
Graph: TypeAlias = Any
Node: TypeAlias = Any
Value: TypeAlias = Any

_CALL_SITE = "prim::CallSite"  # our own kind of node, which keeps the place of a call that is inlined
_OUTPUT = ("prim::Print", "aten::warn")
_SILENT = (*_OUTPUT, "prim::Constant", "prim::Uninitialized", "prim::profile")
_ENDLESS = 2**63 - 1  # the trip count of a `while`
_serial = itertools.count()
_parse_schema = functools.cache(torch._C.parse_schema)


def translate(graph: Graph, name: str, module_types: Container[str]) -> Callable[..., Any]:
    """The function that does what the graph does. It calls the methods of modules, and inlines all others."""
    translator = _Translator(module_types)
    source = translator.function(graph)
    filename = f"<TorchScript of {name} {next(_serial)}>"
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            code = compile(source, filename, "exec", dont_inherit=True)
    except (SyntaxError, RecursionError, MemoryError):
        runtime.refuse(f"in {name} more levels of branches or loops than Python allows")
    exec(code, translator.namespace)
    function = translator.namespace["translated"]
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


class _Translator:
    """Writes a statement for each node, and a variable for each value.

    Text from the graph enters the source only as a literal or a checked identifier.
    """

    def __init__(self, module_types: Container[str]) -> None:
        self._module_types = module_types
        self._lines: list[str] = []
        self._nodes: list[tuple[Node, Node | None]] = []  # for each line: its node, and the latest call
        self._node: Node = None
        self._call_site: Node = None
        self._depth = 0
        self._names: dict[Value, str] = {}
        self._variables: list[str] = []  # those that the present block has bound
        self._graphs: list[Graph] = []  # they own the nodes
        self.namespace: dict[str, Any] = {
            "__name__": "translated_torchscript",
            ORIGINS: functools.cache(self._origin),
            "torch": torch,
            "aten": torch.ops.aten,
            "math": math,
            "script": runtime,
            "nested": nested,
            "UNSET": UNSET,
        }

    def function(self, graph: Graph) -> str:
        """The source of the function `translated`."""
        graph = self._inlined(graph)
        self._emit(f"def translated({', '.join(map(self._bind, graph.inputs()))}):")
        self._depth += 1
        if self._statements(graph):
            self._emit(f"return {', '.join(self._operands(graph.outputs()))}")
        return "".join(self._lines)

    def _inlined(self, graph: Graph) -> Graph:
        self._graphs.append(graph := graph.copy())
        for call in (*graph.findAllNodes("prim::CallMethod"), *graph.findAllNodes("prim::CallFunction")):
            graph.create(_CALL_SITE, 0).copyMetadata(call).insertBefore(call)
            kind = call.inputsAt(0).type()
            if kind.kind() == "ClassType" and kind.qualified_name() in self._module_types:
                call.inputsAt(0).setType(torch._C.AnyType.get())  # hides the method from the inliner
        torch._C._jit_pass_inline(graph)
        return graph

    def _origin(self, line: int) -> Any:
        node, call_site = self._nodes[line - 1]
        return None if node is None else origin_of(node, call_site)

    # Text

    def _emit(self, statement: str) -> None:
        self._lines.append(f"{' ' * self._depth}{statement}\n")
        self._nodes.append((self._node, self._call_site))

    def _bind(self, value: Value) -> str:
        """A new variable for the value."""
        stem = re.sub(r"[^a-zA-Z]+", "_", value.debugName()).strip("_")
        self._names[value] = name = f"{stem}_{len(self._names)}"
        self._variables.append(name)
        return name

    def _global(self, value: Any) -> str:
        self.namespace[name := f"CONSTANT{len(self.namespace)}"] = value
        return name

    def _literal(self, value: Any) -> str:
        if type(value) is list:
            return f"[{', '.join(map(self._literal, value))}]"
        if value is None or type(value) in (bool, str):
            return repr(value)
        if type(value) in (int, float) and math.isfinite(value):
            return f"({value!r})" if repr(value).startswith("-") else repr(value)
        return self._global(value)

    def _operands(self, values: Iterable[Value]) -> list[str]:
        return [self._names[value] if value in self._names else self._constant(value) for value in values]

    def _constant(self, value: Value) -> str:
        if value.node().kind() == "prim::Uninitialized":
            return "UNSET"
        try:
            return self._literal(value.toIValue())
        except RuntimeError:  # its class is in the archive only
            return _refusal(f"a constant of the type {value.type()}")

    def _assign(self, targets: Sequence[str], sources: Sequence[str]) -> None:
        if pairs := [pair for pair in zip(targets, sources, strict=True) if pair[0] != pair[1]]:
            self._emit(" = ".join(", ".join(side) for side in zip(*pairs)))

    def _result(self, node: Node, expression: str, unpacks: bool = False) -> None:
        targets = ", ".join(map(self._bind, node.outputs()))
        self._emit(f"{targets}{',' if unpacks else ''} = {expression}" if targets else expression)

    @contextmanager
    def _suite(self, header: str) -> Iterator[None]:
        """An indented block. Its variables end with it, so that no branch merges them and no loop carries."""
        self._emit(header)
        outer, self._variables, start = self._variables, [], len(self._lines)
        self._depth += 1
        yield
        if self._variables and not self._lines[-1].startswith("raise ", self._depth):
            self._emit(f"del {', '.join(self._variables)}")
        if len(self._lines) == start:
            self._emit("pass")
        self._depth -= 1
        self._variables = outer

    # Nodes

    def _statements(self, block: Any) -> bool:
        """Translates a block's nodes. Returns False if it ends by raising."""
        outer = self._node
        for node in block.nodes():
            kind, self._node = node.kind(), node
            if kind == _CALL_SITE:
                self._call_site = node
            elif kind in _SILENT or _is_only_printed(node):
                continue
            elif kind == "prim::RaiseException":
                self._emit(f"raise RuntimeError({self._operands(node.inputs())[0]})")
                self._node = outer
                return False
            elif kind in PRIMITIVES:
                self._result(node, _filled(PRIMITIVES[kind], self._operands(node.inputs())))
            elif kind.startswith("prim::") and (method := getattr(self, f"_prim_{kind[6:]}", None)):
                method(node, *self._operands(node.inputs()))
            else:
                self._operator(node, self._operands(node.inputs()))
        self._node = outer
        return True

    def _operator(self, node: Node, operands: list[str]) -> None:
        if (text := node.schema()) == "(no schema)":
            return self._result(node, _refusal(node.kind()))
        schema = _parse_schema(text)
        if template := spelling_of(schema):
            if schema.name == "aten::_set_item":  # a statement, whose result is the container
                self._emit(_filled(template, operands))
                template = "{0}"
            if node.outputsSize() == 1 and not node.output().uses():  # no second name for a list
                return self._emit(_filled(template, operands))
            return self._result(node, _filled(template, operands))
        if not is_dispatched(schema) and not is_text_method(schema):
            return self._result(node, _refusal(f"{schema.name}.{schema.overload_name}".rstrip(".")))
        namespace, name = schema.name.split("::")
        op = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
        function = (
            str(op) if namespace == "aten" and all(map(_is_name, str(op).split("."))) else self._global(op)
        )
        arguments = [
            f"{parameter.name}={operand}" if parameter.kwarg_only else operand
            for parameter, operand in zip(schema.arguments, operands, strict=True)
        ]
        if schema.name in runtime.SIZE_ARITHMETIC:
            function, arguments = "script.arithmetic", [function, *arguments]
        return self._result(node, f"{function}({', '.join(arguments)})")

    def _prim_If(self, node: Node, condition: str) -> None:
        results = [self._bind(value) for value in node.outputs()]
        for header, block in zip((f"if {condition}:", "else:"), node.blocks()):
            with self._suite(header):
                if self._statements(block):
                    self._assign(results, self._operands(block.outputs()))

    def _prim_Loop(self, node: Node, count: str, starts: str, *initial: str) -> None:
        (body,) = node.blocks()
        (index, *parameters), carries = body.inputs(), [self._bind(value) for value in node.outputs()]
        self._assign(carries, initial)
        self._names |= zip(parameters, carries)
        keep_going, *updated = body.outputs()
        serial = len(self._lines)
        position, flag = f"iteration{serial}", f"keep_going{serial}"
        self._names[index], is_while = position, count == str(_ENDLESS)
        self._assign([position, flag], ["0", starts])
        self._variables += [position, flag]
        trips = count if starts == "True" else f"{count} * {starts}"
        with self._suite(f"while {flag}:" if is_while else f"for {position} in range({trips}):"):
            if not self._statements(body):
                return
            self._assign([flag, *carries], self._operands([keep_going, *updated]))
            if is_while and index.uses():
                self._emit(f"{position} = {position} + 1")
        if not is_while and keep_going.toIValue() is not True:
            self._emit(f" if not {flag}: break")

    def _prim_fork(self, node: Node, *arguments: str) -> None:
        graph = self._inlined(node.g("Subgraph"))
        self._names |= zip(graph.inputs(), arguments)
        has_result = self._statements(graph)
        self._result(node, ", ".join(self._operands(graph.outputs())) if has_result else "UNSET")

    def _prim_GetAttr(self, node: Node, owner: str) -> None:
        name = node.s("name")
        self._result(node, f"{owner}.{name}" if _is_name(name) else f"getattr({owner}, {name!r})")

    def _prim_SetAttr(self, node: Node, owner: str, value: str) -> None:
        name = node.s("name")
        self._emit(f"{owner}.{name} = {value}" if _is_name(name) else f"setattr({owner}, {name!r}, {value})")

    def _prim_CallMethod(self, node: Node, owner: str, *arguments: str) -> None:
        self._result(node, f"script.call({', '.join([owner, repr(node.s('name')), *arguments])})")

    def _prim_PythonOp(self, node: Node, *operands: str) -> None:
        sources = {"c": map(self._global, node.scalar_args()), "d": iter(operands)}
        arguments = ", ".join(next(sources[letter]) for letter in node.cconv())
        self._result(node, f"{self._global(_callee_of(node.pyobj()))}({arguments})")

    def _prim_CreateObject(self, node: Node) -> None:
        self._result(node, f"{self._global(ScriptInstance)}()")

    def _prim_Enter(self, node: Node, manager: str) -> None:
        kind = node.input().type().qualified_name().rpartition(".")[2]
        if kind == "no_grad":
            self._emit(f"{manager}.prev = torch.is_grad_enabled()")
            self._emit("torch.set_grad_enabled(False)")
        elif kind != "record_function":
            self._emit(_refusal(f"the context manager {kind}"))
        self._result(node, "None")

    def _prim_Exit(self, node: Node, manager: str) -> None:
        if node.input().type().qualified_name().endswith(".no_grad"):
            self._emit(f"torch.set_grad_enabled({manager}.prev)")

    def _prim_TupleConstruct(self, node: Node, *items: str) -> None:
        named = _named_tuple(node.output().type())
        self._result(
            node, f"{self._global(named) if named else ''}({''.join(f'{item}, ' for item in items)})"
        )

    def _prim_DictConstruct(self, node: Node, *parts: str) -> None:
        self._result(node, f"{{{', '.join(f'{key}: {item}' for key, item in zip(parts[::2], parts[1::2]))}}}")

    def _prim_TupleUnpack(self, node: Node, items: str) -> None:
        self._result(node, items, unpacks=True)

    _prim_ListUnpack = _prim_TupleUnpack

    def _prim_TupleSlice(self, node: Node, items: str) -> None:
        self._result(node, f"{items}[{node.i('beg')}:{node.i('end')}]")

    def _prim_ConstantChunk(self, node: Node, x: str) -> None:
        self._result(node, f"{x}.chunk({node.i('chunks')}, {node.i('dim')})", unpacks=True)

    def _prim_isinstance(self, node: Node, value: str) -> None:
        self._result(node, f"script.is_instance({value}, *{self._global(tuple(node.tys('types')))})")


def _filled(template: str, operands: Sequence[str]) -> str:
    return template.format(*operands, all=", ".join(operands), rest=", ".join(operands[1:]))


def _refusal(what: str) -> str:
    """An expression that refuses when it is reached, so that a branch which is never taken does no harm."""
    return f"script.refuse({what!r})"


def _is_name(text: str) -> bool:
    """Whether the text can stand in source as it is, also within a class, where Python mangles some names."""
    return (
        text.isascii() and text.isidentifier() and not keyword.iskeyword(text) and not text.startswith("__")
    )


def _is_only_printed(node: Node) -> bool:
    """Whether the node makes text for nothing but a message. It would otherwise need a symbol's value."""
    if node.kind() not in ("aten::format", "aten::str", "aten::add") or str(node.output().type()) != "str":
        return False
    return all(use.user.kind() in _OUTPUT or _is_only_printed(use.user) for use in node.output().uses())


def _callee_of(function: Any) -> Any:
    """The Python to call for a `prim::PythonOp`."""
    owner = getattr(function, "__self__", None)
    if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function):
        return lambda *args: owner.apply(*args)  # the graph holds the C method that `apply` ends in
    # An ignored method is wrapped to take the C++ module.
    wrapped = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    return wrapped.get("unbound_method", function)


def _named_tuple(kind: Any) -> type | None:
    """The class of a tuple type that the user declared, or None for a plain tuple."""
    name, rest = kind.annotation_str, kind.str().removeprefix("NamedTuple(")
    if name.startswith("Tuple["):
        return None
    fields = []
    for element in kind.elements():
        field, _, rest = rest.partition(" : ")
        fields.append(field)
        rest = rest.removeprefix(f"{element.str()}, ")
    return _tuple_class(name.rpartition(".")[2], tuple(fields))


_tuple_class = functools.cache(collections.namedtuple)

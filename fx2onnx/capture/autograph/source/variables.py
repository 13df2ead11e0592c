"""What a function's source tells of its variables."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fx2onnx.capture.autograph.source.syntax import FUNCTIONS, walk_scope

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FRESH = (ast.List, ast.Dict, ast.ListComp, ast.DictComp, ast.Constant, ast.BinOp)
_MAKERS = ("list", "dict", "sorted")
# Neither these functions nor these methods keep the container that they are given.
_READERS = (*_MAKERS, "len", "tuple", "sum", "min", "max", "any", "all", "cat", "concat", "stack", "tensor")
_METHODS = ("append", "extend", "insert", "pop", "get", "copy", "update", "clear", "reverse", "setdefault")


@dataclass(frozen=True)
class Variables:
    """The scope and aliasing of one function's variables."""

    receiver: str = ""  # the first parameter, which `super()` needs
    globals: Sequence[str] = ()
    nonlocals: Sequence[str] = ()
    dead_after_return: frozenset[str] = frozenset()  # nothing reads them after a `return`
    unaliased: frozenset[str] = frozenset()  # their lists and dicts have no other name

    @classmethod
    def of(cls, function: ast.FunctionDef, parameters: Sequence[str]) -> "Variables":
        """Analyses a function's definition."""
        nodes = [node for statement in function.body for node in walk_scope(statement)]
        globals_ = [name for node in nodes if isinstance(node, ast.Global) for name in node.names]
        nonlocals = [name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names]
        closures = [node for node in nodes if isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.GeneratorExp))]
        cleanups = [statement for node in nodes for statement in getattr(node, "finalbody", ())]
        own = {*parameters, *assigned(*function.body)} - {*globals_, *nonlocals} - _names_in(closures)
        escaping = {*parameters, *_escaping(nodes)}
        receiver = next((arg.arg for arg in function.args.posonlyargs + function.args.args), "")
        return cls(
            receiver, globals_, nonlocals, frozenset(own - _names_in(cleanups)), frozenset(own - escaping)
        )


def assigned(*roots: ast.AST) -> list[str]:
    """The variables that the statements bind or delete."""
    names: dict[str, None] = {}
    private: set[ast.AST] = set()
    for node in (node for root in roots for node in walk_scope(root)):
        if isinstance(node, _COMPREHENSIONS):
            private.update(name for clause in node.generators for name in ast.walk(clause.target))
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in private:
            names[node.id] = None
        elif isinstance(node, ast.alias):
            names[node.asname or node.name.partition(".")[0]] = None
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):  # def, class, except, case
            names[name] = None
    return list(names)


def _names_in(roots: Sequence[ast.AST]) -> set[str]:
    return {node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)}


def _escaping(nodes: list[ast.AST]) -> Iterator[str]:
    """The variables with a use that may give their value another name."""
    harmless = {id(use) for node in nodes for use in _harmless_uses(node)}
    for node in nodes:
        if isinstance(node, ast.Name) and id(node) not in harmless:
            yield node.id
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            yield name


def _harmless_uses(node: ast.AST) -> Sequence[ast.AST | None]:
    match node:
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if _is_fresh(value):
            return [target]
        case ast.Call(ast.Attribute(owner, name)) if name in _METHODS:
            return [owner]
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), args) if name in _READERS:
            return args[:1]
        case ast.Subscript(value) | ast.Starred(value) | ast.Return(value) | ast.AugAssign(value):
            return [value]
        case ast.If(value) | ast.While(value) | ast.IfExp(value) | ast.UnaryOp(_, value):
            return [value]
        case ast.For(_, value) | ast.comprehension(_, value):
            return [value]
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.Compare(left, _, others):
            return [left, *others]
    return []


def _is_fresh(value: ast.expr | None) -> bool:
    match value:
        case ast.IfExp(_, if_true, if_false):
            return _is_fresh(if_true) and _is_fresh(if_false)
        case ast.Call(ast.Name(name)):
            return name in _MAKERS
        case ast.Subscript(_, ast.Slice()):
            return True
    return isinstance(value, _FRESH)

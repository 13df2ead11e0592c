"""Finds the syntax of running code, and makes sure that it is what the code was compiled from."""

import __future__

import ast
import copy
import dis
import functools
import itertools
import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from fx2onnx.capture.environment.locations import codes_within

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COERCES_TO_BOOL = 16  # from Python 3.13, in the argument of COMPARE_OP
_OUTPUT_CALLS = (
    "print",
    "warn",
    "log",
    "debug",
    "info",
    "error",
    "critical",
    "exception",
    "write",
    "_check",
    "_assert",
)


class NotRewritable(Exception):
    """A function cannot be rewritten. The message says why."""


def span_of(frame: FrameType) -> tuple[int, ...]:
    """The first and last line and column of the frame's current instruction."""
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    return tuple(-1 if number is None else number for number in next(positions))


def enclosing_nodes(frame: FrameType) -> list[ast.AST]:
    """The nodes around the frame's current instruction, outermost first. Empty if there is no source."""
    tree, (line, end_line, column, end_column) = _tree_of(frame.f_code, frame.f_globals), span_of(frame)
    if tree is None or column < 0:
        return []
    nodes: list[ast.AST] = [tree]
    while inner := next(_children_around(nodes[-1], (line, column), (end_line, end_column)), None):
        nodes.append(inner)
    return nodes


def definition_of(code: CodeType, namespace: dict[str, Any]) -> list[ast.AST]:
    """The nodes from the module down to the code's function. Raises `NotRewritable` if there are none."""
    if (tree := _tree_of(code, namespace)) is None:
        raise NotRewritable("its source code is not available, so it cannot be rewritten")
    found = [nodes for nodes in _paths_to_line([tree], code.co_firstlineno) if _defines(nodes[-1], code)]
    if not found or not compiles_to(found[-1], code):
        raise NotRewritable("its source file has changed since it was imported")
    return found[-1]


def compiles_to(nodes: Sequence[Any], code: CodeType) -> bool:
    """Whether the module's statement that these nodes lie in gives this very bytecode."""
    module, statement = nodes[:2]
    # A name that the module imports is loaded differently. A notebook compiles each statement by itself.
    imports = [n for n in walk_scope(module) if isinstance(n, (ast.Import, ast.ImportFrom))]
    imports = [n for n in imports if getattr(n, "module", "") != "__future__"]
    for body in ([*imports, statement], [statement]):
        tree = ast.Module(body, [])
        if any("@pytest_ar" in inner.co_names for inner in codes_within(code)):
            tree = copy.deepcopy(tree)
            source = "".join(linecache.getlines(code.co_filename)).encode()
            sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(tree, source, code.co_filename)
        if code in codes_within(compiled(tree, code)):
            return True
    return False


def compiled(tree: ast.Module, like: CodeType) -> CodeType:
    """Compiles a module with the file name and future flags of `like`."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        flags = like.co_flags & __future__.annotations.compiler_flag
        return compile(tree, like.co_filename, "exec", flags, dont_inherit=True)


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, in source order, but not into the functions and classes defined inside."""
    yield node
    if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child)


def binds_names(*expressions: ast.AST) -> bool:
    """Whether any of the expressions has a `:=`, and so cannot move into a lambda."""
    return any(isinstance(node, ast.NamedExpr) for expression in expressions for node in ast.walk(expression))


def raising_side(statement: ast.AST) -> tuple[bool, ast.expr] | None:
    """For an `assert`, or an `if` with a branch that only raises: the test's truth there, and the error."""
    if isinstance(statement, ast.Assert):
        return False, ast.Name("AssertionError", ast.Load())
    for side, branch in (
        ((True, statement.body), (False, statement.orelse)) if isinstance(statement, ast.If) else ()
    ):
        is_straight = all(isinstance(step, (ast.Assign, ast.AugAssign, ast.Expr)) for step in branch[:-1])
        if branch and is_straight and isinstance(last := branch[-1], ast.Raise) and last.exc is not None:
            return side, last.exc.func if isinstance(last.exc, ast.Call) else last.exc
    return None


def forced_truth(test: ast.expr, wanted: bool) -> bool | None:
    """The truth that every part of a test must have for the whole to be `wanted`, if there is one."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return forced_truth(test.operand, not wanted)
    if isinstance(test, ast.BoolOp):
        parts = {forced_truth(part, wanted) for part in test.values}
        return parts.pop() if isinstance(test.op, ast.And) == wanted and len(parts) == 1 else None
    is_chain = isinstance(test, ast.Compare) and len(test.ops) > 1
    has_inner_tests = any(isinstance(n, (ast.IfExp, ast.BoolOp, ast.comprehension)) for n in ast.walk(test))
    return None if has_inner_tests or (is_chain and not wanted) else wanted


def is_testing_truth(frame: FrameType, node: ast.AST, truth_value: bool, is_equality: bool) -> bool:
    """Whether a guard comes from the frame's own test, and not from within a built-in such as `max`."""
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    name = dis.opname[opcode]
    if name == "COMPARE_OP" and sys.version_info >= (3, 13) and argument & _COERCES_TO_BOOL:
        # Tuples and lists that are compared ask whether their items are equal.
        wants_equal = truth_value and isinstance(node, ast.Compare) and isinstance(node.ops[-1], ast.Eq)
        return wants_equal or not is_equality
    return "JUMP" in name or name in ("TO_BOOL", "UNARY_NOT")


def keeps_text(frame: FrameType) -> bool:
    """Whether text that the frame makes may reach the result, unlike that for a log or an exception."""
    statement = next((node for node in reversed(enclosing_nodes(frame)) if isinstance(node, ast.stmt)), None)
    match statement:
        case ast.Raise() | ast.Assert():
            return False
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(_, name))):
            return not name.startswith(_OUTPUT_CALLS) and not name.lower().endswith(("_check", "_assert"))
    return True


def exception_class(node: ast.expr, frame: FrameType) -> Any:
    """The class, or tuple of classes, that a name means in this frame. None if that cannot be told."""
    if isinstance(node, ast.Tuple):
        classes = tuple(exception_class(item, frame) for item in node.elts)
        return None if None in classes else classes
    found = (
        frame.f_globals.get(node.id, frame.f_builtins.get(node.id)) if isinstance(node, ast.Name) else None
    )
    return found if isinstance(found, type) else None


def _tree_of(code: CodeType, namespace: dict[str, Any]) -> ast.Module | None:
    return _parse("".join(linecache.getlines(code.co_filename, namespace)))


def _paths_to_line(nodes: list[ast.AST], line: int) -> Iterator[list[ast.AST]]:
    yield nodes
    for child in ast.iter_child_nodes(nodes[-1]):
        if not hasattr(child, "lineno") or _start_of(child)[0] <= line <= child.end_lineno:  # type: ignore[attr-defined]
            yield from _paths_to_line([*nodes, child], line)


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, FUNCTIONS) or _start_of(node)[0] != code.co_firstlineno:
        return False
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    # A line may hold several, also within each other. The innermost whose body has all the code is the one.
    spans: list[Any] = [
        step.positions for step in dis.get_instructions(code) if step.opname != "RETURN_VALUE"
    ]
    start, end = _start_of(node.body), (node.body.end_lineno, node.body.end_col_offset)
    return code.co_name == "<lambda>" and all(
        start <= (span.lineno, span.col_offset) and (span.end_lineno, span.end_col_offset) <= end
        for span in spans
        if span.end_col_offset
    )


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> ast.Module | None:
    try:
        return ast.parse(source) if source else None
    except SyntaxError:
        return None


def _children_around(node: ast.AST, start: Any, end: Any) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno"):  # such as a comprehension's clauses
            yield from _children_around(child, start, end)
        elif _start_of(child) <= start and end <= (child.end_lineno, child.end_col_offset):  # type: ignore[attr-defined]
            yield child


def _start_of(node: Any) -> tuple[int, int]:
    return min((part.lineno, part.col_offset) for part in (node, *getattr(node, "decorator_list", ())))

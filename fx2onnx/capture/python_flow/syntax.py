"""Finds the syntax that a running frame is executing."""

import ast
import dis
import functools
import itertools
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def enclosing_nodes(frame: FrameType) -> list[ast.AST]:
    """The nodes around the frame's current instruction, outermost first. Empty if there is no source."""
    code = frame.f_code
    tree = _parse("".join(linecache.getlines(code.co_filename, frame.f_globals)))
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    if tree is None or column is None:
        return []
    nodes: list[ast.AST] = [tree]
    while inner := next(_children_around(nodes[-1], (line, column), (end_line, end_column)), None):
        nodes.append(inner)
    return nodes


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, in source order, but not into the functions and classes defined inside."""
    yield node
    if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child)


def binds_names(*expressions: ast.AST) -> bool:
    """If so, it cannot move into a lambda."""
    return any(isinstance(node, ast.NamedExpr) for expression in expressions for node in ast.walk(expression))


def raising_side(statement: ast.AST) -> tuple[bool, ast.expr] | None:
    """For an assertion or an `if` with an arm that only raises: the test's truth then, and what is raised."""
    if isinstance(statement, ast.Assert):
        return False, ast.Name("AssertionError", ast.Load())
    for side, arm in (
        ((True, statement.body), (False, statement.orelse)) if isinstance(statement, ast.If) else ()
    ):
        is_straight = all(isinstance(step, (ast.Assign, ast.AugAssign, ast.Expr)) for step in arm[:-1])
        if arm and is_straight and isinstance(last := arm[-1], ast.Raise) and last.exc is not None:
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


def is_testing_truth(frame: FrameType) -> bool:
    """Whether the frame itself asks, and not a built-in that it calls, such as `max` or `==` on tuples."""
    name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return "JUMP" in name or name in ("TO_BOOL", "UNARY_NOT")


def would_catch(frame: FrameType, raised: Any) -> bool:
    """Whether the frame is in a `try` that would swallow an exception of this class."""
    if not frame.f_code.co_exceptiontable:
        return False
    nodes = enclosing_nodes(frame)
    scope = max((i for i, node in enumerate(nodes) if isinstance(node, FUNCTIONS)), default=0)
    for node, inner in itertools.pairwise(nodes[scope:]):
        for handler in node.handlers if isinstance(node, ast.Try) and inner in node.body else ():
            caught = BaseException if handler.type is None else exception_class(handler.type, frame)
            if not isinstance(handler.body[-1], ast.Raise) and (
                raised is None or issubclass(raised, caught or BaseException)
            ):
                return True
    return False


def exception_class(node: ast.expr, frame: FrameType) -> Any:
    """The class, or tuple of classes, that a name means in this frame. None if that cannot be told."""
    if isinstance(node, ast.Tuple):
        classes = tuple(exception_class(item, frame) for item in node.elts)
        return None if None in classes else classes
    found = (
        frame.f_globals.get(node.id, frame.f_builtins.get(node.id)) if isinstance(node, ast.Name) else None
    )
    return found if isinstance(found, type) else None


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

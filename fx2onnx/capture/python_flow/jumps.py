"""Turns `return`, `break` and `continue` into flags, so that every block runs to its end."""

import ast
import copy
import itertools
from collections.abc import Collection

from fx2onnx.capture.python_flow.desugaring import assign, plain_statements
from fx2onnx.capture.python_flow.syntax import FUNCTIONS, raising_side, walk_scope

RETURNED, RESULT = "_fx_returned", "_fx_result"
# An arm that jumps takes what follows as its other arm, which saves an If. Protobuf limits the nesting.
_DEEPEST_NESTING = 6


def any_of(flags: list[str]) -> ast.expr:
    names: list[ast.expr] = [ast.Name(flag, ast.Load()) for flag in flags]
    return names[0] if len(names) == 1 else ast.BoolOp(ast.Or(), names)


class JumpRemover:
    """For one function's body. `stops` gets, for each loop, the flags that end it.

    An `if` whose line and column are in `unmerged` gets the rest of its block in both arms.
    """

    def __init__(self, stops: dict[ast.AST, list[str]], unmerged: Collection[tuple[int, int]]) -> None:
        self._stops, self._unmerged = stops, unmerged
        self._serial = itertools.count()
        self._loop = ("", "")  # the flags for break and continue in the innermost loop
        self._depth = 0

    def function_body(self, body: list[ast.stmt], unset: ast.expr) -> list[ast.stmt]:
        *leading, last = body
        early = [*leading, *([] if isinstance(last, ast.Return) else [last])]
        nodes = [node for statement in early for node in walk_scope(statement)]
        if not any(isinstance(node, ast.Return) or self._is_unmerged(node) for node in nodes):
            return self._block(early)[0] + body[len(early) :]
        whole, _ = self._block([*body, ast.copy_location(ast.Return(None), last)])
        finish = ast.copy_location(ast.Return(ast.Name(RESULT, ast.Load())), last)
        return [assign(RETURNED, False), assign(RESULT, unset), *whole, finish]

    def _block(self, statements: list[ast.stmt]) -> tuple[list[ast.stmt], list[str]]:
        """The new statements, and the flags that they may set."""
        block: list[ast.stmt] = []
        flags: list[str] = []
        unguarded = block
        statements = [plain for statement in statements for plain in plain_statements(statement)]
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            is_last = self._move_into_arms(statement, rest) or _always_jumps([statement])
            replacements, raised = self._statement(statement)
            unguarded += [ast.copy_location(new, statement) for new in replacements]
            flags += [flag for flag in raised if flag not in flags]
            if is_last:
                break
            if raised and rest:  # a guard after the last, and not within it, to keep the graph flat
                unguarded = []
                block.append(ast.copy_location(_unless(flags, unguarded), rest[0]))
        return block, flags

    def _move_into_arms(self, statement: ast.stmt, rest: list[ast.stmt]) -> bool:
        if isinstance(statement, ast.If) and self._is_unmerged(statement):
            statement.body, statement.orelse = (
                [*statement.body, *copy.deepcopy(rest)],
                [*statement.orelse, *rest],
            )
            return True
        if not isinstance(statement, ast.If) or self._depth >= _DEEPEST_NESTING or raising_side(statement):
            return False
        if _always_jumps(statement.body):
            statement.orelse = [*statement.orelse, *rest]
        elif _always_jumps(statement.orelse):
            statement.body = [*statement.body, *rest]
        else:
            return False
        return True

    def _is_unmerged(self, node: ast.AST) -> bool:
        return isinstance(node, (ast.If, ast.IfExp)) and (node.lineno, node.col_offset) in self._unmerged

    def _statement(self, node: ast.stmt) -> tuple[list[ast.stmt], list[str]]:
        if isinstance(node, ast.Return):
            return [assign(RESULT, node.value or ast.Constant(None)), assign(RETURNED, True)], [RETURNED]
        if isinstance(node, (ast.Break, ast.Continue)):
            flag = self._loop[isinstance(node, ast.Continue)]
            return [assign(flag, True)], [flag]
        if isinstance(node, (ast.For, ast.While)):
            return self._looping(node)
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            return [node], []
        flags: list[str] = []
        self._depth += 1
        for owner in [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]:
            for field in ("body", "orelse", "finalbody"):
                if statements := getattr(owner, field, None):
                    block, raised = self._block(statements)
                    is_skipped_by_a_jump = isinstance(owner, ast.Try) and field == "orelse" and flags
                    setattr(owner, field, [_unless(flags, block)] if is_skipped_by_a_jump else block)
                    flags += [flag for flag in raised if flag not in flags]
        self._depth -= 1
        return [node], flags

    def _looping(self, node: ast.For | ast.While) -> tuple[list[ast.stmt], list[str]]:
        outer, serial = self._loop, next(self._serial)
        broke, skipped = self._loop = f"_fx_broke_{serial}", f"_fx_skipped_{serial}"
        body, flags = self._block(node.body)
        self._loop = outer
        # A turn starts only while no flag is set. Saying so keeps a traced body from testing them.
        node.body = [*(assign(flag, False) for flag in flags), *body]
        stops = self._stops[node] = [flag for flag in flags if flag != skipped]
        after, raised = self._block(node.orelse)
        node.orelse = []
        if after and stops:
            after = [_unless(stops, after)]
        leaving = [flag for flag in stops if flag != broke]
        return [
            *(assign(flag, False) for flag in flags if flag not in leaving),
            node,
            *after,
        ], leaving + raised


def _unless(flags: list[str], body: list[ast.stmt]) -> ast.If:
    return ast.If(ast.UnaryOp(ast.Not(), any_of(flags)), body, [])


def _always_jumps(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    if isinstance(last, ast.While) and isinstance(last.test, ast.Constant) and last.test.value:
        return not any(isinstance(node, ast.Break) for node in walk_scope(last))
    return isinstance(last, (ast.Return, ast.Break, ast.Continue))

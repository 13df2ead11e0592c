"""Turns `return`, `break` and `continue` into flags, so that every block runs to its end."""

import ast
import copy
import itertools
from collections.abc import Callable, Collection

from fx2onnx.capture.autograph.source.desugaring import assign, numbered, plain_statements
from fx2onnx.capture.autograph.source.syntax import FUNCTIONS, NotRewritable, raising_side, walk_scope

RETURNED, RESULT = "_fx_returned", "_fx_result"
# What follows a branch that jumps becomes the other branch, which saves an If. Protobuf limits the nesting.
_DEEPEST_NESTING = 6
_MOST_NESTED_TAILS = 5  # each doubles the code within it


def any_of(flags: list[str]) -> ast.expr:
    """The syntax of `flags[0] or flags[1] or ...`."""
    names: list[ast.expr] = [ast.Name(flag, ast.Load()) for flag in flags]
    return names[0] if len(names) == 1 else ast.BoolOp(ast.Or(), names)


class JumpRemover:
    """Removes the jumps from one function's body.

    `stops` receives, for each loop, the flags that end it. `unmerged` gives the variables that an `if` cannot
    merge, and the statements that use them move into its branches.
    """

    def __init__(
        self, stops: dict[ast.AST, list[str]], unmerged: Callable[[ast.If], Collection[str]], unset: ast.expr
    ) -> None:
        self._stops, self._unmerged, self._unset = stops, unmerged, unset
        self._serial = itertools.count()
        self._loop = ("", "")  # the flags for break and continue in the innermost loop
        self._depth = self._tails = 0

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """The body with flags in place of jumps, and at most one `return`, at its end."""
        *leading, last = body
        early = [*leading, *([] if isinstance(last, ast.Return) else [last])]
        if not any(isinstance(node, ast.Return) for statement in early for node in walk_scope(statement)):
            block, flags = self._block(copy.deepcopy(body), keeps_last_return=True)
            if not flags:
                return block
        whole, _ = self._block([*body, ast.copy_location(ast.Return(None), last)])
        finish = ast.copy_location(ast.Return(ast.Name(RESULT, ast.Load())), last)
        return [assign(RETURNED, False), assign(RESULT, self._unset), *whole, finish]

    def _block(
        self, statements: list[ast.stmt], keeps_last_return: bool = False
    ) -> tuple[list[ast.stmt], list[str]]:
        """The new statements, and the flags that they may set."""
        block: list[ast.stmt] = []
        flags: list[str] = []
        guards, unguarded, depth = block, block, self._depth
        waiting = [plain for statement in statements for plain in plain_statements(statement)]
        while waiting:
            statement = waiting.pop(0)
            if keeps_last_return and isinstance(statement, ast.Return):
                unguarded.append(statement)
                break
            has_tail = isinstance(statement, ast.If) and self._move_into_branches(statement, waiting)
            self._tails += has_tail
            waiting = [] if _always_jumps([statement]) else waiting
            replacements, raised = self._statement(statement)
            self._tails -= has_tail
            unguarded += [ast.copy_location(new, statement) for new in replacements]
            flags += [flag for flag in raised if flag not in flags]
            if raised and waiting:  # a guard after the last, and not within it, to keep the graph flat
                unguarded = []
                guards.append(guard := _unless(flags, unguarded, waiting[0]))
                if self._unmerged(guard) and self._depth < 2 * _DEEPEST_NESTING:
                    guards, self._depth = unguarded, self._depth + 1
        self._depth = depth
        return block, flags

    def _move_into_branches(self, statement: ast.If, rest: list[ast.stmt]) -> bool:
        """Moves the statements of `rest` that belong in the branches. Returns whether they were copied."""
        names = self._unmerged(statement)
        if names or (self._depth < _DEEPEST_NESTING and not raising_side(statement)):
            for branch, other in ((statement.body, "orelse"), (statement.orelse, "body")):
                if _always_jumps(branch):
                    setattr(statement, other, [*getattr(statement, other), *rest])
                    rest.clear()
                    return False
        uses = [index for index, later in enumerate(rest) if names and _mentions(later, names)]
        if not uses or self._tails == _MOST_NESTED_TAILS:
            return False
        tail, rest[:] = rest[: uses[-1] + 1], rest[uses[-1] + 1 :]
        statement.body, statement.orelse = [*statement.body, *copy.deepcopy(tail)], [*statement.orelse, *tail]
        return True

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
                    if field == "finalbody" and raised:
                        raise NotRewritable("it jumps out of a `finally`, which cannot be rewritten")
                    if isinstance(owner, ast.ExceptHandler):  # an exception cancels a jump that was under way
                        block = [*(assign(flag, False) for flag in flags), *block]
                    elif isinstance(owner, (ast.Try, ast.TryStar)) and field == "orelse" and flags:
                        block = [_unless(flags, block, statements[0])]
                    setattr(owner, field, block)
                    flags += [flag for flag in raised if flag not in flags]
        self._depth -= 1
        return [node], flags

    def _looping(self, node: ast.For | ast.While) -> tuple[list[ast.stmt], list[str]]:
        outer, serial = self._loop, next(self._serial)
        broke, skipped = self._loop = f"_fx_broke_{serial}", f"_fx_skipped_{serial}"
        body, flags = self._block(node.body)
        self._loop = outer
        # An iteration starts only while no flag is set. Saying so keeps a traced body from testing them.
        unset = [assign(RESULT, self._unset)] if RETURNED in flags else []
        node.body = [*(assign(flag, False) for flag in flags), *unset, *body]
        stops = self._stops[node] = [flag for flag in flags if flag != skipped]
        after, raised = self._block(node.orelse)
        if after and stops:
            after = [_unless(stops, after, node.orelse[0])]
        node.orelse = []
        leaving = [flag for flag in stops if flag != broke]
        return [
            *(assign(flag, False) for flag in flags if flag not in leaving),
            node,
            *after,
        ], leaving + raised


def _unless(flags: list[str], body: list[ast.stmt], place: ast.stmt) -> ast.If:
    return numbered(ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), any_of(flags)), body, []), place), -1)


def _mentions(statement: ast.stmt, names: Collection[str]) -> bool:
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(statement))


def _always_jumps(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    if isinstance(last, ast.While) and isinstance(last.test, ast.Constant) and last.test.value:
        return not any(isinstance(node, ast.Break) for node in walk_scope(last))
    return isinstance(last, (ast.Return, ast.Break, ast.Continue))

"""Turns the control flow in a function's syntax into calls of the `operators` module."""

import ast
import copy
import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from fx2onnx.capture.autograph.paths.fallbacks import Site, Sites
from fx2onnx.capture.autograph.shims.calls import Use
from fx2onnx.capture.autograph.source.desugaring import as_generator
from fx2onnx.capture.autograph.source.jumps import RESULT, RETURNED, JumpRemover, any_of
from fx2onnx.capture.autograph.source.syntax import binds_names, raising_side, walk_scope
from fx2onnx.capture.autograph.source.variables import Variables, assigned

# A function cannot gain a free variable, nor its module a global, so `operators` and the sites come as
# constants. The compiler takes only literals, so a string holds each one's place.
OPERATORS = "<fx2onnx operators>"
_PASS_ITEMS_ON = ("enumerate", "zip", "reversed")
_CONSUMES_WHOLE = ("sum", "list", "tuple", "min", "max")
_STOPS_EARLY = ("any", "all")


def each_parameter(parameters: ast.arguments) -> list[ast.arg]:
    """The parameters of all five kinds."""
    starred = [parameter for parameter in (parameters.vararg, parameters.kwarg) if parameter]
    return [*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs, *starred]


def is_resumable(function: Any) -> bool:
    """Whether a function's definition is that of a generator or a coroutine."""
    body = function.body if isinstance(function.body, list) else [function.body]
    yields = (
        isinstance(node, (ast.Yield, ast.YieldFrom)) for statement in body for node in walk_scope(statement)
    )
    return isinstance(function, ast.AsyncFunctionDef) or any(yields)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def define(name: str, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    """The syntax of a `def` with these parameters and this body."""
    function: Any = ast.parse(f"def {name}(): pass").body[0]
    function.args, function.body = parameters, body
    return function


def _constant(items: Any) -> ast.expr:
    """A constant that may be a tuple, which the compiler takes though `ast.Constant`'s type does not."""
    return ast.Constant(items)


def _operator(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(OPERATORS), name, ast.Load())


def _call(place: ast.AST, name: str, *args: ast.expr) -> ast.expr:
    # On one line, since a call that spans several is reported at its last.
    call = ast.Call(_operator(name), list(args), [])
    call.lineno = call.end_lineno = place.lineno  # type: ignore[attr-defined]
    call.col_offset = call.end_col_offset = place.col_offset  # type: ignore[attr-defined]
    return call


def _thunk(expression: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_parameters(), expression), expression)


def variables_by_name(place: ast.expr, names: Sequence[str]) -> ast.expr:
    """The syntax of a dict of those of these variables that have a value."""
    readers = {name: _thunk(ast.copy_location(ast.Name(name, ast.Load()), place)) for name in names}
    table = ast.Dict([ast.Constant(name) for name in readers], list(readers.values()))
    return ast.fix_missing_locations(_call(place, "bound", table))


class Rewriter(ast.NodeTransformer):
    """Rewrites one function. Each block becomes a nested function that shares the outer variables."""

    def __init__(self, filename: str, sites: Sites) -> None:
        self._filename, self._tails = filename, sites.tails
        self.sites: dict[str, Site] = {}  # by the string that holds each one's place
        self._serial = itertools.count()
        self._stops: dict[ast.AST, list[str]] = {}
        self._uses: dict[ast.AST, Use] = {}
        self._variables = Variables()
        self._always_shared: list[str] = []

    # Scopes

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Moves the body into a nested function, so that it can be run again from the same arguments."""
        if is_resumable(node):
            return node
        outer = self._variables, self._always_shared
        parameters = [parameter.arg for parameter in each_parameter(node.args)]
        variables = self._variables = Variables.of(node, parameters)
        body = JumpRemover(self._stops, self._unmerged, _operator("UNSET")).function_body(node.body)
        declared = [*variables.globals, *variables.nonlocals]
        own = [name for name in assigned(*body) if name not in declared]
        self._always_shared = [RETURNED] if RETURNED in own else []
        # The blocks below share these variables, which must therefore be this function's.
        binding: list[ast.stmt] = [
            ast.Assign([ast.Name(name, ast.Store())], ast.Constant(None)) for name in own
        ]
        statements = [*self._declarations(declared), ast.If(ast.Constant(False), binding or [ast.Pass()], [])]
        inner = define("_fx_body", _parameters(*parameters), [*statements, *self._statements(body)])
        call = ast.Call(ast.Name(inner.name, ast.Load()), [ast.Name(n, ast.Load()) for n in parameters], [])
        run = ast.Return(_call(node, "region", self._site(node, "function"), ast.Lambda(_parameters(), call)))
        node.body = [ast.copy_location(inner, node), ast.copy_location(run, node)]
        self._variables, self._always_shared = outer
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.stmt) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Pass() if node.value is None else ast.Assign([node.target], node.value)
        return self.visit(ast.copy_location(plain, node))  # a shared variable may not be annotated

    def _declarations(self, names: Sequence[str]) -> list[ast.stmt]:
        is_global = self._variables.globals.__contains__
        return [(ast.Global if is_global(name) else ast.Nonlocal)([name]) for name in dict.fromkeys(names)]

    def _statements(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in statements for new in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        """Rewrites a statement, as a region if paths may have to be kept apart in it."""
        is_simple = isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr))
        is_region = _may_choose(node) if is_simple else isinstance(node, (ast.Try, ast.With, ast.Match))
        names = assigned(node)
        result = self.visit(node)
        statements = result if isinstance(result, list) else [result]
        if not is_region:
            return statements
        return self._dispatch(node, "region", [], self._function(node, names, statements))

    def _block(self, place: ast.stmt, statements: Sequence[ast.stmt], *parameters: str) -> ast.FunctionDef:
        return self._function(place, assigned(*statements), self._statements(statements), *parameters)

    def _function(
        self, place: ast.stmt, names: list[str], body: list[ast.stmt], *parameters: str
    ) -> ast.FunctionDef:
        body = [*self._declarations([*names, *self._always_shared]), *body, ast.Pass()]
        return ast.copy_location(
            define(f"_fx_block_{next(self._serial)}", _parameters(*parameters), body), place
        )

    def generic_visit(self, node: ast.AST) -> ast.AST:
        blocks = {name: getattr(node, name, None) for name in ("body", "orelse", "finalbody")}
        blocks = {name: block for name, block in blocks.items() if isinstance(block, list)}
        for name in blocks:
            setattr(node, name, [])
        super().generic_visit(node)
        for name, block in blocks.items():
            setattr(node, name, self._statements(block or []))
        return node

    # Statements

    def _site_of(self, node: Any, role: str) -> Site:
        span = node.lineno, node.col_offset, node.end_lineno, node.end_col_offset, getattr(node, "number", 0)
        return Site(self._filename, span, role)

    def _site(self, node: ast.AST, role: str = "") -> ast.expr:
        site = self._site_of(node, role or type(node).__name__.lower())
        name = f"<fx2onnx site {len(self.sites)}>"
        self.sites[name] = replace(
            site, dead_after_return=self._variables.dead_after_return, unaliased=self._variables.unaliased
        )
        return ast.Constant(name)

    def _unmerged(self, node: ast.If) -> Collection[str]:
        return self._tails.get(self._site_of(node, "if"), ())

    def _dispatch(
        self, node: ast.stmt, name: str, first: list[ast.expr], *blocks: ast.FunctionDef
    ) -> list[ast.stmt]:
        names = [ast.Name(block.name, ast.Load()) for block in blocks]
        return [
            *blocks,
            ast.copy_location(ast.Expr(_call(node, name, self._site(node), *first, *names)), node),
        ]

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        node.subject = _call(node, "subject", node.subject)
        return node

    def visit_If(self, node: ast.If) -> Any:
        if raising := raising_side(node):
            side, error = raising
            test = _call(
                node,
                "assume_no_raise",
                ast.Constant(side),
                self._test(node.test),
                _thunk(copy.deepcopy(error)),
            )
        else:
            test = self._test(node.test)
        return self._dispatch(
            node, "if_", [test], self._block(node, node.body), self._block(node, node.orelse)
        )

    def visit_Assert(self, node: ast.Assert) -> Any:
        if not __debug__:
            return ast.copy_location(ast.Pass(), node)
        error = ast.Call(ast.Name("AssertionError", ast.Load()), [node.msg] if node.msg else [], [])
        failure = ast.fix_missing_locations(ast.copy_location(ast.Raise(error), node))
        return self.visit_If(ast.copy_location(ast.If(node.test, [], [failure]), node))

    def visit_While(self, node: ast.While) -> Any:
        test = self._block(node, [])
        test.body = [*self._declarations(assigned(node.test)), ast.Return(self._test(node.test))]
        return self._dispatch(node, "while_", [self._stop(node)], test, self._block(node, node.body))

    def visit_For(self, node: ast.For) -> Any:
        unpack = ast.copy_location(ast.Assign([node.target], ast.Name("_fx_item", ast.Load())), node.target)
        body = self._block(node, [unpack, *node.body], "_fx_item")
        return self._dispatch(node, "for_", [self._stop(node), self._iterated(node.iter)], body)

    def _stop(self, loop: ast.stmt) -> ast.expr:
        test = any_of(flags) if (flags := self._stops[loop]) else ast.Constant(False)
        return _thunk(self._test(ast.copy_location(test, loop)))

    # Expressions

    def _test(self, node: ast.expr) -> ast.expr:
        """Rewrites an expression of which only the truth matters."""
        ast.fix_missing_locations(node)
        if isinstance(node, ast.BoolOp) and not binds_names(*node.values[1:]):
            return self._short_circuit(
                node, [_call(node, "truth", self._test(value)) for value in node.values]
            )
        return self.visit(node)

    def _short_circuit(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        return _call(node, name, self._site(node), operands[0], *map(_thunk, operands[1:]))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if binds_names(*node.values[1:]):
            return self.generic_visit(node)
        return self._short_circuit(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _call(ast.fix_missing_locations(node), "not_", self._test(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if binds_names(node.body, node.orelse):
            return self.generic_visit(node)
        branches = (_thunk(self.visit(branch)) for branch in (node.body, node.orelse))
        return _call(node, "choose", self._site(node), self._test(node.test), *branches)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_plain = len(node.ops) == 1 and not isinstance(node.ops[0], (ast.Eq, ast.NotEq, ast.In, ast.NotIn))
        tests_identity = isinstance(node.ops[0], (ast.Is, ast.IsNot)) and not _is_none(node.comparators[0])
        if (is_plain and not tests_identity) or binds_names(*node.comparators):
            return self.generic_visit(node)
        kinds = _constant(tuple(type(op).__name__ for op in node.ops))
        others = (_thunk(self.visit(other)) for other in node.comparators)
        return _call(node, "compare", self._site(node), kinds, self.visit(node.left), *others)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult) and isinstance(node.left, (ast.List, ast.Tuple)):
            return _call(node, "repeated", self._site(node), node.left, node.right)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.slice, ast.Slice):
            self._uses[node.value] = "kept"
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or not _may_be_a_key(node.slice):
            return node
        return _call(node, "subscript", self._site(node), node.value, node.slice)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        if (
            name == "super" and not node.args and self._variables.receiver
        ):  # a block lacks the method's arguments
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(self._variables.receiver, ast.Load())]
        first = node.args[0] if node.args else None
        if name == "zip" and len(node.args) == 1 and isinstance(first, ast.Starred) and not node.keywords:
            use = ast.Constant(self._uses.get(node, ""))
            return _call(node, "zip_of_all", self._site(node), node.func, use, self.visit(first.value))
        if name == "next" and isinstance(first, ast.GeneratorExp) and _is_simple(first) and not node.keywords:
            parts = [*self._comprehension(first), *map(self.visit, node.args[1:])]
            return _call(node, "first", self._site(node), node.func, *parts)
        match node:
            case ast.Call(ast.Attribute(ast.Name() as target, "extend"), [items], []) if _is_plain(items):
                self._uses[items] = "kept"
                return _call(node, "extend", self._site(node), _thunk(target), self.visit(items))
        if name in _CONSUMES_WHOLE and first is not None:
            first = node.args[0] = as_generator(first)
        is_comprehension = isinstance(first, ast.GeneratorExp) and len(node.args) == 1 and not node.keywords
        if name in _STOPS_EARLY and is_comprehension and _is_simple(first):
            return _call(node, "quantified", self._site(node), node.func, *self._comprehension(first))
        if name in _CONSUMES_WHOLE and isinstance(first, ast.GeneratorExp):
            node.args[0] = ast.copy_location(ast.ListComp(first.elt, first.generators), first)
        elif name in ("list", "tuple") and first is not None:
            self._note_iterated(first)
        for argument in node.args:
            self._uses.setdefault(argument, "kept")
        self.generic_visit(node)
        node.func = _call(node, "callee", self._site(node), node.func, ast.Constant(self._uses.get(node, "")))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        pairs = [(node.targets[-1], node.value)]
        if isinstance(node.targets[-1], ast.Tuple) and isinstance(node.value, ast.Tuple):
            pairs = list(zip(node.targets[-1].elts, node.value.elts))
        for target, value in pairs:
            if isinstance(target, ast.Name) and target.id != RESULT:
                self._uses[value] = "kept"
        self.generic_visit(node)
        target, *others = node.targets
        if others or not isinstance(target, ast.Subscript) or not _may_be_a_key(target.slice):
            return node
        store = _call(node, "store", self._site(node), node.value, target.value, target.slice)
        return ast.copy_location(ast.Expr(store), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        target, is_arithmetic = node.target, isinstance(node.op, (ast.Add, ast.Sub, ast.Mult, ast.Div))
        if not (
            is_arithmetic
            and isinstance(target, ast.Subscript)
            and _may_be_a_key(target.slice)
            and _is_plain(node.value)
        ):
            return node
        parts = ast.Constant(type(node.op).__name__), target.value, target.slice, _thunk(node.value)
        return ast.copy_location(ast.Expr(_call(node, "update", self._site(node), *parts)), node)

    def _note_iterated(self, node: ast.expr) -> None:
        """Marks a call whose result is only iterated over, as in `enumerate(x.split(2))`."""
        if isinstance(node, ast.Call):
            self._uses[node] = "iterated"
            for argument in node.args if getattr(node.func, "id", "") in _PASS_ITEMS_ON else ():
                self._note_iterated(argument)

    def _iterated(self, node: ast.expr) -> ast.expr:
        self._note_iterated(node)
        return self.visit(node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        if not _is_simple(node):
            return self.generic_visit(node)
        return _call(node, "list_of", self._site(node), *self._comprehension(node))

    def _comprehension(self, node: Any) -> list[ast.expr]:
        """A comprehension's iterable, then its filter and its element as functions of an item."""
        (clause,) = node.generators
        test = ast.copy_location(ast.BoolOp(ast.And(), [ast.Constant(True), *clause.ifs]), node)
        keeps = _for_an_item(clause, self._test(test)) if clause.ifs else ast.Constant(None)
        return [self._iterated(clause.iter), keeps, _for_an_item(clause, self.visit(node.elt))]


def _may_choose(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, (ast.IfExp, ast.BoolOp))
        or (isinstance(node, ast.Name) and node.id in ("min", "max"))
        for node in walk_scope(statement)
    )


def _is_plain(node: ast.expr) -> bool:
    """Whether an expression is one value and binds no name, so that it can be moved."""
    return not isinstance(node, ast.Starred) and not binds_names(node)


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _may_be_a_key(index: ast.expr) -> bool:
    """Whether a subscript might be a symbol, or equal to one that a dict has among its keys."""
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    is_text = isinstance(index, ast.Constant) and not isinstance(index.value, int)
    return not is_text and not any(isinstance(part, (ast.Slice, ast.Starred)) for part in parts)


def _is_simple(node: Any) -> bool:
    """Whether a comprehension has one `for`, whose variable no closure captures."""
    keeps_it = any(isinstance(inner, ast.Lambda) for inner in ast.walk(node))
    return len(node.generators) == 1 and not (node.generators[0].is_async or binds_names(node) or keeps_it)


def _for_an_item(clause: ast.comprehension, expression: ast.expr) -> ast.expr:
    """The expression as a function of one item, which a comprehension unpacks into the clause's target."""
    one = ast.comprehension(clause.target, ast.Tuple([ast.Name("_fx_item", ast.Load())], ast.Load()), [], 0)
    first = ast.Subscript(ast.ListComp(expression, [one]), ast.Constant(0), ast.Load())
    return ast.Lambda(_parameters("_fx_item"), first)

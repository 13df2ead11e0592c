"""Recompiles a function so that its control flow goes through `runtime`. Line numbers stay as they were."""

import ast
import copy
import itertools
from collections.abc import Collection, Sequence
from types import CodeType, ModuleType
from typing import Any

from fx2onnx.capture.locations import codes_within
from fx2onnx.capture.python_flow.calls import Use
from fx2onnx.capture.python_flow.desugaring import as_generator
from fx2onnx.capture.python_flow.jumps import RESULT, RETURNED, JumpRemover, any_of
from fx2onnx.capture.python_flow.syntax import FUNCTIONS, binds_names, raising_side, walk_scope

# A function cannot gain a free variable, nor its module a global, so the runtime comes as a constant.
_RUNTIME = "<fx2onnx runtime>"
_PASS_ITEMS_ON = ("enumerate", "zip", "reversed")
_CONSUMES_WHOLE = ("sum", "list", "tuple", "min", "max")
_STOPS_EARLY = ("any", "all")


class NotRewritable(Exception):
    """The message says why."""


def rewrite(
    code: CodeType, nodes: Sequence[ast.AST], runtime: ModuleType, unmerged: Collection[tuple[int, int]]
) -> CodeType:
    """New code for the function that is the last of `nodes`, with the same parameters and free variables."""
    function = copy.deepcopy(nodes[-1])
    assert isinstance(function, FUNCTIONS)
    if _is_resumable(function):
        raise NotRewritable("it is in a generator, which cannot be rewritten")
    if isinstance(function, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Return(function.body), function.body)]
        function = ast.copy_location(_define("function", function.args, body), function)
    function.decorator_list, function.returns = [], None
    function.args.defaults, function.args.kw_defaults = [], [None] * len(function.args.kwonlyargs)
    owner = next((node.name for node in reversed(nodes) if isinstance(node, ast.ClassDef)), "_")

    if not _vocabulary(_compile(function, owner, code)) <= _vocabulary(code):
        raise NotRewritable("its source file has changed since it was imported")
    rewritten = _compile(_Rewriter(code.co_filename, unmerged).visit(function), owner, code)
    if rewritten.co_freevars != code.co_freevars:
        raise NotRewritable("its source does not match its code")
    return _with_runtime(rewritten, runtime).replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _compile(function: Any, owner: str, original: CodeType) -> CodeType:
    """Inside a function that supplies the free variables, and a class that mangles private names alike."""
    free = original.co_freevars
    module: Any = ast.parse(
        f"def outer({', '.join(free)}):\n global {'_' if owner in free else owner}\n class {owner}: pass"
    )
    module.body[0].body[1].body = [function]
    code = compile(ast.fix_missing_locations(module), original.co_filename, "exec", dont_inherit=True)
    return next(itertools.islice(codes_within(code), 3, None))


def _vocabulary(code: CodeType) -> set[Any]:
    words = (
        word
        for inner in codes_within(code)
        for word in (*inner.co_names, *inner.co_varnames, *inner.co_consts)
    )
    return {
        word
        for word in words
        if isinstance(word, (int, float)) or (isinstance(word, str) and word.isidentifier())
    }


def _with_runtime(code: CodeType, runtime: ModuleType) -> CodeType:
    def swapped(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _with_runtime(constant, runtime)
        return runtime if isinstance(constant, str) and constant == _RUNTIME else constant

    return code.replace(co_consts=tuple(map(swapped, code.co_consts)))


def _is_resumable(function: Any) -> bool:
    body = function.body if isinstance(function.body, list) else [function.body]
    yields = (
        isinstance(node, (ast.Yield, ast.YieldFrom)) for statement in body for node in walk_scope(statement)
    )
    return isinstance(function, ast.AsyncFunctionDef) or any(yields)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _define(name: str, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    function: Any = ast.parse(f"def {name}(): pass").body[0]
    function.args, function.body = parameters, body
    return function


def _constant(items: Any) -> ast.expr:
    """The compiler takes tuples too, though the type of `ast.Constant` leaves them out."""
    return ast.Constant(items)


def _runtime(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(_RUNTIME), name, ast.Load())


def _call(place: ast.AST, name: str, *args: ast.expr) -> ast.expr:
    # On one line, since a call that spans several is reported at its last.
    call = ast.Call(_runtime(name), list(args), [])
    call.lineno = call.end_lineno = place.lineno  # type: ignore[attr-defined]
    call.col_offset = call.end_col_offset = place.col_offset  # type: ignore[attr-defined]
    return call


def _later(expression: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_parameters(), expression), expression)


def _assigned(*roots: ast.AST) -> list[str]:
    names: dict[str, None] = {}
    private: set[ast.AST] = set()
    for node in (node for root in roots for node in walk_scope(root)):
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            private.update(name for clause in node.generators for name in ast.walk(clause.target))
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in private:
            names[node.id] = None
        elif isinstance(node, ast.alias):
            names[node.asname or node.name.partition(".")[0]] = None
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):  # def, class, except, case
            names[name] = None
    return list(names)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str, unmerged: Collection[tuple[int, int]]) -> None:
        self._filename, self._unmerged = filename, unmerged
        self._serial = itertools.count()
        self._stops: dict[ast.AST, list[str]] = {}
        self._uses: dict[ast.AST, Use] = {}
        self._globals: list[str] = []
        self._nonlocals: list[str] = []
        self._always_shared: list[str] = []
        self._receiver = ""

    # Scopes

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if _is_resumable(node):
            return node
        outer = self._globals, self._nonlocals, self._always_shared, self._receiver
        declarations = [inner for statement in node.body for inner in walk_scope(statement)]
        self._globals = [name for d in declarations if isinstance(d, ast.Global) for name in d.names]
        self._nonlocals = [name for d in declarations if isinstance(d, ast.Nonlocal) for name in d.names]
        self._receiver = next((arg.arg for arg in node.args.posonlyargs + node.args.args), "")

        body = JumpRemover(self._stops, self._unmerged).function_body(node.body, _runtime("UNSET"))
        own = [name for name in _assigned(*body) if name not in (*self._globals, *self._nonlocals)]
        self._always_shared = [RETURNED] if RETURNED in own else []
        # The blocks below share these variables, which must therefore be this function's.
        binding: list[ast.stmt] = [
            ast.Assign([ast.Name(name, ast.Store())], ast.Constant(None)) for name in own
        ]
        node.body = [
            *self._declarations([*self._globals, *self._nonlocals]),
            ast.If(ast.Constant(False), binding or [ast.Pass()], []),
            *self._statements(body),
        ]
        self._globals, self._nonlocals, self._always_shared, self._receiver = outer
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.stmt) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Pass() if node.value is None else ast.Assign([node.target], self.visit(node.value))
        return ast.copy_location(plain, node)  # a shared variable may not be annotated

    def _declarations(self, names: Sequence[str]) -> list[ast.stmt]:
        return [
            (ast.Global if name in self._globals else ast.Nonlocal)([name]) for name in dict.fromkeys(names)
        ]

    def _statements(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = map(self.visit, statements)
        return [new for result in results for new in (result if isinstance(result, list) else [result])]

    def _block(self, place: ast.stmt, statements: Sequence[ast.stmt], *parameters: str) -> ast.FunctionDef:
        declarations = self._declarations([*_assigned(*statements), *self._always_shared])
        body = [*declarations, *self._statements(statements), ast.Pass()]
        function = _define(f"_fx_block_{next(self._serial)}", _parameters(*parameters), body)
        return ast.copy_location(function, place)

    # Statements

    def _site(self, node: Any) -> ast.expr:
        return _constant((self._filename, node.lineno, node.col_offset, tuple(self._nonlocals)))

    def _dispatch(
        self, node: ast.stmt, name: str, first: list[ast.expr], *blocks: ast.FunctionDef
    ) -> list[ast.stmt]:
        names = [ast.Name(block.name, ast.Load()) for block in blocks]
        return [
            *blocks,
            ast.copy_location(ast.Expr(_call(node, name, self._site(node), *first, *names)), node),
        ]

    def visit_If(self, node: ast.If) -> Any:
        if raising := raising_side(node):
            side, error = raising
            test = _call(
                node, "avoiding", ast.Constant(side), self._test(node.test), _later(copy.deepcopy(error))
            )
        else:
            test = self._test(node.test)
        return self._dispatch(
            node, "if_", [test], self._block(node, node.body), self._block(node, node.orelse)
        )

    def visit_Assert(self, node: ast.Assert) -> Any:
        error = ast.Call(ast.Name("AssertionError", ast.Load()), [node.msg] if node.msg else [], [])
        failure = ast.fix_missing_locations(ast.copy_location(ast.Raise(error), node))
        return self.visit_If(ast.copy_location(ast.If(node.test, [], [failure]), node))

    def visit_While(self, node: ast.While) -> Any:
        test = self._block(node, [])
        test.body = [*self._declarations(_assigned(node.test)), ast.Return(self._test(node.test))]
        return self._dispatch(node, "while_", [self._stop(node)], test, self._block(node, node.body))

    def visit_For(self, node: ast.For) -> Any:
        unpack = ast.copy_location(ast.Assign([node.target], ast.Name("_fx_item", ast.Load())), node.target)
        body = self._block(node, [unpack, *node.body], "_fx_item")
        return self._dispatch(node, "for_", [self._stop(node), self._iterated(node.iter)], body)

    def _stop(self, loop: ast.stmt) -> ast.expr:
        flags = self._stops[loop]
        return ast.Lambda(
            _parameters(),
            self._test(ast.fix_missing_locations(any_of(flags)) if flags else ast.Constant(False)),
        )

    # Expressions

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        ast.fix_missing_locations(node)
        if isinstance(node, ast.BoolOp) and not binds_names(*node.values[1:]):
            return self._short_circuit(
                node, [_call(node, "truth", self._test(value)) for value in node.values]
            )
        return self.visit(node)

    def _short_circuit(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        return _call(node, name, self._site(node), operands[0], *map(_later, operands[1:]))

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
        arms = (_later(self.visit(arm)) for arm in (node.body, node.orelse))
        return _call(node, "choose", self._site(node), self._test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_plain = len(node.ops) == 1 and not isinstance(node.ops[0], (ast.Eq, ast.NotEq, ast.In, ast.NotIn))
        has_a_bool = any(isinstance(n, ast.Constant) and isinstance(n.value, bool) for n in node.comparators)
        if (is_plain and not has_a_bool) or binds_names(*node.comparators):
            return self.generic_visit(node)
        kinds = _constant(tuple(type(op).__name__ for op in node.ops))
        others = (_later(self.visit(other)) for other in node.comparators)
        return _call(node, "compare", self._site(node), kinds, self.visit(node.left), *others)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or not _may_be_a_key(node.slice):
            return node
        return _call(node, "subscript", self._site(node), node.value, node.slice)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        if name == "super" and not node.args and self._receiver:  # in a block it could not find its arguments
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(self._receiver, ast.Load())]
        first = node.args[0] if node.args else None
        if name == "zip" and len(node.args) == 1 and isinstance(first, ast.Starred) and not node.keywords:
            return _call(node, "zip_of_all", node.func, self.visit(first.value))
        if name in _CONSUMES_WHOLE and first is not None:
            first = node.args[0] = as_generator(first)
        for argument in node.args:
            self._uses.setdefault(argument, "kept")
        if name in (*_CONSUMES_WHOLE, *_STOPS_EARLY) and isinstance(first, ast.GeneratorExp):
            if name in _STOPS_EARLY and _is_simple(first) and not first.generators[0].ifs:
                self._uses[first] = "iterated"
            elif name in _CONSUMES_WHOLE:
                node.args[0] = ast.copy_location(ast.ListComp(first.elt, first.generators), first)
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
        return ast.copy_location(ast.Expr(_call(node, "store", node.value, target.value, target.slice)), node)

    def _iterated(self, node: ast.expr) -> ast.expr:
        """A call whose result is only iterated over, as in `enumerate(x.split(2))`, need not give a tuple."""
        waiting = [node]
        while waiting:
            if isinstance(call := waiting.pop(), ast.Call):
                self._uses[call] = "iterated"
                waiting += call.args if getattr(call.func, "id", "") in _PASS_ITEMS_ON else ()
        return self.visit(node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        if not _is_simple(node):
            return self.generic_visit(node)
        (clause,) = node.generators
        test = ast.copy_location(ast.BoolOp(ast.And(), [ast.Constant(True), *clause.ifs]), node)
        parts = (_for_an_item(clause, part) for part in (self._test(test), self.visit(node.elt)))
        return _call(node, "list_of", self._site(node), self._iterated(clause.iter), *parts)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        if self._uses.get(node) != "iterated":
            return self.generic_visit(node)
        (clause,) = node.generators
        element = _for_an_item(clause, self.visit(node.elt))
        return _call(node, "generated", self._site(node), self._iterated(clause.iter), element)


def _may_be_a_key(index: ast.expr) -> bool:
    """Whether a subscript might be a symbol, or a tuple with one, that a list or dict would ask about."""
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return not isinstance(index, ast.Constant) and not any(isinstance(part, ast.Slice) for part in parts)


def _is_simple(node: ast.ListComp | ast.GeneratorExp) -> bool:
    return len(node.generators) == 1 and not node.generators[0].is_async and not binds_names(node)


def _for_an_item(clause: ast.comprehension, expression: ast.expr) -> ast.expr:
    """A function of one item. A comprehension within it does the unpacking."""
    one = ast.comprehension(clause.target, ast.Tuple([ast.Name("_fx_item", ast.Load())], ast.Load()), [], 0)
    first = ast.Subscript(ast.ListComp(expression, [one]), ast.Constant(0), ast.Load())
    return ast.Lambda(_parameters("_fx_item"), first)

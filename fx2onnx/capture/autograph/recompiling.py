"""Recompiles a function with its statements rewritten. Its signature and line numbers stay as they were."""

import ast
import copy
from collections.abc import Sequence
from types import CodeType, ModuleType
from typing import Any

from fx2onnx.capture.autograph.paths.fallbacks import Sites
from fx2onnx.capture.autograph.source.syntax import NotRewritable, compiled, walk_scope
from fx2onnx.capture.autograph.source.variables import assigned
from fx2onnx.capture.autograph.transform import (
    OPERATORS,
    Rewriter,
    define,
    each_parameter,
    is_resumable,
    variables_by_name,
)
from fx2onnx.capture.environment.locations import codes_within

_READ_THE_FRAME = ("locals", "vars", "dir", "eval", "exec")


def rewrite(code: CodeType, nodes: Sequence[ast.AST], operators: ModuleType, sites: Sites) -> CodeType:
    """New code for the function that is the last of `nodes`, with the same parameters and free variables."""
    owner = next((node.name for node in reversed(nodes) if isinstance(node, ast.ClassDef)), "_")
    rewriter = Rewriter(code.co_filename, sites)
    try:
        function = rewriter.visit(_bare_function(nodes[-1], code))
        rewritten = _compile(function, owner, code)
    except (RecursionError, SyntaxError):
        raise NotRewritable("its statements nest too deeply to be rewritten") from None
    if rewritten.co_freevars != code.co_freevars:
        raise NotRewritable("its source does not match its code")
    rewritten = _with_constants(rewritten, {OPERATORS: operators, **rewriter.sites})
    return rewritten.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _bare_function(original: Any, code: CodeType) -> ast.FunctionDef:
    """A copy of a definition without defaults, annotations and decorators, which were evaluated already."""
    if is_resumable(original):
        raise NotRewritable("it is in a generator, which cannot be rewritten")
    body, parameters = copy.deepcopy((original.body, original.args))
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for parameter in each_parameter(parameters):
        parameter.annotation = None
    statements = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
    function = ast.copy_location(define("_fx_function", parameters, statements), original)
    _spell_out_locals(function, code)
    if builtin := next(filter(None, map(_frame_builtin, ast.walk(function))), None):
        raise NotRewritable(f"it calls {builtin}(), so it cannot be rewritten")
    return function


def _spell_out_locals(function: ast.FunctionDef, code: CodeType) -> None:
    """Has `locals().items()` read each variable by name, since blocks get frames of their own."""
    nodes = [node for statement in function.body for node in walk_scope(statement)]
    inner: set[ast.AST] = set()  # the parts of comprehensions that have a scope of their own
    for node in nodes:
        if hasattr(node, "generators"):
            inner |= set(ast.walk(node)) - set(ast.walk(node.generators[0].iter))
    # From Python 3.12 the code also lists the variables of its comprehensions.
    own = {*(arg.arg for arg in each_parameter(function.args)), *assigned(*function.body), *code.co_freevars}
    names = [name for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if name in own]
    for node in nodes:
        match node:
            case ast.Attribute(ast.Call(ast.Name("locals"), [], []) as call, "items") if node not in inner:
                node.value = variables_by_name(call, list(dict.fromkeys(names)))


def _frame_builtin(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Name(name), args) if name in _READ_THE_FRAME:
            return name if len(args) <= (name in ("eval", "exec")) else None
    return None


def _compile(function: ast.FunctionDef, owner: str, original: CodeType) -> CodeType:
    """The function's code, compiled with the original's free variables and mangling of private names."""
    free = original.co_freevars
    module: Any = ast.parse(
        f"def outer({', '.join(free)}):\n global {'_' if owner in free else owner}\n class {owner}: pass"
    )
    # Some may have been free only for the sake of an annotation.
    function.body.append(ast.Expr(ast.Tuple([ast.Name(name, ast.Load()) for name in free], ast.Load())))
    module.body[0].body[1].body = [function]
    codes = codes_within(compiled(ast.fix_missing_locations(module), original))
    return next(code for code in codes if code.co_name == function.name)


def _with_constants(code: CodeType, constants: dict[str, Any]) -> CodeType:
    def swapped(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _with_constants(constant, constants)
        return constants.get(constant, constant) if isinstance(constant, str) else constant

    return code.replace(co_consts=tuple(map(swapped, code.co_consts)))

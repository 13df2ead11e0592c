"""Spells some of Python in plainer Python, such as `match` as `if`, so that fewer forms need tracing."""

import ast
import copy

from fx2onnx.capture.autograph.source.syntax import binds_names

_LONGEST_NESTED_CHAIN = 8


def numbered(statement: ast.If, number: int) -> ast.If:
    """Numbers a generated `if`, to tell it from others at the same place in the source."""
    statement.number = number  # type: ignore[attr-defined]
    return statement


def assign(name: str, value: ast.expr | int) -> ast.stmt:
    """The syntax of `name = value`."""
    return ast.Assign(
        [ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value)
    )


def plain_statements(statement: ast.stmt) -> list[ast.stmt]:
    """The statement in plainer forms. Statements nested in it are left as they are."""
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.IfExp):
        return [_assignment_in_branches(statement, statement.value)]
    if isinstance(statement, ast.Assign) and len(statement.targets) > 1:
        return _one_target_at_a_time(statement)
    if isinstance(statement, ast.If):
        chain = [statement]
        while len(chain[-1].orelse) == 1 and isinstance(link := chain[-1].orelse[0], ast.If):
            chain.append(link)
        return _flat_chain(chain) if len(chain) > _LONGEST_NESTED_CHAIN else [_one_test_at_a_time(statement)]
    if isinstance(statement, ast.Match) and all(_is_plain(case.pattern) for case in statement.cases):
        subject = f"_fx_subject_{statement.lineno}"
        cases = [plain for case in _cases(subject, statement.cases) for plain in plain_statements(case)]
        return [_at(statement, assign(subject, statement.subject)), *cases]
    return [statement]


def as_generator(node: ast.expr) -> ast.expr:
    """`map(f, items)` as `(f(item) for item in items)`. Anything else stays."""
    match node:
        case ast.Call(ast.Name("map"), [ast.Name() | ast.Attribute() | ast.Lambda() as function, items], []):
            if not isinstance(items, ast.Starred):
                call = ast.Call(function, [ast.Name("_fx_mapped", ast.Load())], [])
                clause = ast.comprehension(ast.Name("_fx_mapped", ast.Store()), items, [], 0)
                return ast.fix_missing_locations(ast.copy_location(ast.GeneratorExp(call, [clause]), node))
    return node


def _assignment_in_branches(statement: ast.Assign, choice: ast.IfExp) -> ast.stmt:
    """`x = a if c else b` as an `if` statement, so that x need not have one form unless it is read."""
    branches = [ast.Assign(copy.deepcopy(statement.targets), value) for value in (choice.body, choice.orelse)]
    body, orelse = (ast.copy_location(branch, statement) for branch in branches)
    return ast.copy_location(ast.If(choice.test, [body], [orelse]), choice)


def _one_target_at_a_time(statement: ast.Assign) -> list[ast.stmt]:
    """`table = cache[size] = ...` as one statement for each target."""
    value = f"_fx_value_{statement.lineno}"
    stores = (ast.Assign([target], ast.Name(value, ast.Load())) for target in statement.targets)
    steps = [assign(value, statement.value), *stores, ast.Delete([ast.Name(value, ast.Del())])]
    return [_at(statement, step) for step in steps]


def _flat_chain(chain: list[ast.If]) -> list[ast.stmt]:
    """A long `elif` chain as tests in a row that find the branch's number, then a binary search for it."""
    first = chain[0]
    is_open, case = f"_fx_open_{first.lineno}", f"_fx_case_{first.lineno}"
    steps = [_at(first, assign(is_open, True)), _at(first, assign(case, len(chain)))]
    for number, link in enumerate(chain):
        test = numbered(ast.If(link.test, [assign(is_open, False), assign(case, number)], []), 1)
        steps.append(_at(link, numbered(ast.If(ast.Name(is_open, ast.Load()), [_at(link, test)], []), 2)))
    branches = [*(link.body for link in chain), chain[-1].orelse]

    def between(low: int, high: int) -> list[ast.stmt]:
        if (middle := (low + high) // 2) == low:
            return branches[low]
        test = ast.Compare(ast.Name(case, ast.Load()), [ast.Lt()], [ast.Constant(middle)])
        return [_at(first, numbered(ast.If(test, between(low, middle), between(middle, high)), 2 + middle))]

    return [*steps, *between(0, len(branches))]


def _one_test_at_a_time(statement: ast.If) -> ast.If:
    """`if a and (b := ...)` as nested `if` statements, since b is assigned on one path only."""
    test, body, orelse = statement.test, statement.body, statement.orelse
    if not isinstance(test, ast.BoolOp) or not binds_names(*test.values[1:]):
        return statement
    first, second, *more = test.values
    rest = ast.copy_location(ast.BoolOp(test.op, [second, *more]), second) if more else second
    inner: list[ast.stmt] = [ast.copy_location(ast.If(rest, body, orelse), second)]
    branches = (
        (inner, copy.deepcopy(orelse)) if isinstance(test.op, ast.And) else (copy.deepcopy(body), inner)
    )
    return ast.copy_location(ast.If(first, *branches), statement)


def _is_plain(pattern: ast.pattern) -> bool:
    """Whether a pattern only compares or binds. Those that destructure or use `is` are left to Python."""
    if isinstance(pattern, ast.MatchOr):
        return all(isinstance(part, ast.MatchValue) for part in pattern.patterns)
    if isinstance(pattern, ast.MatchAs):
        return pattern.pattern is None
    return isinstance(pattern, ast.MatchValue)


def _cases(subject: str, cases: list[ast.match_case]) -> list[ast.stmt]:
    if not cases:
        return []
    pattern, guard, body = cases[0].pattern, cases[0].guard, cases[0].body
    name = pattern.name if isinstance(pattern, ast.MatchAs) else None
    binding = [_at(pattern, assign(name, ast.Name(subject, ast.Load())))] if name else []
    tests = [test for test in (_test_of(subject, pattern), guard) if test is not None]
    if not tests:
        return [*binding, *body]
    test = tests[0] if len(tests) == 1 else ast.BoolOp(ast.And(), tests)
    return [*binding, _at(pattern, ast.If(test, body, _cases(subject, cases[1:])))]


def _test_of(subject: str, pattern: ast.pattern) -> ast.expr | None:
    if isinstance(pattern, ast.MatchOr):
        return ast.BoolOp(ast.Or(), [test for part in pattern.patterns if (test := _test_of(subject, part))])
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(ast.Name(subject, ast.Load()), [ast.Eq()], [pattern.value])
    return None


def _at(place: ast.AST, statement: ast.stmt) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(statement, place))

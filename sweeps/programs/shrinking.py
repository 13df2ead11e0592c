"""Reduces a failing program to one that fails alike, and from which no single part can be taken."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from sweeps.isolation import Worker
from sweeps.outcomes import Outcome, Verdict
from sweeps.programs.judging import PROGRAMS_PER_FORK, SECONDS_ALLOWED

_BLOCKS = ("body", "orelse", "finalbody")
_REMOVABLE = (*_BLOCKS, "handlers", "cases", "elts", "decorator_list", "ifs", "keywords")


@dataclass(frozen=True)
class Variant:
    """A program's source, and the seed of its inputs."""

    seed: int
    source: str


def shrink(failure: Outcome, judge: Callable[[Any], Outcome]) -> Outcome:
    """The outcome of the smallest variant found. Each is judged in a worker, since it may crash or hang."""
    best = Outcome(Variant(failure.case.seed, failure.case.source), failure.verdict, failure.detail)
    tried: set[str] = set()
    with closing(Worker(judge, PROGRAMS_PER_FORK, SECONDS_ALLOWED)) as worker:
        while True:
            for source in _smaller(best.case.source):
                if source not in tried and _compiles(source):
                    tried.add(source)
                    worker.start(Variant(best.case.seed, source))
                    if _symptom(outcome := worker.outcome()) == _symptom(failure):
                        best = outcome
                        break
            else:
                return best


def as_test(failure: Outcome) -> str:
    """A test that fails for as long as the program does."""
    return (
        f"def test_program_{failure.case.seed}():\n"
        f"    # {failure.verdict}: {failure.detail}\n"
        f'    source = """\n{failure.case.source}"""\n'
        f"    outcome = judge(Variant({failure.case.seed}, source))\n"
        "    assert outcome.verdict in (Verdict.PASS, Verdict.REFUSED), outcome.detail\n"
    )


def _symptom(outcome: Outcome) -> tuple[Verdict, str]:
    """What a variant must share with the failure, so that one crash does not shrink into another."""
    is_told_apart = outcome.verdict in (Verdict.BROKEN, Verdict.REFUSED)
    return outcome.verdict, re.sub(r"\d+", "", outcome.detail.partition(":")[0]) if is_told_apart else ""


def _compiles(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="error", category=SyntaxWarning):
            compile(source, "<variant>", "exec")
    except SyntaxError:
        return False
    return True


def _smaller(source: str) -> list[str]:
    """Each shorter program that is one edit away, the shortest first."""
    tree, variants = ast.parse(source), set()
    for node in list(ast.walk(tree)):
        for field, value in ast.iter_fields(node):
            for edited in _edits(field, value):
                with _assigned(node, field, edited):
                    variants.add(ast.unparse(tree) + "\n")
    return sorted((text for text in variants if len(text) < len(source)), key=lambda text: (len(text), text))


def _edits(field: str, value: Any) -> Iterator[Any]:
    """Simpler values for one field of a node."""
    if isinstance(value, ast.expr):
        yield from _simpler_expressions(value)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            before, after = value[:position], value[position + 1 :]
            if field in _REMOVABLE:
                yield before + after or ([ast.Pass()] if field == "body" else [])
            if isinstance(item, ast.stmt):
                yield from (before + block + after for block in _inner_blocks(item))
            elif isinstance(item, ast.expr):
                yield from ([*before, simpler, *after] for simpler in _simpler_expressions(item))


def _inner_blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    if not isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            yield from (block for name in _BLOCKS if (block := getattr(part, name, None)))


def _simpler_expressions(expression: ast.expr) -> Iterator[ast.expr]:
    is_text = isinstance(expression, ast.JoinedStr)
    if isinstance(getattr(expression, "ctx", ast.Load()), ast.Load) and not is_text:
        yield from (child for child in ast.iter_child_nodes(expression) if isinstance(child, ast.expr))
        if not isinstance(expression, (ast.Name, ast.Constant)):
            yield ast.Constant(1)


@contextmanager
def _assigned(node: ast.AST, field: str, value: Any) -> Iterator[None]:
    original = getattr(node, field)
    setattr(node, field, value)
    try:
        yield
    finally:
        setattr(node, field, original)

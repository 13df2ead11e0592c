"""Seeded random programs of nested branches and loops, compared with eager on inputs for other paths."""

import itertools
import random
import runpy

import pytest
import torch

from tests.support import ROWS, check

# Small whole numbers throughout, so that rounding cannot send the graph down another path than eager.
UPDATES = [
    "a = (a + b) % 7 - 3",
    "b = (a * n + b) % 5 - 2",
    "a, b = b + 0, a - 1",
    "n = (n + 2) % 4",
    "n = int(a.sum()) % 3",
    "flag = not flag",
    "flag = bool(b.sum() > 0)",
    "total += a",
    "total[n % 3] = b.sum()",
    "log.append(a + n)",
]
TESTS = ["a.sum() > 0", "b[0] < a[1]", "flag", "n > 1", "x.shape[0] % 2", "len(x) > 2", "len(log) % 2"]


class Writer:
    def __init__(self, seed):
        self.random, self.serial = random.Random(seed), itertools.count()

    def test(self):
        first, second = self.random.sample(TESTS, 2)
        return self.random.choice(
            [first, first, f"not {first}", f"{first} and {second}", f"{first} or {second}"]
        )

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        kind = self.random.choice(["update"] + ["if", "if else", "jump", "for", "while"] * (depth > 0))
        if kind == "update":
            return [self.random.choice(UPDATES)]
        if kind == "jump":
            jump = self.random.choice(
                ["return a, total, n, torch.stack(log)"] + ["break", "continue"] * in_loop
            )
            return [f"if {self.test()}:", f"    {jump}"]
        if kind.startswith("if"):
            other = ["else:", *self.block(depth - 1, in_loop)] if kind == "if else" else []
            return [f"if {self.test()}:", *self.block(depth - 1, in_loop), *other]
        i = f"i{next(self.serial)}"
        if kind == "for":
            items = self.random.choice(["range(len(x))", "range(2)", "range(min(n, len(x)))"])
            return [f"for {i} in {items}:", f"    a = a + x[{i} % len(x)]", *self.block(depth - 1, True)]
        return [
            f"{i} = 0",
            f"while {i} < 3 and ({self.test()}):",
            f"    {i} += 1",
            *self.block(depth - 1, True),
        ]

    def program(self):
        start = ["    a, b, n, flag = x[0] + 0, x[-1] * 2, 1, False", "    total, log = x.sum(0), [x[0] * 1]"]
        body = [*self.block(2, False), *self.block(2, False)]
        return "\n".join(
            ["import torch", "def f(x):", *start, *body, "    return b, total, n, torch.stack(log)", ""]
        )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(3)
def test_random_program_matches_eager(seed, tmp_path):
    path = tmp_path / "program.py"
    path.write_text(Writer(seed).program())
    generator = torch.Generator().manual_seed(seed)
    calls = [
        torch.randint(-3, 4, (rows, 3), generator=generator).float() for rows in (3, 1, 2, 4, 5, 2, 3, 4)
    ]
    check(runpy.run_path(str(path))["f"], *calls, dynamic_shapes=(ROWS,), atol=0, rtol=0)

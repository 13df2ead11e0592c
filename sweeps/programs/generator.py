"""Writes a random program from a seed, by expanding the grammar in `grammar/`.

Each table there is a feature. A program has `core` and up to three others, whose productions join the
core's, so that features meet in one another's branches, loops and expressions. In a production:

    $name       a production of that name
    <<p|q>>     one of the alternatives
    a first ?   makes the production rare
    $block      one or two statements, of which some are `compound`; `$loop` may also break or continue
    $i, $r      a loop's integer and its row, which the loop's body may read

A feature's `definitions` go at the top of the file, its `members` in `__init__`, one `setup` at the start
of the function, and one `result` in each `return`. The program binds `model`, which takes one tensor.
"""

import ast
import functools
import random
import re
import textwrap
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_MODULES = "collections contextlib copy dataclasses enum functools itertools math types torch"
_STATEMENTS = {"setup", "statement", "compound", "jump", "raising", "failing"}
_HOLE = re.compile(r"\$([a-z]+)")
# An alternative may begin or end with a comparison's own angle bracket.
_ALTERNATIVES = re.compile(r"<<(.*?)>>(?!>)", re.DOTALL)
_RARE_WEIGHT = 0.25
_FEATURE_SHARE = {"statement": 0.75, "compound": 0.55, "count": 0.6, "slot": 0.5, "row": 0.8}
_USUAL_FEATURE_SHARE = 0.3
_NESTED_SHARE = 0.15
_DEEPEST_EXPANSION = 4


@functools.cache
def features() -> dict[str, dict[str, Any]]:
    """The grammar's tables, by name."""
    paths = sorted(Path(__file__).with_name("grammar").glob("*.toml"))
    return {name: table for path in paths for name, table in tomllib.loads(path.read_text("utf-8")).items()}


@dataclass(frozen=True)
class Case:
    """The program of one seed."""

    seed: int

    @property
    def features(self) -> list[str]:
        """The names of the features that the program draws on, besides `core`."""
        rng = random.Random(f"features {self.seed}")
        weights = {name: table.get("weight", 1) for name, table in features().items() if name != "core"}
        count = rng.choice([1, 1, 2, 2, 2, 3])
        return list(dict.fromkeys(rng.choices(list(weights), list(weights.values()), k=count)))

    @property
    def source(self) -> str:
        """The program's text."""
        return _Writer(self.seed).program([features()[name] for name in self.features])

    def __str__(self) -> str:
        return f"{self.seed} {'+'.join(self.features)}"


@dataclass(frozen=True)
class _Scope:
    """Where in the program a production is expanded."""

    nesting: int = 0
    expansions: int = 0
    is_in_loop: bool = False
    local_tables: tuple[dict[str, list[str]], ...] = ()  # such as a loop's variables


class _Writer:
    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.core = features()["core"]
        self.tables: list[dict[str, Any]] = []
        self.result = ""

    def program(self, tables: list[dict[str, Any]]) -> str:
        top = _Scope()
        definitions = [self.fill(table["definitions"], top) for table in tables if "definitions" in table]
        members = [table["members"] for table in tables if "members" in table]
        body = [self.fill(self.pick(self.core["setup"]), top)]
        for table in tables:
            # A setup sees only earlier features, so it reads no unbound name and never recurses.
            if "setup" in table:
                own = {name: productions for name, productions in table.items() if name not in self.core}
                body.append(self.fill(self.pick(table["setup"]), replace(top, local_tables=(own,))))
            self.tables.append(table)
        self.result = ", ".join(self.pick(t["result"]) for t in (self.core, *tables) if "result" in t)
        kinds = self.rng.choice(["c", "c", "cs", "cs", "sc", "cc"])
        body += [self.expand("compound" if kind == "c" else "statement", top) for kind in kinds]
        body.append(f"return {self.result}")

        if members or self.rng.random() < 0.3:
            methods = [_suite("def __init__(self):", ["super().__init__()", *members])]
            methods.append(_suite("def forward(self, x):", body))
            definitions += [_suite("class Model(torch.nn.Module):", methods), "model = Model().eval()"]
        else:
            definitions.append(_suite("def model(x):", body))
        text = "\n".join(definitions)
        imports = [f"import {name}" for name in _MODULES.split() if re.search(rf"\b{name}\.", text)]
        return ast.unparse(ast.parse("\n".join([*imports, text]))) + "\n"

    def pick(self, productions: list[str]) -> str:
        weights = [_RARE_WEIGHT if text.startswith("?") else 1 for text in productions]
        return self.rng.choices(productions, weights)[0].removeprefix("?")

    def expand(self, name: str, scope: _Scope) -> str:
        common = self.core.get(name, [])
        if name == "jump" and scope.is_in_loop:
            common = [*common, "break", "break", "continue"]
        special = [table[name] for table in (*self.tables, *scope.local_tables) if name in table]
        share = _FEATURE_SHARE.get(name, _USUAL_FEATURE_SHARE)
        is_deep = scope.expansions >= _DEEPEST_EXPANSION
        is_special = not common or (special and not is_deep and self.rng.random() < share)
        productions = self.rng.choice(special) if is_special else common
        if is_deep:
            productions = [text for text in productions if f"${name}" not in text]
        elif is_special and common and all(text.startswith("?") for text in productions):
            productions = productions + common
        text = self.fill(self.pick(productions), replace(scope, expansions=scope.expansions + 1))
        return text if name in _STATEMENTS else f"({text})"

    def fill(self, production: str, scope: _Scope) -> str:
        production = _ALTERNATIVES.sub(lambda found: self.rng.choice(found[1].split("|")), production)
        names = {"i": f"i{scope.nesting}", "r": f"row{scope.nesting}", "result": self.result}
        holes = _HOLE.findall(production)
        bound = {kind: [names[hole]] for hole, kind in (("i", "int"), ("r", "row")) if hole in holes}

        def filling(hole: re.Match[str]) -> str:
            if hole[1] in names:
                return names[hole[1]]
            if hole[1] == "loop":
                variables = (*scope.local_tables, bound)
                text = self.block(replace(scope, is_in_loop=True, local_tables=variables))
            else:
                text = self.block(scope) if hole[1] == "block" else self.expand(hole[1], scope)
            indent = re.match(" *", production[: hole.start()].rpartition("\n")[2])[0]
            return text.replace("\n", "\n" + indent)

        return _HOLE.sub(filling, production)

    def block(self, outer: _Scope) -> str:
        scope = replace(outer, nesting=outer.nesting + 1, expansions=0)
        # A loop's body branches more often, since a path that changes between iterations is harder.
        share = _NESTED_SHARE * (2 if scope.is_in_loop else 1) / scope.nesting**2
        count = self.rng.choice([1, 1, 2])
        kinds = ["compound" if self.rng.random() < share else "statement" for _ in range(count)]
        return "\n".join(self.expand(kind, scope) for kind in kinds)


def _suite(header: str, statements: list[str]) -> str:
    return header + "\n" + textwrap.indent("\n".join(statements), "    ")

"""An explanation as one HTML page. Its script builds every element from JSON, so names stay text."""

import ast
import json
import linecache
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

# These are the same in every layer of a deep model, and are stored once.
_SHARED_FIELDS = ("source", "arguments", "steps", "equivalent", "decomposition", "lowerings", "kernels")
_LONGEST_QUOTED_FUNCTION = 80
_CONTEXT = 2


def page_of(facts: dict[str, Any]) -> str:
    """The HTML page for an explanation's JSON, without the paths of this machine."""
    listings = list(_listings(facts["lines"]))
    facts, shared = _without_paths(facts), dict[str, int]()
    for operation in facts["operations"]:
        for name in _SHARED_FIELDS:
            operation[name] = shared.setdefault(json.dumps(operation[name]), len(shared))
    facts |= {"listings": listings, "sharedFields": _SHARED_FIELDS, "shared": list(map(json.loads, shared))}
    # Without "<", the data cannot close its script element.
    data = json.dumps(facts, separators=(",", ":")).replace("<", r"\u003c")
    assets = resources.files(__package__)
    page, style, script = (
        assets.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return string.Template(page).substitute(style=style, script=script, data=data)


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        is_place = value.keys() >= {"file", "line", "path"}
        return {key: _without_paths(item) for key, item in value.items() if not (is_place and key == "path")}
    return list(map(_without_paths, value)) if isinstance(value, (list, tuple)) else value


def _listings(places: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """For each file, the functions that hold the lines."""
    used = defaultdict(list)
    for place in places:
        if place["file"]:
            used[place["file"], place["path"]].append(place["line"])
    for (file, path), numbers in used.items():
        lines = linecache.getlines(path)
        functions = _functions_in("".join(lines))
        quoted = {*numbers}
        for number in numbers:
            around = range(number - _CONTEXT, number + _CONTEXT + 1)
            span = min((span for span in functions if number in span), key=len, default=around)
            quoted.update(span if len(span) <= _LONGEST_QUOTED_FUNCTION else [span[0], *around])
        shown = [n for n in sorted(quoted) if 0 < n <= len(lines) or n in numbers]
        yield {"file": file, "lines": [[n, linecache.getline(path, n).rstrip()] for n in shown]}


def _functions_in(source: str) -> list[range]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # a notebook's cell, or a file that has changed since it ran
        return []
    return [range(n.lineno, (n.end_lineno or n.lineno) + 1) for n in nodes if isinstance(n, ast.FunctionDef)]

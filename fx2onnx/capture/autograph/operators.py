"""What rewritten code calls. With plain conditions each function does just what the statement did."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fx2onnx.capture.autograph.loop_statements import for_, while_
from fx2onnx.capture.autograph.paths.branches import Block, among, choose, chosen, condition_in
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.forking import region
from fx2onnx.capture.autograph.paths.pairing import UNSET
from fx2onnx.capture.autograph.paths.paths import active_paths
from fx2onnx.capture.autograph.shims import dicts
from fx2onnx.capture.autograph.shims.arithmetic import is_symbolic
from fx2onnx.capture.autograph.shims.builtins import any_, equal, is_, not_, repeated, truth
from fx2onnx.capture.autograph.shims.calls import callee, zip_of_all
from fx2onnx.capture.autograph.shims.iteration import as_symbolic_iterable, require_an_item
from fx2onnx.capture.control_flow.lists import TracedList
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.core.symbolic import Symbolic

IMPLEMENTS_PYTHON = True  # see `exceptions.implements_python`

__all__ = ["UNSET", "callee", "choose", "for_", "not_", "region", "repeated", "truth", "while_", "zip_of_all"]

OfAnItem = Callable[[Any], Any]

if_ = choose
_INDEXING = [
    kind.__getitem__ for kind in (list, tuple, torch.Size, nn.ModuleList, nn.ParameterList, nn.Sequential)
]


def assume_no_raise(side: bool, test: Any, raised: Block) -> Any:
    """The test of a statement that raises when it is `side`, assumed not to raise if it is symbolic."""
    condition = condition_in(test)
    if not isinstance(condition, Symbolic):
        return condition
    try:
        kind = raised()
    except NameError:  # it is made just before it is raised
        kind = None
    failure = condition if side else ~condition
    if active_paths.get().assume_false(failure.expr, kind if isinstance(kind, type) else None):
        return not side
    return test


def and_(site: Site, first: Any, *others: Block) -> Any:
    """As `first and others[0]() and ...`."""
    return _short_circuit(site, first, others, keep_going=True)


def or_(site: Site, first: Any, *others: Block) -> Any:
    """As `first or others[0]() or ...`."""
    return _short_circuit(site, first, others, keep_going=False)


def _short_circuit(site: Site, result: Any, others: tuple[Block, ...], keep_going: bool) -> Any:
    """Evaluates `and` or `or` from the left, so that a long chain gives Ifs in a row, not nested ones."""

    def kept() -> Any:
        return truth(result) if type(result) is torch.SymBool else result

    for other in others:
        if (condition := truth(result)) is (not keep_going):
            return kept()
        result = choose(site, condition, other, kept) if keep_going else choose(site, condition, kept, other)
    return result


def compare(site: Site, kinds: tuple[str, ...], left: Any, right: Block, *others: Block) -> Any:
    """As a chain of comparisons. `kinds` are the names of their `ast` operators."""
    middle = right()
    result = _COMPARISONS[kinds[0]](left, middle)
    return and_(site, result, lambda: compare(site, kinds[1:], middle, *others)) if others else result


def _not_equal(a: Any, b: Any) -> Any:
    are_sequences = all(type(side) in (tuple, list, torch.Size) for side in (a, b))
    return not_(equal(a, b)) if are_sequences else a != b


def _is_among(item: Any, items: Any) -> Any:
    if type(items) in (Traced, TracedList) or (issubclass(type(items), Tensor) and is_symbolic(item)):
        return truth(((items.stacked() if type(items) is TracedList else items) == item).any())
    if dicts.is_symbolic_access(items, item):
        return dicts.has(items, item)
    is_listed = type(items) in (tuple, list, set, frozenset, range, torch.Size)
    if is_listed and (is_symbolic(item) or (type(items) is not range and any(map(is_symbolic, items)))):
        return any_(item is other or item == other for other in items)
    return item in items


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": is_,
    "IsNot": lambda a, b: not_(is_(a, b)),
    "Eq": equal,
    "NotEq": _not_equal,
    "In": _is_among,
    "NotIn": lambda item, items: not_(_is_among(item, items)),
}


def bound(readers: dict[str, Block]) -> dict[str, Any]:
    """As `locals()`, given a function that reads each variable."""
    found, paths = {}, active_paths.get(None)
    for name, read in readers.items():
        try:
            found[name] = read()
        except NameError as error:
            # A merge or a Loop may have left it undefined where eager has a value.
            if paths is not None and not paths.is_raised_in_eager(error):
                raise
    return found


def subject(value: Any) -> Any:
    """The subject of a `match` that is left to Python, with plain bools, since `case True` uses `is`."""
    if (paths := active_paths.get(None)) is not None:
        paths.promotions.observe(value)
    if type(value) in (tuple, list):
        items = [subject(item) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return bool(value) if type(value) is torch.SymBool else value


def subscript(site: Site, items: Any, index: Any) -> Any:
    """As `items[index]`. A symbolic index into a list or dict becomes a choice among its items."""
    if dicts.is_symbolic_access(items, index):
        return dicts.look_up(site, items, index)
    if getattr(type(items), "__getitem__", None) not in _INDEXING:
        return items[index]
    if (position := _symbolic_position(items, index)) is None:
        return items[index]
    paths = active_paths.get()
    is_apart = paths.sites.origin_of(site) is not None or site in paths.sites.given_up
    if is_apart or len(items) == 1 or not all(issubclass(type(item), nn.Module) for item in items):
        return among(site, position, len(items), items.__getitem__)
    problem_of = paths.unmerged()

    def escalate(reason: str) -> NoReturn:
        paths.sites.fork(site, problem_of(reason))

    return chosen(site, list(items), position, escalate)


def store(site: Site, value: Any, items: Any, index: Any) -> None:
    """As `items[index] = value`. A symbolic index into a list becomes a choice among its places."""
    if type(items) is list and (position := _symbolic_position(items, index)) is not None:
        among(site, position, len(items), lambda place: items.__setitem__(place, value))
    else:
        dicts.store(value, items, index)


def update(site: Site, name: str, items: Any, index: Any, operand: Block) -> None:
    """As `items[index] += operand()`. `name` is that of the statement's `ast` operator."""
    apply = _AUGMENTED[name]
    if type(items) is list and (position := _symbolic_position(items, index)) is not None:
        among(site, position, len(items), lambda at: items.__setitem__(at, apply(items[at], operand())))
    else:
        dicts.store(apply(subscript(site, items, index), operand()), items, index)


_AUGMENTED = {"Add": operator.iadd, "Sub": operator.isub, "Mult": operator.imul, "Div": operator.itruediv}


def _symbolic_position(items: Any, index: Any) -> Any:
    """The place that an index names, counted from the start. None unless the index is symbolic."""
    if type(index) is Traced and not index.is_floating_point():
        index = index.item()
    if not is_symbolic(index) or type(index) is torch.SymFloat:
        return None
    active_paths.get().tracer.shape_env.require_index(index, len(items))
    return index % len(items)


def extend(site: Site, target: Block, items: Any) -> None:
    """As `target().extend(items)`. A list that gets a varying number of items is replaced as it grows."""
    is_list = type(target()) is list and active_paths.get(None) is not None
    if is_list and as_symbolic_iterable(items) is not None:
        for_(site, lambda: False, items, lambda item: target().append(item))
    else:
        target().extend(items)


def first(
    site: Site, function: Any, items: Any, keeps: OfAnItem | None, element: OfAnItem, *default: Any
) -> Any:
    """As `function((element(item) for item in items if keeps(item)), *default)`, where that is `next`."""
    if function is not next or active_paths.get(None) is None:
        return function((element(item) for item in items if keeps is None or keeps(item)), *default)
    match, is_found = UNSET, False

    def step(item: Any) -> None:
        def take() -> None:
            nonlocal match, is_found
            match, is_found = element(item), True

        choose(site.as_("filter"), keeps is None or keeps(item), take, lambda: None)

    for_(site, lambda: is_found, items, step)
    if default:
        return choose(site.as_("default"), is_found, lambda: match, lambda: default[0])
    require_an_item(is_found)
    return match


def quantified(site: Site, function: Any, items: Any, keeps: OfAnItem | None, element: OfAnItem) -> Any:
    """As `function(element(item) for item in items if keeps(item))`, where it may stop early."""
    if function is not any and function is not all:
        return function(element(item) for item in items if keeps is None or keeps(item))
    is_decided = False

    def step(item: Any) -> None:
        nonlocal is_decided
        decides = (lambda: truth(element(item))) if function is any else (lambda: not_(element(item)))
        is_decided = choose(site.as_("filter"), keeps is None or keeps(item), decides, lambda: False)

    for_(site, lambda: is_decided, items, step)
    return is_decided if function is any else not_(is_decided)


def list_of(site: Site, items: Any, keeps: OfAnItem | None, element: OfAnItem) -> Any:
    """As `[element(item) for item in items if keeps(item)]`."""
    found: list[Any] = []

    def add(item: Any) -> None:
        choose(
            site.as_("filter"),
            keeps is None or keeps(item),
            lambda: found.append(element(item)),
            lambda: None,
        )

    elements = as_symbolic_iterable(items) if active_paths.get(None) is not None else None
    for_(site, lambda: False, items, add)
    if (
        keeps is None
        and elements is not None
        and type(found) is TracedList
        and site not in active_paths.get().sites.mutating_loops
    ):
        found.node.meta["length"] = elements.length
    return found

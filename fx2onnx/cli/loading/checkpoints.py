"""Finds a model's part of a training checkpoint, and says what it took where there was a choice."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fx2onnx.cli.loading.pickles import Skipped, require_built
from fx2onnx.cli.loading.problems import bad_input, some_of, suggestion
from fx2onnx.core.errors import Problem, WarningKind
from fx2onnx.core.warning import warn

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
_WRAPPERS = ("module", "_orig_mod")  # added by DataParallel and torch.compile
_AVERAGED = re.compile(r"(^|[_.])(ema|swa)([_.]|$)", re.IGNORECASE)
_CHOOSE = "Choose with --weights-key NAME."


def state_dict_in(checkpoint: Any, path: Path, key: str | None, wanted: Collection[str]) -> Mapping[str, Any]:
    """The checkpoint's weights for a model with the `wanted` names. `key` is the user's choice of them."""

    def fits(entry: Any) -> bool:
        names = _unwrapped(_as_mapping(entry), wanted)
        return max(_matches_by_prefix(names, wanted).values(), default=0) == len(wanted)

    entry = _entry_in(_under(checkpoint, key, path), path, _is_state_dict, fits)
    if not isinstance(entry, (Mapping, nn.Module)):
        require_built(entry, path, "weights file")
        what = f"{path} holds a {type(entry).__name__}, not a state dict"
        raise bad_input(what, "Save it with torch.save(model.state_dict(), path).")
    state = _without_prefix(_unwrapped(_as_mapping(entry), wanted), wanted, path)
    used = {name: value for name, value in state.items() if name in wanted or isinstance(value, torch.Tensor)}
    require_built(used or state, path, "weights file")
    return state if len(used) == len(state) else used  # the original has the versions of its modules


def module_in(checkpoint: Any, path: Path, key: str | None) -> nn.Module | None:
    """The pickled model in a checkpoint, or None if it has none."""

    def may_be_model(value: Any) -> bool:
        return isinstance(value, nn.Module)

    entry = _entry_in(_under(checkpoint, key, path), path, may_be_model, lambda entry: True)
    if isinstance(entry, Skipped):
        require_built(entry, path, "source file")
    return entry if isinstance(entry, nn.Module) else None


def _under(checkpoint: Any, key: str | None, path: Path) -> Any:
    """What the user's key names: an entry, or the names with that prefix. Dots go a level down."""
    for part in key.split(".") if key else ():
        table = _as_mapping(checkpoint)
        if part not in table:
            table = _as_mapping(next((table[usual] for usual in _USUAL_KEYS if usual in table), table))
        names = {str(name): value for name, value in table.items()}
        if part not in names and not _stripped(names, f"{part}."):
            known = dict.fromkeys(
                name.partition(".")[0] for name in (*map(str, _as_mapping(checkpoint)), *names)
            )
            raise bad_input(
                f"{path} has nothing under {key}", suggestion(part, known) or "Drop --weights-key."
            )
        checkpoint = names[part] if part in names else _stripped(names, f"{part}.")
    return checkpoint


def _entry_in(
    checkpoint: Any, path: Path, is_candidate: Callable[[Any], bool], fits: Callable[[Any], bool]
) -> Any:
    """The entry under a usual key, or else the only candidate that fits, or else the checkpoint."""
    if not isinstance(checkpoint, Mapping):
        return checkpoint
    candidates = [key for key, value in checkpoint.items() if is_candidate(value)]
    fitting = [key for key in candidates if fits(checkpoint[key])]
    usual = [key for key in _USUAL_KEYS if isinstance(checkpoint.get(key), (Mapping, nn.Module, Skipped))]
    # Settings are often saved under "model" too.
    choices = [key for key in usual if key in candidates][:1] or fitting or usual[:1] or candidates
    if not choices:
        return checkpoint
    if len(choices) > 1:
        raise bad_input(f"{path} holds several state dicts: {some_of(list(map(str, choices)), 8)}", _CHOOSE)
    averaged = [
        key
        for key, value in checkpoint.items()
        if _AVERAGED.search(str(key)) and isinstance(value, (Mapping, list, nn.Module))
    ]
    if others := [str(key) for key in dict.fromkeys(fitting + averaged) if key != choices[0]]:
        _say_taken(path, str(choices[0]), some_of(others), _CHOOSE)
    return _entry_in(checkpoint[choices[0]], path, is_candidate, fits)


def _as_mapping(entry: Any) -> Mapping[Any, Any]:
    return entry.state_dict() if isinstance(entry, nn.Module) else entry if isinstance(entry, Mapping) else {}


def _is_state_dict(value: object) -> bool:
    return any(isinstance(item, torch.Tensor) for item in _as_mapping(value).values())


def _unwrapped(state: Mapping[Any, Any], wanted: Collection[str]) -> Mapping[str, Any]:
    """The state without the parts that wrappers put into names, if more of them then fit."""
    renamed = {
        ".".join(part for part in str(name).split(".") if part not in _WRAPPERS): value
        for name, value in state.items()
    }
    before, after = (max(_matches_by_prefix(names, wanted).values(), default=0) for names in (state, renamed))
    return renamed if len(renamed) == len(state) and after > before else state


def _matches_by_prefix(names: Collection[Any], wanted: Collection[str]) -> Counter[str]:
    """How many wanted names there are after each prefix, such as "" and "model."."""
    matches = Counter[str]()
    for name in map(str, names):
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        matches.update(name[:start] for start in starts if name[start:] in wanted)
    return matches


def _without_prefix(state: Mapping[str, Any], wanted: Collection[str], path: Path) -> Mapping[str, Any]:
    """The part of the state in which most names fit. A training module holds the model beside its losses."""
    matches = _matches_by_prefix(state, wanted)
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    if not best or "" in best:
        return state
    usual = [prefix for prefix in best if prefix.removesuffix(".") in _USUAL_KEYS]
    prefix, *rivals = usual or best
    if rivals:
        raise bad_input(
            f"Several parts of {path} may be the model: {some_of([f'{p}*' for p in best])}", _CHOOSE
        )
    if others := [name for name in map(str, state) if not name.startswith(prefix)]:
        _say_taken(path, f"{prefix}*", some_of(others), _CHOOSE if len(best) > 1 else "")
    return _stripped(state, prefix)


def _stripped(state: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    return {
        str(name).removeprefix(prefix): value for name, value in state.items() if str(name).startswith(prefix)
    }


def _say_taken(path: Path, taken: str, left: str, remedy: str) -> None:
    warn(Problem(f"Took {taken} from {path}, and left out {left}.", None, remedy, WarningKind.OMITTED))

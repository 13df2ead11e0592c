"""The pairs of a model type and a task, in the order in which they are worth trying."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES

from fx2onnx.integrations.transformers.tasks import CODES, FEATURES, SENTENCES, TASKS, Task

# Sentence embeddings are features, pooled by modules that do not depend on the model's type.
CENSUS_TASKS = {task.name: task for task in TASKS if task is not SENTENCES}
# A type that can do one of these is mostly used for it, though it has a head that comes earlier in `TASKS`.
_MAIN_TASKS = (
    *(
        "audio-text-to-text",
        "speech-to-text",
        "image-text-to-text",
        "image-to-text",
        "text2text-generation",
        "fill-mask",
    ),
    *("zero-shot-image-classification", "mask-generation"),
)


class Case(NamedTuple):
    kind: str  # the model type
    task: str

    def __str__(self) -> str:
        return f"{self.kind}:{self.task}"


def all_kinds() -> list[str]:
    return sorted(CONFIG_MAPPING_NAMES, key=str.lower)


def whole_of(kind: str) -> str | None:
    """The type that this one is a part or another name of, as `clip` for `clip_text_model`."""
    module = model_type_to_module_name(kind)
    return None if module == kind.replace("-", "_") else module


def cases_of(kind: str, pattern: re.Pattern[str] = re.compile("")) -> list[Case]:
    """The type under each task that it can do, its main task first. Only those whose names match."""
    cases = [Case(kind, task) for task in dict.fromkeys([*_MAIN_TASKS, *CENSUS_TASKS])]
    return [case for case in cases if pattern.search(str(case)) and _can_do(kind, CENSUS_TASKS[case.task])]


def in_order(cases_by_kind: Iterable[list[Case]]) -> list[Case]:
    """Each type once, then the further heads, taking the tasks in turn. So any prefix is a wide sample."""
    groups = [cases for cases in cases_by_kind if cases]
    further, turns = [case for cases in groups for case in cases[1:]], Counter[str]()

    def turn(case: Case) -> int:
        turns[case.task] += 1
        return turns[case.task]

    return sorted((cases[0] for cases in groups), key=_rank) + sorted(further, key=turn)


def _rank(case: Case) -> int:
    if case.task == FEATURES.name:
        return 5 if whole_of(case.kind) else 3
    text = {"text2text-generation": 2, "fill-mask": 2, "text-generation": 4}
    return 0 if case.task == "image-text-to-text" else text.get(case.task, 1)


def _can_do(kind: str, task: Task) -> bool:
    known = filter(None, (getattr(transformers, name, None) for name in task.auto_classes.split()))
    if not (auto_class := next((a for a in known if kind in a._model_mapping._model_mapping), None)):
        return False
    if task.fits is Task.fits:
        return True  # spares the import of the model's code
    if task is CODES and kind not in FEATURE_EXTRACTOR_MAPPING_NAMES:
        return False  # and of every model's, since no auto class lists all codecs
    try:
        found = auto_class._model_mapping[transformers.CONFIG_MAPPING[kind]]
        return any(map(task.fits, found if isinstance(found, tuple) else [found]))
    except ImportError:
        return True

"""What a loader takes and returns, and the parsing of `--arg`."""

import ast
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from fx2onnx.cli.loading.calibration import Normalization
from fx2onnx.cli.loading.problems import bad_input
from fx2onnx.core.errors import Problem, WarningKind
from fx2onnx.core.signature import Call, signature_of
from fx2onnx.core.warning import warn
from fx2onnx.serialization.checkpoint import Checkpoint


@dataclass(frozen=True)
class SourceRequest:
    """What a loader needs of the command's options."""

    name: str  # SOURCE without its prefix
    arguments: Call
    has_weights: bool  # --weights is given, so pretrained weights need not be downloaded
    key: str | None = None  # --weights-key
    allows_code: bool = False  # --allow-pickle


@dataclass(frozen=True)
class LoadedSource:
    """What a loader returns: a model, before `--weights`, `--dtype` and `--input` are applied."""

    model: Callable[..., Any]  # a module, its method or an ExportedProgram, except from the Hub
    signature: inspect.Signature
    example: Call | None = None  # for a source that knows its own input
    dynamic_shapes: Any = None  # of that example
    checkpoint: Checkpoint | None = None  # to stream, if the source left its model on the meta device
    normalization: Normalization | None = None  # of the images that it takes, if the source knows it
    # The calls for a quantization, from any files, if the source has a processor to make them.
    calibration_calls: Callable[[Any, Iterable[Any] | None], Iterable[Any] | None] | None = None

    @classmethod
    def of(cls, model: torch.nn.Module, example: Call | None = None, dynamic_shapes: Any = None) -> Self:
        """The source for a module, with the signature of its `forward`."""
        return cls(model, signature_of(model.forward), example, dynamic_shapes)


def require_no_arguments(request: SourceRequest, path: Path) -> None:
    """Raises if `--arg` is given for a saved model."""
    if request.arguments.args or request.arguments.kwargs:
        raise bad_input(f"{path} holds a model that is already built", "Drop --arg.")


def warn_of_random_weights(reason: str) -> None:
    """Warns that the model is untrained, and says why."""
    remedy = "Pass --weights FILE to load trained ones."
    warn(Problem(f"The weights are random: {reason}", None, remedy, WarningKind.WEIGHTS))


def call_of_literals(texts: list[str]) -> Call:
    """The call that `--arg` options spell."""
    args, kwargs = [], {}
    for text in texts:
        name, literal = split_name(text)
        if name is None:
            args.append(_argument(literal))
        elif name in kwargs:
            raise bad_input(f"--arg {name} is given twice", "Give it once.")
        else:
            kwargs[name] = _argument(literal)
    return Call(tuple(args), kwargs)


def split_name(text: str) -> tuple[str | None, str]:
    """The two sides of `name=value`, where the name is optional."""
    named = re.fullmatch(r"\s*([^\W\d]\w*)\s*=(.*)", text, re.DOTALL)
    return (named[1], named[2].strip()) if named else (None, text.strip())


def literal_of(text: str) -> Any:
    """The value of a Python literal, or of JSON's true, false and null. Raises ValueError for other text."""
    # As strings these would all be true, and quietly build another model.
    words = {"true": True, "false": False, "none": None, "null": None, "inf": torch.inf, "-inf": -torch.inf}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError) as error:
        raise ValueError(text) from error


def _argument(text: str) -> Any:
    try:
        return literal_of(text)
    except ValueError:
        if re.fullmatch(r"torch\.\w+", text) and isinstance(
            dtype := getattr(torch, text[6:], 0), torch.dtype
        ):
            return dtype
        if not re.search(r"""[\[\](){}'"]""", text):  # the shell has eaten the quotes of a string
            return text
    remedy = "Write a number, a string, True, False, None, or a list, tuple or dict of them."
    raise bad_input(f"--arg {text} is not a Python literal", remedy)

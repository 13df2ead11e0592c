"""A language model's encoder of images or sounds: where its features are, and a function that gives them."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fx2onnx.core.pytree import Path, flatten_one_level, leaves
from fx2onnx.integrations.transformers.media.interception import result_of
from fx2onnx.integrations.transformers.media.tiling import choosing_tiles_without_branches

# Some columns of the features' rows: their place in a result, or one row that serves every token.
Columns: TypeAlias = Path | Tensor

EMBEDDINGS: Path = ("pooler_output",)
_KEEPING_ALL_IN_ORDER = ("split", "unbind", "reshape", "view", "flatten", "squeeze", "unsqueeze")


def features_method(model: Any, medium: str) -> Any:
    """The `get_image_features` or `get_audio_features` of the model or of its body, or None."""
    methods = filter(
        None, (getattr(owner, f"get_{medium}_features", None) for owner in (model, model.base_model))
    )
    # The outer one may only pass some arguments on, and so not name them.
    return max(methods, key=lambda method: len(_named_parameters(method)), default=None)


def _named_parameters(function: Callable[..., Any]) -> set[str]:
    return inspect.signature(function).parameters.keys() - {"args", "kwargs"}


@dataclass(frozen=True)
class Encoder:
    """Gives a row for each token of some images or sounds, in order."""

    medium: str
    module: str | None  # whose result holds the columns, if not that of the `features_method`
    columns: Sequence[Columns]

    def __call__(self, model: Any, /, **media: Tensor) -> dict[str, Tensor]:
        run = partial(features_method(model, self.medium), **media, return_dict=True)
        with choosing_tiles_without_branches(model):
            result = run() if self.module is None else result_of(model.get_submodule(self.module), run)
        return {f"{self.medium}_features": _side_by_side(self.columns, partial(_at, result))}

    def rows(self, model: Any, media: Mapping[str, Tensor]) -> Tensor:
        """The features themselves."""
        (features,) = self(model, **media).values()
        return features


class ObservedFeatures:
    """What the `features_method` gives for an example, and which modules it has it from."""

    def __init__(self, model: Any, medium: str, media: Mapping[str, Tensor]) -> None:
        self._medium = medium
        self._results: list[tuple[str, list[tuple[Path, Any]]]] = []
        with ExitStack() as hooks, _Pieces() as self._pieces:
            for name, module in model.named_modules():
                if name.count(".") < 2:  # the results of all layers would fill the memory
                    hooks.enter_context(module.register_forward_hook(partial(self._note, name)))
            self._places = dict(_tensor_lists(features_method(model, medium)(**media, return_dict=True)))
        self.tokens = len(_rows(self._places[EMBEDDINGS]))

    def rows_of(self, columns: Sequence[Columns]) -> Tensor:
        """What the encoder of these columns gives for the example."""
        return _side_by_side(columns, self._places.__getitem__)

    def find(self, rows: Tensor) -> Columns | None:
        """Where the encoder can get these columns of the example's tokens, if it can."""
        for place, pieces in self._places.items():
            is_alike = all(piece.ndim > 1 and piece.shape[-1] == rows.shape[1] for piece in pieces)
            if is_alike and torch.equal(_rows(pieces).to(rows.dtype), rows):
                return place
        return rows[:1].clone() if len(rows) > 1 and (rows == rows[0]).all() else None

    def encoder(self, columns: Sequence[Columns]) -> Encoder:
        """The encoder of these columns. It ends at a module whose result holds them all, if there is one.

        Most models go on to split that result into a list with an item for each image, and join the list
        again to use it. A graph is simpler without it, and runs in runtimes that have no sequences.
        """
        calls = Counter(name for name, _ in self._results)
        for name, tensors in reversed(self._results):
            found = [x if isinstance(x, Tensor) else self._whole_among(tensors, x) for x in columns]
            held = [x for x in found if x is not None]
            if calls[name] == 1 and len(held) == len(columns):
                return Encoder(self._medium, name, held)
        return Encoder(self._medium, None, columns)

    def _note(self, name: str, module: nn.Module, args: Any, result: Any) -> None:
        # Flattened now, as the model may put a list of pieces in the place of a tensor.
        is_by_image = isinstance(result, list)  # and then the example's one item is not the whole
        self._results.append((name, [] if is_by_image else list(leaves(result))))

    def _whole_among(self, tensors: list[tuple[Path, Any]], place: Path) -> Path | None:
        """The path of the tensor that the pieces at this place add up to."""
        pieces = self._places[place]
        wholes = set(map(self._pieces.whole_of, pieces))
        for path, tensor in tensors:
            is_source = isinstance(tensor, Tensor) and wholes == {self._pieces.whole_of(tensor)}
            if is_source and torch.equal(_rows(tensor), _rows(pieces)):
                return path
        return None


def _side_by_side(columns: Sequence[Columns], at: Callable[[Path], Any]) -> Tensor:
    first, *others = (x if isinstance(x, Tensor) else _rows(at(x)) for x in columns)
    rest = [x.expand(first.shape[0], -1).to(first.dtype) for x in others]
    return torch.cat([first, *rest], 1) if rest else first


def _rows(features: Any) -> Tensor:
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    # A list whose length varies can be joined as it is, but not gone through.
    return torch.cat(features if features[0].ndim == 2 else [piece.flatten(0, -2) for piece in features])


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = flatten_one_level(value).items[key]  # type: ignore[union-attr]
    return value


def _tensor_lists(value: Any, path: Path = ()) -> Iterator[tuple[Path, Sequence[Tensor]]]:
    """Each list of tensors within the value, and after it each tensor as a list of one."""
    if isinstance(value, Tensor):
        yield path, [value]
    elif (container := flatten_one_level(value)) is not None:
        if isinstance(value, (list, tuple)) and value and all(isinstance(item, Tensor) for item in value):
            yield path, value
        for key, item in container.items.items():
            yield from _tensor_lists(item, (*path, key))


class _Pieces(TorchFunctionMode):
    """Notes which tensors were made from another only by splitting and reshaping it."""

    def __init__(self) -> None:
        super().__init__()
        self._wholes = WeakIdKeyDictionary()

    def whole_of(self, tensor: Tensor) -> object:
        """A token that is the same for all pieces of one tensor."""
        return self._wholes.setdefault(tensor, object())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in _KEEPING_ALL_IN_ORDER and args:
            for piece in [result] if isinstance(result, Tensor) else result:
                self._wholes[piece] = self.whole_of(args[0])
        return result

"""The proxy for a function or module that is chosen at run time."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fx2onnx.capture.autograph.paths.exceptions import proxy_class
from fx2onnx.capture.autograph.paths.paths import Escalate
from fx2onnx.capture.environment.locations import is_ours

_OTHER_USES = (
    "eq ne hash bool len iter getitem setitem contains repr str format setattr delattr enter reduce_ex"
)


@proxy_class
class Chosen:
    """A proxy for one of several functions or modules, which can only be called.

    Any other use could tell the proxy from the real object, so it restarts the trace with the paths kept
    apart.
    """

    is_model_state = True

    def __init__(
        self, options: Sequence[Any], index: Any, call: Callable[..., Any], escalate: Escalate
    ) -> None:
        _state(self).update(options=options, index=index, call=call, escalate=escalate)

    @staticmethod
    def parts(value: Any) -> tuple[Sequence[Any], Any]:
        """The options and the index of a `Chosen`, or of any other value as its own only option."""
        return (_state(value)["options"], _state(value)["index"]) if type(value) is Chosen else ([value], 0)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _state(self)["call"](args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        if is_ours(sys._getframe(1).f_code.co_filename):
            return object.__getattribute__(self, name)
        return observe(self)


def observe(proxy: Chosen, *_: Any) -> NoReturn:
    """Escalates the merge that made the proxy, which is being used other than by a call."""
    _state(proxy)["escalate"]("a function or module is one of several")
    raise AssertionError("unreachable")


def _state(proxy: Chosen) -> dict[str, Any]:
    return object.__getattribute__(proxy, "__dict__")


for _name in _OTHER_USES.split():
    setattr(Chosen, f"__{_name}__", observe)

"""Computes traced values that follow from weights and literals alone, when Python needs to see one."""

from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

_MOST_ELEMENTS_KEPT = 4096


def is_constant(node: fx.Node) -> bool:
    """Whether the node's value follows from weights and literals alone."""
    return node.meta.get("constant", False)


def value_of(node: fx.Node) -> Any:
    """The real value of a constant node. The weights that it comes from are marked as baked in."""
    values: dict[fx.Node, Any] = {}
    waiting = [node]
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        while waiting:
            last = waiting[-1]
            if "value" in last.meta:
                values[last] = last.meta["value"]
            elif last.op == "get_attr":
                last.meta["weight"].is_baked_in = True
                values[last] = last.meta["weight"].tensor.detach().cpu()
            elif missing := [source for source in last.all_input_nodes if source not in values]:
                waiting += missing
                continue
            elif last not in values:
                args, kwargs = fx.map_arg((last.args, last.kwargs), values.__getitem__)
                value = values[last] = last.target(*args, **kwargs)  # type: ignore[operator]
                if isinstance(value, torch.Tensor) and value.numel() <= _MOST_ELEMENTS_KEPT:
                    last.meta["value"] = value
            waiting.pop()
    return values[node]

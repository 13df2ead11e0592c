"""Finds the line that a node of a TorchScript graph was scripted or traced from."""

import re
from typing import Any

from fx2onnx.capture.environment.locations import Origin

# A scripted node has one place, and a traced one its whole stack, innermost first.
_PLACES = re.compile(r'^ *File "(.+)", line (\d+)$|^(.+)\((\d+)\): \S+$', re.MULTILINE)
# An archive names the files of the machine that wrote it.
_IN_TORCH = re.compile(r"/torch/(nn/|ao/|jit/|autograd/|_\w+|functional\.py)")


def origin_of(node: Any, call_site: Any) -> Origin | None:
    """The user's line for a node, or else torch's. `call_site` is the latest call, which may be inlined."""
    own = _origins_of(node)
    candidates = [*own, *(_origins_of(call_site) if call_site is not None else ())]
    return next((origin for origin in candidates if origin.is_users), own[0] if own else None)


def _origins_of(node: Any) -> list[Origin]:
    found = []
    for match in _PLACES.finditer(node.sourceRange().partition("\nSerialized ")[0]):
        path = (match[1] or match[3]).replace("\\", "/")
        if path.endswith(".py"):
            found.append(Origin(path, int(match[2] or match[4]), not _IN_TORCH.search(path)))
    return found

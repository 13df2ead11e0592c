"""Lets a trace that must restart run on for a while, so that it finds more functions to rewrite."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from fx2onnx.capture.autograph.paths.fallbacks import Sites
from fx2onnx.capture.environment.signals import Restart, Signal
from fx2onnx.capture.tracer.tracer import Tracer

_LEAST_STEPS = 200


class Scout:
    """The rest of a trace after its first rewrite, where guards have guessed values.

    Only the rewrites are kept of it. It ends once it has gone as far again as its latest find, so it costs
    no more than the restart that it may save.
    """

    def __init__(self, tracer: Tracer, sites: Sites) -> None:
        self._tracer, self._sites = tracer, sites
        self._learnt: dict[str, object] = {}
        self._found: list[str] = []
        self._steps_left = 0

    @property
    def is_out(self) -> bool:
        """Whether the trace is only scouting."""
        return bool(self._found)

    def note_rewrite(self, name: str, goes_on: bool = True) -> None:
        """Starts scouting, or goes on for longer, since this function has been rewritten."""
        if not self._found:
            self._learnt = copy.deepcopy(vars(self._sites))
        self._found.append(name)
        self._steps_left = self._tracer.operator_count + _LEAST_STEPS if goes_on else 0

    def step(self) -> None:
        """Counts an operator or a guard, and restarts if scouting has found nothing for too long."""
        if self._found:
            self._steps_left -= 1
            if self._steps_left < 0:
                raise self.restart()

    @contextmanager
    def restarting(self) -> Iterator[None]:
        """Ends the block in a restart if it has scouted, whatever else came of it."""
        try:
            yield
        except (Exception, Signal):
            if not self._found:
                raise
        if self._found:
            vars(self._sites).update(self._learnt)
            raise self.restart()

    def restart(self) -> Restart:
        """The restart that the rewrites call for."""
        verb = "needs" if len(self._found) == 1 else "need"
        return Restart(f"rewrote {', '.join(self._found)}, which {verb} the value of a symbol")

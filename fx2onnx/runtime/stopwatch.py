"""Measures work in a way that depends little on the machine's load and its number of cores."""

import time


class Stopwatch:
    """Measures the time since its construction."""

    def __init__(self) -> None:
        self._wall, self._processor = time.monotonic(), time.process_time()

    @property
    def seconds(self) -> float:
        """The lesser of wall time, which a busy machine inflates, and processor time, which threads do."""
        return min(time.monotonic() - self._wall, time.process_time() - self._processor)

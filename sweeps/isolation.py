"""Judges each case in a process of its own, so that a crash or a hang costs only that case."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any

from fx2onnx.errors import brief
from sweeps.outcomes import Outcome, Verdict

_SECONDS_ALLOWED = 300


def judge_in_forks(judge: Callable[[Any], Outcome], cases: Iterable[Any], jobs: int) -> Iterator[Outcome]:
    """Yields the outcomes as they come. Forking spares each process the imports."""
    context, waiting = multiprocessing.get_context("fork"), iter(cases)
    running: dict[Any, tuple[Any, Any]] = {}
    while True:
        for case in islice(waiting, jobs - len(running)):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(judge, case, sender), daemon=True)
            process.start()
            sender.close()
            running[receiver] = case, process
        if not running:
            return
        for receiver in wait(list(running)):
            yield _collect(receiver, *running.pop(receiver))


def _work(judge: Callable[[Any], Outcome], case: Any, sender: Connection) -> None:
    signal.alarm(_SECONDS_ALLOWED)
    for stream in (1, 2):  # the runtime logs from C++
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        sender.send(judge(case))
    except Exception as error:
        sender.send(Outcome(case, Verdict.BROKEN, brief(f"the sweep itself failed: {error!r}")))


def _collect(receiver: Any, case: Any, process: Any) -> Outcome:
    with receiver:
        process.join()  # an outcome is small enough to wait in the pipe
        try:
            return receiver.recv()
        except EOFError:
            is_late = process.exitcode == -signal.SIGALRM
            return Outcome(case, Verdict.BROKEN, "timed out" if is_late else f"exit code {process.exitcode}")

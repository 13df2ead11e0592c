"""Judges cases in forked processes, so that a crash or a hang costs only the case that caused it."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from fx2onnx.core.errors import brief
from sweeps.outcomes import Outcome, Verdict

SECONDS_ALLOWED = 300


class Worker:
    """Judges one case at a time in a fork, which is replaced if it dies and after `cases_per_fork` cases."""

    def __init__(self, judge: Callable[[Any], Outcome], cases_per_fork: int, seconds: int) -> None:
        self._judge, self._cases_per_fork, self._seconds = judge, cases_per_fork, seconds
        self._process: Any = None

    def start(self, case: Any) -> None:
        if self._process is None:
            context = multiprocessing.get_context("fork")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=self._work, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
            self._cases_left = self._cases_per_fork
        self._case = case
        self._cases_left -= 1
        self._connection.send(case)

    def fileno(self) -> int:
        """The descriptor that is readable once the outcome is ready."""
        return self._connection.fileno()

    def outcome(self) -> Outcome:
        """Waits for the outcome of the case last started."""
        try:
            outcome = self._connection.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            code, self._cases_left = self._process.exitcode, 0
            detail = "timed out" if code == -signal.SIGALRM else f"exit code {code}"
            outcome = Outcome(self._case, Verdict.BROKEN, detail)
        if not self._cases_left:
            self.close()
        return outcome

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._process = None

    def _work(self, connection: Connection) -> None:
        self._connection.close()  # so that the parent's death ends the wait below
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        for stream in (1, 2):  # the runtime logs from C++
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        while True:
            case = connection.recv()
            signal.alarm(self._seconds)
            try:
                outcome = self._judge(case)
            except Exception as error:
                outcome = Outcome(case, Verdict.BROKEN, brief(f"the sweep itself failed: {error!r}"))
            signal.alarm(0)
            connection.send(outcome)


def judge_in_forks(
    judge: Callable[[Any], Outcome],
    cases: Iterable[Any],
    jobs: int,
    cases_per_fork: int = 1,
    seconds: int = SECONDS_ALLOWED,
) -> Iterator[Outcome]:
    """Yields the outcomes as they come. Forking spares each process the imports."""
    workers = [Worker(judge, cases_per_fork, seconds) for _ in range(jobs)]
    waiting, busy = iter(cases), []
    try:
        while True:
            for worker, case in zip([worker for worker in workers if worker not in busy], waiting):
                worker.start(case)
                busy.append(worker)
            if not busy:
                return
            for worker in wait(busy):
                busy.remove(worker)
                yield worker.outcome()
    finally:
        for worker in workers:
            worker.close()

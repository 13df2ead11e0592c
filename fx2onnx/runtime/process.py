"""Starts, talks to and reuses the processes of `worker.py`."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from typing import IO, Any

from fx2onnx.runtime import worker

_MOST_BYTES_OF_LAST_WORDS = 1 << 16
# What Rust prints after the message of a panic.
_BACKTRACE = re.compile(r"^(note: run with `RUST_BACKTRACE|stack backtrace:).*", re.MULTILINE | re.DOTALL)

# A process with no model, for each package. Starting one takes longer than checking a small model.
_idle: dict[str, "RuntimeProcess"] = {}
if hasattr(os, "register_at_fork"):  # parent and child must not talk to the same process
    os.register_at_fork(after_in_child=_idle.clear)


class RuntimeFault(Exception):
    """The runtime raised an error, or its process died. The message is the runtime's own."""


class RuntimeProcess:
    """A process that has imported a runtime. `version` is that runtime's."""

    def __init__(self, package: str) -> None:
        """Raises `RuntimeFault` if the package cannot be imported."""
        self.package, self.is_reused = package, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", worker.__file__, package],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self.stop = weakref.finalize(self, _stop, self._process, self._log, os.getpid())
        self.version: str = self._exchange(None)

    @classmethod
    def of(cls, package: str) -> "RuntimeProcess":
        """The idle process for the package, or a new one."""
        process = _idle.pop(package, None)
        return process if process is not None and process.is_alive else cls(package)

    @property
    def is_alive(self) -> bool:
        """Whether the process can take a request."""
        return self.stop.alive and self._process.poll() is None

    def ask(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """What a method of the runtime returns. Raises `RuntimeFault`, or TimeoutError after `seconds`."""
        return self._exchange((method, arguments, seconds))

    def release(self) -> None:
        """Frees the model, and keeps the process for the next."""
        if self.is_alive:
            with suppress(RuntimeFault):
                self.ask("unload")
                self.is_reused = True
                _idle[self.package] = self

    def _exchange(self, request: Any) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        log_start = self._log.seek(0, os.SEEK_END) if request else 0
        try:
            if request:
                pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
                self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death(log_start) from None
        except BaseException:  # the reply would be taken for that of the next request
            self.stop()
            raise
        if error is not None:
            raise RuntimeFault(error)
        return result

    def _death(self, log_start: int) -> Exception:
        """Why the process has ended, with what it last printed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=60)
        self._log.seek(max(log_start, self._log.seek(0, os.SEEK_END) - _MOST_BYTES_OF_LAST_WORDS))
        status, last_words = self._process.returncode, self._log.read().decode(errors="replace")
        self.stop()
        if status == worker.TIMED_OUT:
            return TimeoutError()
        how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        return RuntimeFault(f"Its process died ({how}).\n{_BACKTRACE.sub('', last_words).strip()}")


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a fork only closes its copies of the streams
        process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout, log):
        with suppress(OSError):
            assert stream is not None
            stream.close()

"""The process in which OpenVINO or tract runs, so that an abort or a panic there ends nothing else.

This file is run as a script, with the runtime's package as its argument. It imports neither torch nor
fx2onnx, so it starts at once. Requests and replies are pickled on the standard streams:

    ("load", (path, threads), seconds)  ->  (None, error)
    ("run", (arrays by name,), seconds) ->  (arrays, error)
    ("unload", (), seconds)             ->  (None, error)

The first reply comes unasked, and holds the runtime's version.
"""

import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

TIMED_OUT = 124  # the exit status once a request has taken more than its seconds

_SECONDS_BETWEEN_LOOKS = 0.05


class OpenVino:
    """OpenVINO's CPU device, computing in float32 where it would choose 16 bits on some processors."""

    def __init__(self) -> None:
        # Its converter reports each import to Intel. OpenVINO does without both if they cannot be imported.
        sys.modules.update(dict.fromkeys(("openvino.tools", "openvino_telemetry")))  # type: ignore[arg-type]
        import openvino

        self._openvino, self._core = openvino, openvino.Core()
        self.version = openvino.get_version().partition("-")[0]

    def load(self, path: str, threads: int) -> None:
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        self._model = self._core.compile_model(path, "CPU", settings)

    def run(self, arrays: dict[str, Any]) -> list[Any]:
        # A request that has failed may be unfit for another call.
        request = self._model.create_infer_request()
        for port in self._model.inputs:  # it drops some unused inputs, and gives some others several names
            request.set_tensor(port, self._tensor(arrays[min(port.names & arrays.keys())]))
        request.infer(share_outputs=True)
        return [self._array(tensor) for tensor in request.output_tensors]

    def unload(self) -> None:
        self._model = None

    def _tensor(self, array: Any) -> Any:
        openvino = self._openvino
        if array.dtype.name != "bfloat16":
            return openvino.Tensor(array)
        tensor = openvino.Tensor(openvino.Type.bf16, array.shape)
        tensor.data.view("uint16")[...] = array.view("uint16")
        return tensor

    def _array(self, tensor: Any) -> Any:
        if tensor.element_type != self._openvino.Type.bf16:
            return tensor.data.copy()
        from ml_dtypes import bfloat16

        return tensor.data.view(bfloat16).copy()


class Tract:
    """tract's CPU runtime, with the sizes left as symbolic as the file declares them."""

    def __init__(self) -> None:
        import tract

        self._tract, self.version = tract, tract.version()

    def load(self, path: str, threads: int) -> None:
        self._model = self._tract.onnx().load(path).into_model().into_runnable()

    def run(self, arrays: dict[str, Any]) -> list[Any]:
        return [tensor.to_numpy() for tensor in self._model.run(list(arrays.values()))]

    def unload(self) -> None:
        self._model = None


_RUNTIMES: dict[str, Callable[[], OpenVino | Tract]] = {"openvino": OpenVino, "tract": Tract}


def serve(package: str) -> None:
    """Answers requests until the parent closes the pipe, or dies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the runtime prints must not get among the replies
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort must leave no file in the user's folder

    def reply(result: Any, error: str | None = None) -> None:
        pickle.dump((result, error), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    runtime = _RUNTIMES[package]()
    reply(runtime.version)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        method, arguments, seconds = requests.get()
        try:
            with _exiting_after(seconds):
                result = getattr(runtime, method)(*arguments)
        except Exception as error:
            reply(None, str(error) or type(error).__name__)
        else:
            reply(result)


def _listen(requests: "queue.SimpleQueue[Any]") -> None:
    """Reads requests in a thread, so that the pipe's end also stops a runtime that hangs."""
    try:
        with suppress(EOFError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


@contextmanager
def _exiting_after(seconds: float | None) -> Iterator[None]:
    """Ends the process once the block has taken so long by the wall clock and by the processor's too."""
    has_ended, wall, processor = threading.Event(), time.monotonic(), time.process_time()

    def watch(most: float) -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            if min(time.monotonic() - wall, time.process_time() - processor) > most:
                os._exit(TIMED_OUT)

    if seconds is not None:
        threading.Thread(target=watch, args=(seconds,), daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


if __name__ == "__main__":
    serve(sys.argv[1])

"""Runs a model in a target's own runtime, OpenVINO or tract, on torch tensors."""

import importlib.util
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.core.errors import ExportError, Problem, brief
from fx2onnx.runtime.process import RuntimeFault, RuntimeProcess
from fx2onnx.runtime.session import RuntimeRejection, Session, as_arrays, from_numpy
from fx2onnx.serialization import save_model
from fx2onnx.targets import PORTABLE, target_of

# Past these, the runtime's optimiser is taken not to end.
_LEAST_SECONDS_TO_LOAD, _SECONDS_FOR_A_NODE, _SECONDS_FOR_A_BYTE = 20, 0.2, 2e-7
_MOST_BYTES_IN_A_REUSED_PROCESS = 64 << 20  # a process may not give a larger model's memory back
# Where in its own source a runtime raised or passed on an error.
_SOURCE_LINES = re.compile(
    r"(Exception from|Check '.*?' failed at) \S+:\d+:|FrontEnd API failed with \w+:|Caused by:|^ +\d+: "
    r"|thread .* panicked at \S+",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Runtime:
    """A runtime other than ONNX Runtime that has a Python package. An extra of ours has the same name."""

    name: str
    package: str

    @property
    def is_installed(self) -> bool:
        """Whether the package is there, without importing it. A mere folder or script does not count."""
        spec = importlib.util.find_spec(self.package)
        return bool(spec and spec.origin and spec.submodule_search_locations)


# By the name of the target that each is for.
RUNTIMES = {"openvino": Runtime("OpenVINO", "openvino"), "tract": Runtime("tract", "tract")}


def runtime_for(model: ir.Model) -> Runtime | None:
    """The runtime of the model's target, if that is not ONNX Runtime and can run the model here."""
    return None if why_not_in_target(model) else RUNTIMES.get(target_of(model).name)


def why_not_in_target(model: ir.Model) -> str:
    """Why the runtime of the model's target cannot be used here. Empty if it can, or is ONNX Runtime."""
    target = target_of(model)
    if target.runtime == PORTABLE.runtime:
        return ""
    if (runtime := RUNTIMES.get(target.name)) is None:
        return f"{target.runtime} was not run; the graph is held to the operators that it lists"
    if not runtime.is_installed:
        return f"{runtime.name} was not run, since it is missing: pip install 'fx2onnx[{runtime.package}]'"
    if custom := next((node for node in model.graph.all_nodes() if node.domain), None):
        return (
            f"{runtime.name} was not run, since it needs an extension for {custom.domain}::{custom.op_type}"
        )
    return ""


def deployed_session(model: ir.Model) -> "Session | TargetSession":
    """A session in the runtime of the model's target, or else in ONNX Runtime."""
    runtime = runtime_for(model)
    return Session(model) if runtime is None else TargetSession(model, runtime)


class RuntimeUnavailable(ExportError):
    """The runtime's package is missing, or fails when it is imported."""


class TargetRejection(RuntimeRejection):
    """A target's runtime cannot load the graph, or fails on a call."""

    details = ""  # all that it said
    reason = ""  # the same, without places in its own source


class TargetSession:
    """A model loaded in OpenVINO or tract, which is called like a `Session`.

    The runtime has a process of its own. If a call ends that process, the next call starts another.
    """

    def __init__(self, model: ir.Model, runtime: Runtime) -> None:
        """Raises `RuntimeUnavailable`, or `TargetRejection` if the runtime cannot load the model."""
        self._runtime = runtime
        self._process = self._start(reuses=True)
        self.description = f"{runtime.name} {self._process.version}"
        self._inputs = {str(x.name): x for x in model.graph.inputs if not x.is_initializer()}
        tensors = (value.const_value for value in model.graph.initializers.values())
        self._bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        self._nodes = sum(1 for _ in model.graph.all_nodes())
        folder = tempfile.mkdtemp(prefix="fx2onnx-")
        self._remove_folder = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path = os.path.join(folder, "model.onnx")
        try:
            save_model(model, self._path)
            self._load()
        except BaseException:
            self.close()
            raise

    def run(self, feeds: Mapping[str, Any], seconds: float | None = None) -> list[Any]:
        """The outputs for feeds by input name. Raises `TargetRejection`, or TimeoutError after `seconds`."""
        arrays = as_arrays(feeds, self._inputs)
        if unfed := [name for name in self._inputs if isinstance(arrays.get(name, []), list)]:
            raise self._rejection("rejects the call", f"It takes only tensors, and {unfed[0]} is not one.")
        if not self._process.is_alive:
            self._process = self._start(reuses=False)
            self._load()
        try:
            results = self._process.ask("run", {name: arrays[name] for name in self._inputs}, seconds=seconds)
        except RuntimeFault as fault:
            if self._may_be_innocent():
                return self.run(feeds, seconds)
            raise self._rejection("rejects the call", str(fault)) from None
        return [from_numpy(result) for result in results]

    def close(self) -> None:
        """Frees the model, and removes its temporary file."""
        if not self._remove_folder.alive:  # the process may be another session's by now
            return
        if self._bytes <= _MOST_BYTES_IN_A_REUSED_PROCESS:
            self._process.release()
        else:
            self._process.stop()
        self._remove_folder()

    def _start(self, *, reuses: bool) -> RuntimeProcess:
        name, package = self._runtime.name, self._runtime.package
        remedy = f"Install a release that works, with pip install -U 'fx2onnx[{package}]'."
        if not self._runtime.is_installed:
            raise RuntimeUnavailable.of(Problem(f"{name} is not installed", None, remedy))
        try:
            return RuntimeProcess.of(package) if reuses else RuntimeProcess(package)
        except (RuntimeFault, OSError) as fault:
            what = f"{name} does not start: {str(fault).strip().splitlines()[-1]}"
            raise RuntimeUnavailable.of(Problem(what, None, remedy)) from None

    def _load(self) -> None:
        most = _LEAST_SECONDS_TO_LOAD + _SECONDS_FOR_A_NODE * self._nodes + _SECONDS_FOR_A_BYTE * self._bytes
        try:
            self._process.ask("load", self._path, torch.get_num_threads(), seconds=most)
        except TimeoutError:
            raise self._rejection("cannot load the graph", f"It is not done after {most:.0f} s.") from None
        except RuntimeFault as fault:
            if not self._may_be_innocent():
                raise self._rejection("cannot load the graph", str(fault)) from None
            self._process = self._start(reuses=False)
            self._load()

    def _may_be_innocent(self) -> bool:
        """Whether the process has died, and an earlier model may have corrupted its memory."""
        return self._process.is_reused and not self._process.is_alive

    def _rejection(self, what: str, details: str) -> TargetRejection:
        reason = brief(_SOURCE_LINES.sub(" ", details))
        error = TargetRejection(brief(f"{self.description} {what}: {reason}"))
        error.details, error.reason = details, reason
        return error

"""Writes a script that shows a fault, with the few nodes and the values that it takes."""

import os
import textwrap
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from fx2onnx.core.errors import InputError, Problem
from fx2onnx.runtime.probe import ExtractedSubgraph
from fx2onnx.runtime.target_session import Runtime
from fx2onnx.serialization import check_destination, save_model
from fx2onnx.serialization.atomic import replacing
from fx2onnx.verification.compare.comparison import Tolerance, tensors_of
from fx2onnx.verification.diagnosis.records import Evidence, Finding, Mismatch

_MOST_NODES_LISTED = 30
_SCRIPT = """
from pathlib import Path

import numpy as np

graph = Path(__file__).with_suffix(".graph.onnx")
data = np.load(Path(__file__).with_suffix(".data.npz"))
{run}
assert np.shape(actual) == data["expected"].shape, (np.shape(actual), data["expected"].shape)
np.testing.assert_allclose(actual, data["expected"], rtol={rtol:.3g}, atol={atol:.3g})
print("The result is as expected.")
"""
_IN_ONNX_RUNTIME = """
import onnxruntime as ort

settings = ort.SessionOptions()
settings.graph_optimization_level = ort.GraphOptimizationLevel.{level}
session = ort.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
(actual,) = session.run(None, {{x.name: data[x.name] for x in session.get_inputs()}})
"""
_IN_PACKAGE = {
    "openvino": """
import sys

sys.modules["openvino_telemetry"] = None  # so that the import is not reported to Intel
import openvino

model = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
(actual,) = model({x: data[min(x.names & set(data))] for x in model.inputs}).to_tuple()
""",
    "tract": """
import tract

model = tract.onnx().load(graph).into_model().into_runnable()
actual = model.run([data[name] for name in data if name != "expected"])[0].to_numpy()
""",
}


def files_of(script: str | os.PathLike[str]) -> list[Path]:
    """The paths of a reproducer's script, graph and data."""
    path = Path(script).expanduser()
    return [path, path.with_suffix(".graph.onnx"), path.with_suffix(".data.npz")]


def check_script_path(script: str | os.PathLike[str]) -> None:
    """Raises unless a reproducer can be written at this path."""
    if not isinstance(script, str | os.PathLike) or Path(script).suffix != ".py":
        raise InputError(
            f"The reproducer is a Python script, so it cannot be {script!r}. End its name in .py."
        )
    for path in files_of(script):
        check_destination(path)


def save_reproducer(
    script: str | os.PathLike[str], finding: Finding, mismatch: Mismatch, runtime: Runtime | None = None
) -> Problem:
    """Writes the reproducer, for `runtime` or else ONNX Runtime, and returns what to tell the user.

    A failure to write is reported and not raised, so that it cannot hide the mismatch.
    """
    try:
        _write(files_of(script), finding, finding.evidence() or _whole_graph(mismatch), runtime)
    except Exception as error:
        return Problem(f"No reproducer was written: {type(error).__name__}: {error}", None, "")
    return Problem(f"To reproduce it, run: python {script}", None, "")


def _whole_graph(mismatch: Mismatch) -> Evidence:
    tested, test_call, index = mismatch.tested, mismatch.test_call, mismatch.outputs[0]
    value = tested.outputs[index]
    rtol = mismatch.strictness.tolerance_for(tested.error_budgets[value]).rtol
    return Evidence(
        tested.model, tested.given(test_call.feeds), value, test_call.reference.outputs[index], rtol
    )


def _write(paths: list[Path], finding: Finding, evidence: Evidence, runtime: Runtime | None) -> None:
    extracted = ExtractedSubgraph(evidence.model, evidence.known, [evidence.value])
    _widen_ports(extracted.model.graph)
    arrays = {name: _array(evidence.known[value], value) for name, value in extracted.inputs.items()}
    expected = _array(evidence.expected, evidence.value)

    level = "ORT_ENABLE_ALL" if finding.diagnosis.cause == "runtime" else "ORT_DISABLE_ALL"
    run = _IN_PACKAGE[runtime.package] if runtime else _IN_ONNX_RUNTIME.format(level=level)
    atol = Tolerance(evidence.rtol).atol_for(torch.from_numpy(expected))
    code = _SCRIPT.format(run=run, rtol=evidence.rtol, atol=atol)
    with replacing(paths) as (script, graph, data):
        script.write((_heading(finding, evidence, extracted.model.graph) + code).encode())
        save_model(extracted.model, graph)
        np.savez(data, allow_pickle=False, expected=expected, **arrays)


def _heading(finding: Finding, evidence: Evidence, graph: ir.Graph) -> str:
    lines = [line for problem in finding.problems() for line in problem.lines()]
    lines += ["", f"In PyTorch: {evidence.call}"] if evidence.call else []
    lines += ["", "In ONNX:", *(f"  {_listed(node)}" for node in graph[:_MOST_NODES_LISTED])]
    lines += ["  ..."] if len(graph) > _MOST_NODES_LISTED else []
    # Names come from the user's model, and must neither end a comment nor, on line 2, declare an encoding.
    printable = ("".join(c if c.isprintable() else "?" for c in line) for line in lines)
    wrapped = [part for line in printable for part in textwrap.wrap(line, 108) or [""]]
    opening = ["Reproduces a difference between an ONNX graph and PyTorch, by failing.", ""]
    return "".join(f"# {line}".rstrip() + "\n" for line in [*opening, *wrapped])


def _listed(node: ir.Node) -> str:
    operands = [value.name or "" if value else "_" for value in node.inputs]
    operands += (f"{a.name}={a.value}" for a in node.attributes.values() if a.type != ir.AttributeType.GRAPH)
    return f"{', '.join(value.name or '_' for value in node.outputs)} = {node.op_type}({', '.join(operands)})"


def _array(content: object, value: ir.Value) -> np.ndarray:
    """The content as an array. Raises ValueError for a sequence or None, which .npz cannot hold."""
    if content is None or isinstance(content, list | tuple):
        raise ValueError("the fault involves a sequence or an absent input")
    (tensor,) = tensors_of(content)
    if isinstance(content, int | float) and value.dtype is not None:
        return tensor.numpy().astype(value.dtype.numpy())
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _widen_ports(graph: ir.Graph) -> None:
    """Makes bfloat16 inputs and the result float32, since NumPy has no bfloat16."""
    narrow, wide = ir.DataType.BFLOAT16, ir.DataType.FLOAT
    for value in [value for value in graph.inputs if value.dtype == narrow]:
        cast = ir.node("Cast", [value], {"to": narrow}, outputs=[ir.Value(name=f"{value.name}_narrow")])
        for user, index in value.uses():
            if user is not cast:
                user.replace_input_with(index, cast.outputs[0])
        value.type = ir.TensorType(wide)
        graph.insert_before(graph[0], cast)
    if (result := graph.outputs[0]).dtype == narrow:
        graph.outputs[0] = ir.Value(name="result", type=ir.TensorType(wide))
        graph.append(ir.node("Cast", [result], {"to": wide}, outputs=graph.outputs[:1]))

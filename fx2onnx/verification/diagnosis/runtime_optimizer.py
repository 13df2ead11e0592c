"""Finds what ONNX Runtime's optimiser got wrong, from the optimised graph that it saves at each level."""

import itertools
import os
import tempfile
from contextlib import suppress
from typing import Any

import onnx_ir as ir

from fx2onnx.runtime.session import CPU_PROVIDER, Session, import_onnxruntime, session_settings
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.diagnosis.divergence import first_divergence
from fx2onnx.verification.diagnosis.records import Diagnosis, Finding, Mismatch, location_of
from fx2onnx.verification.diagnosis.versions import Version

_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")


def diagnose_optimizer(mismatch: Mismatch) -> Finding:
    """The first optimisation level that breaks a graph which is right with the optimiser off."""
    good, feeds = Version.by_name(mismatch.tested), mismatch.test_call.feeds
    for safe, level in itertools.pairwise(_LEVELS):
        with tempfile.TemporaryDirectory(prefix="fx2onnx-", ignore_cleanup_errors=True) as folder:
            optimized = None
            with suppress(Exception):  # then the optimiser itself fails at this level
                optimized = _optimized(mismatch.tested, level, os.path.join(folder, "optimized.onnx"))
            if optimized and mismatch.test_call.accepts(optimized):
                continue
            divergence = optimized and first_divergence(good, Version.by_name(optimized), feeds)
        remedy = f"Set the session's graph_optimization_level to {safe}, and report it to ONNX Runtime."
        explanation = f"The cause is ONNX Runtime's optimiser, from {level} on. The graph itself is right"
        if (
            not divergence
            or not (ours := divergence.good.producer())
            or not (theirs := divergence.bad.producer())
        ):
            return Finding(Diagnosis("runtime", level), explanation, remedy)
        became = f", which it turns into {theirs.op_type}" if theirs.op_type != ours.op_type else ""
        diagnosis = Diagnosis("runtime", level, ours.op_type + became, location_of(ours))
        evidence = divergence.evidence(good, divergence.good, feeds)
        return Finding(diagnosis, explanation, remedy, divergence.difference, lambda: evidence)  # noqa: B023
    return Finding(
        Diagnosis("runtime"),
        "The cause is in how ONNX Runtime prepares the graph: with its optimiser off, the graph is right",
        f"Set the session's graph_optimization_level to {_LEVELS[0]}, and report it to ONNX Runtime.",
    )


def _optimized(tested: GraphUnderTest, level: str, path: str) -> GraphUnderTest:
    def start(model_path: str | bytes) -> Any:
        ort = import_onnxruntime()
        settings = session_settings()
        settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        settings.optimized_model_filepath = path
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        return ort.InferenceSession(model_path, settings, providers=[CPU_PROVIDER])

    Session(tested.model, start).close()
    model = ir.load(path)
    named = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    return GraphUnderTest(
        model,
        {name: named[value.name] for name, value in tested.inputs.items()},
        {index: named[value.name] for index, value in tested.outputs.items()},
    )

"""Finds what ONNX Runtime's own optimiser got wrong, by having it save what it made of the graph."""

import itertools
import os
import tempfile
from contextlib import suppress
from typing import Any

import onnx_ir as ir

from fx2onnx.runtime.session import CPU_PROVIDER, Session, import_onnxruntime, session_settings
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.diagnosis.divergence import first_parting
from fx2onnx.verification.diagnosis.records import Diagnosis, Finding, Mismatch, location_of
from fx2onnx.verification.diagnosis.versions import Version

_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")


def blame_the_optimizer(mismatch: Mismatch) -> Finding:
    """For a graph that is right when the optimiser is off."""
    good, feeds = Version.by_name(mismatch.subject), mismatch.trial.feeds
    for safe, level in itertools.pairwise(_LEVELS):
        with tempfile.TemporaryDirectory(prefix="fx2onnx-", ignore_cleanup_errors=True) as folder:
            optimized = None
            with suppress(Exception):  # then the optimiser itself fails at this level
                optimized = _optimized(mismatch.subject, level, os.path.join(folder, "optimized.onnx"))
            if optimized and mismatch.trial.accepts(optimized):
                continue
            parting = optimized and first_parting(good, Version.by_name(optimized), feeds)
        remedy = f"Set the session's graph_optimization_level to {safe}, and report it to ONNX Runtime."
        explanation = f"The cause is ONNX Runtime's optimiser, from {level} on. The graph itself is right"
        if not parting or not (ours := parting.good.producer()) or not (theirs := parting.bad.producer()):
            return Finding(Diagnosis("runtime", level), explanation, remedy)
        became = f", which it turns into {theirs.op_type}" if theirs.op_type != ours.op_type else ""
        diagnosis = Diagnosis("runtime", level, ours.op_type + became, location_of(ours))
        evidence = parting.evidence(good, parting.good, feeds)
        return Finding(diagnosis, explanation, remedy, parting.difference, lambda: evidence)  # noqa: B023
    return Finding(
        Diagnosis("runtime"),
        "The cause is in how ONNX Runtime prepares the graph: with its optimiser off, the graph is right",
        f"Set the session's graph_optimization_level to {_LEVELS[0]}, and report it to ONNX Runtime.",
    )


def _optimized(subject: GraphUnderTest, level: str, path: str) -> GraphUnderTest:
    def start(model_path: str | bytes) -> Any:
        ort = import_onnxruntime()
        settings = session_settings()
        settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        settings.optimized_model_filepath = path
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        return ort.InferenceSession(model_path, settings, providers=[CPU_PROVIDER])

    Session(subject.model, start).close()
    model = ir.load(path)
    named = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    return GraphUnderTest(
        model,
        {name: named[value.name] for name, value in subject.inputs.items()},
        {index: named[value.name] for index, value in subject.outputs.items()},
    )

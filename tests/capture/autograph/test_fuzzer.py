"""A seeded slice of the fuzzer over Python, and its verdicts on faults that are planted in the exporter."""

import os
import time
import warnings

import onnx
import pytest
import torch

import fx2onnx
from sweeps.isolation import judge_in_forks
from sweeps.outcomes import Outcome, Verdict
from sweeps.programs.__main__ import main
from sweeps.programs.eager import samples_of
from sweeps.programs.generator import Case, features
from sweeps.programs.judging import FAULTS, judge
from sweeps.programs.shrinking import Variant, as_test, shrink

SUBTRACTS_ON_ONE_PATH = Variant(
    0,
    """
SEEN = []

def model(x):
    a, parts = x[0] * 2, [x[0] + 1]
    for k in range(2):
        parts.append(a + k)
    if x.shape[0] == 5:
        a = a * 3 - x[-1]
    return a, parts[-1]
""",
)


@pytest.mark.parametrize("start", range(0, 150, 25))
@pytest.mark.sampled(1)
def test_random_programs_are_right_or_told_of(start):
    outcomes = [judge(Case(seed)) for seed in range(start, start + 25)]
    assert not [f"{o.verdict} {o.case}: {o.detail}" for o in outcomes if o.verdict in FAULTS]
    assert sum(o.verdict is Verdict.PASS for o in outcomes) >= len(outcomes) / 2


def test_programs_are_valid_repeatable_and_use_every_feature():
    cases = [Case(seed) for seed in range(600)]
    assert {name for case in cases for name in case.features} == features().keys() - {"core"}
    assert len({case.source for case in cases} | {case.source for case in cases}) == len(cases)
    runnable = [case for case in cases[:100] if samples_of(compile(case.source, "p", "exec"), case.seed)]
    assert len(runnable) >= 98


def test_samples_take_every_path_that_does_not_raise_and_start_from_fresh_state():
    source = """
calls = []
def model(x):
    calls.append(x)
    if len(x) == 2:
        raise ValueError
    if (x == 0).all():
        return 0, len(calls)
    return len(x), len(calls)
"""
    results = {sample.results for sample in samples_of(compile(source, "p", "exec"), 0)}
    assert results == {(path, 1) for path in (0, 1, 3, 4, 5, 6)}


def test_an_endless_program_has_no_samples():
    assert judge(Variant(0, "def model(x):\n    while True:\n        pass\n")).verdict is Verdict.NO_SAMPLES


def plant(monkeypatch, fault):
    """Has each export end by calling `fault` with the model and the ONNX model that is then written."""
    export = fx2onnx.export

    def faulty_export(model, args, file, **options):
        proto = export(model, args, **options).model_proto
        fault(model, proto)
        onnx.save(proto, file)

    monkeypatch.setattr(fx2onnx, "export", faulty_export)


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def add_for_subtract(model, proto):
    for node in nodes_of(proto.graph):
        node.op_type = "Add" if node.op_type == "Sub" else node.op_type


def warn_and_add(model, proto):
    warnings.warn("It adds.", fx2onnx.ExportWarning, stacklevel=1)
    add_for_subtract(model, proto)


def fix_the_length(model, proto):
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 5


def raising(error):
    def fault(model, proto):
        raise error

    return fault


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda model, proto: None, Verdict.PASS),
        (add_for_subtract, Verdict.WRONG),
        (lambda model, proto: proto.graph.output.pop(), Verdict.WRONG),
        (warn_and_add, Verdict.WARNED),
        (fix_the_length, Verdict.FAILS),
        (lambda model, proto: proto.graph.node.pop(0), Verdict.BROKEN),
        (raising(KeyError()), Verdict.BROKEN),
        (raising(fx2onnx.CaptureError("No.")), Verdict.REFUSED),
        (lambda model, proto: model.__globals__["SEEN"].append(torch.ones(1)), Verdict.LEAKS),
        (lambda model, proto: setattr(model, "__code__", model.__code__.replace()), Verdict.LEAKS),
    ],
)
def test_a_planted_fault_gets_its_verdict(fault, verdict, monkeypatch):
    plant(monkeypatch, fault)
    assert judge(SUBTRACTS_ON_ONE_PATH).verdict is verdict


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_planted_fault_shrinks_to_a_test_that_fails_only_with_it(monkeypatch):
    plant(monkeypatch, add_for_subtract)
    shrunk = shrink(judge(SUBTRACTS_ON_ONE_PATH), judge)
    assert shrunk.verdict is Verdict.WRONG
    assert len(shrunk.case.source.splitlines()) <= 5 and " - " in shrunk.case.source

    names = {"judge": judge, "Variant": Variant, "Verdict": Verdict}
    exec(as_test(shrunk), names)
    with pytest.raises(AssertionError, match="result 0"):
        names["test_program_0"]()
    monkeypatch.undo()
    names["test_program_0"]()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_serves_many_cases_and_is_replaced_after_a_hang():
    def sleep(seconds):
        time.sleep(seconds)
        return Outcome(seconds, Verdict.PASS, str(os.getpid()))

    first, second, hung, last = judge_in_forks(sleep, [0, 0, 30, 0], jobs=1, cases_per_fork=10, seconds=1)
    assert (hung.verdict, hung.detail) == (Verdict.BROKEN, "timed out")
    assert last.verdict is Verdict.PASS and first.detail == second.detail != last.detail


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_sweep_fails_on_a_fault_and_resumes_from_its_log(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(fx2onnx, "export", lambda *args, **options: {}["planted"])
    log = tmp_path / "log.jsonl"
    assert main(["--count", "2", "--log", str(log)]) == 1
    assert main(["--count", "3", "--log", str(log)]) == 1
    assert len(log.read_text().splitlines()) == 3
    assert "| Crashes or hangs | 3 | 100.0% |" in capsys.readouterr().out

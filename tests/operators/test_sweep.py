"""A slice of the OpInfo sweep, and the sweep's own rules."""

import os
import random
import tomllib
from fnmatch import fnmatchcase

import pytest
import torch

from fx2onnx.lowering import LOWERINGS, Lowering
from sweeps.isolation import judge_in_forks
from sweeps.operators import report
from sweeps.operators.__main__ import main
from sweeps.operators.cases import Case, Trial, all_cases
from sweeps.operators.expectations import Entry, Expectations
from sweeps.operators.judging import judge
from sweeps.outcomes import Outcome, Verdict

EXPECTED = Expectations.read()
SLICE = random.Random(0).sample([case for case in all_cases() if EXPECTED.is_swept(case)], 16)
FLIP = Case("flip", "float32", "dynamic")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("case", SLICE, ids=str)
@pytest.mark.sampled(4)
def test_slice(case):
    outcome = judge(case)
    assert EXPECTED.is_met_by(outcome), outcome


def test_every_expectation_names_an_operator():
    names = {case.operator for case in all_cases()}
    patterns = [pattern for entry in (*EXPECTED.left_out, *EXPECTED.failures) for pattern in entry.operators]
    assert [p for p in patterns if not any(fnmatchcase(name, p) for name in names)] == []


def test_later_inputs_have_other_values_and_sizes():
    example, fresh, smaller = (inputs[0] for inputs in Trial(FLIP, 6, 0).inputs)
    assert example.shape == fresh.shape != smaller.shape
    assert not torch.equal(example, fresh)


def test_random_samples_are_dropped():
    trial = Trial(Case("nn.functional.dropout", "float32", "static"), 100, 0)
    results = trial(trial.inputs[0])
    assert results
    assert all(torch.equal(y, x) or not y.any() for x, y in zip(trial.inputs[0], results))  # p is 0 or 1


def test_a_wrong_lowering_is_caught_and_cannot_be_excused(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.flip.default, Lowering(lambda g, x, dims: x))
    outcome = judge(FLIP)
    assert outcome.verdict is Verdict.WRONG
    assert not Expectations([], [Entry("known", ["flip"])]).is_met_by(outcome)


def test_a_listed_failure_must_fail():
    listed = Expectations([], [Entry("known", ["fl*"], sizes=["dynamic"])])
    assert listed.is_met_by(Outcome(FLIP, Verdict.REFUSED))
    assert not listed.is_met_by(Outcome(FLIP, Verdict.PASS))
    assert not listed.is_met_by(Outcome(Case("flip", "float32", "static"), Verdict.REFUSED))


def test_a_draft_covers_its_case_and_needs_a_reason():
    (draft,) = tomllib.loads(report.drafts([Outcome(FLIP, Verdict.REFUSED, "why")]))["failure"]
    with pytest.raises(ValueError, match="gives no reason"):
        Entry(**draft)
    assert list(filter(Entry(**draft | {"reason": "known"}).covers, all_cases())) == [FLIP]


def test_a_crash_costs_one_case():
    def crash_on_flip(case):
        return os._exit(3) if case == FLIP else Outcome(case, Verdict.PASS)

    other = Case("add", "int64", "static")
    outcomes = set(judge_in_forks(crash_on_flip, [FLIP, other], jobs=2))
    assert outcomes == {Outcome(FLIP, Verdict.BROKEN, "exit code 3"), Outcome(other, Verdict.PASS)}


def test_the_command_summarises_and_resumes(tmp_path, capsys):
    log, threads = tmp_path / "log.jsonl", torch.get_num_threads()
    for _ in range(2):
        assert main(["-k", "^flip$", "--dtype", "bool", "--sizes", "static", "--log", str(log)]) == 0
        assert "| bool | static | 1 | 1 | 0 | 0 | 0 | 100.0% |" in capsys.readouterr().out
    torch.set_num_threads(threads)
    assert len(log.read_text().splitlines()) == 1

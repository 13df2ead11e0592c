import json
import warnings

import pytest
import torch
from torch import nn

import fx2onnx
from fx2onnx.core.errors import Location, Problem, WarningKind
from fx2onnx.core.warning import WarningList, each_warning_once, expecting


def kinds_issued(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [warning.message.kind for warning in caught if warning.category is fx2onnx.ExportWarning]


def lossy():
    return nn.Conv1d(1, 1, 1).double(), (torch.ones(1, 1, 2).double(),)


def test_each_warning_is_issued_once_with_its_kind():
    def work():
        program = fx2onnx.export(*lossy(), optimize=False, verify=True)
        program.optimize()
        program.apply_weights({"bias": torch.zeros(1).double()})

    assert kinds_issued(work) == [WarningKind.TRAINING, WarningKind.PRECISION]


def test_exports_of_one_model_can_share_their_warnings():
    def work():
        with each_warning_once(), expecting(WarningKind.TRAINING):
            fx2onnx.export(*lossy())
            fx2onnx.export(*lossy())

    assert kinds_issued(work) == [WarningKind.PRECISION]


def test_layers_that_run_one_line_give_one_warning():
    problems = [Problem("a", Location(f"layer{n}", file="net.py", line=n // 2), "") for n in range(3)]
    (kept := WarningList()).add(*problems)
    assert list(kept) == [problems[0], problems[2]]


def test_explain_shows_warnings_and_issues_none():
    explanation = fx2onnx.explain(*lossy())
    assert "Precision is lost" in explanation.as_text()
    assert "[precision]" in explanation.as_text()
    assert json.loads(json.dumps(explanation.as_json()))["warning_kinds"] == ["training", "precision"]
    assert "Precision is lost" in explanation.as_html()


def test_a_warning_cannot_end_the_script_of_the_page():
    model = nn.Module()
    model.register_buffer("</script><b>", torch.zeros(1))
    page = fx2onnx.explain(lambda x: x + getattr(model, "</script><b>").add_(1), (torch.ones(1),)).as_html()
    assert "The result depends on" in page
    assert "</script><b>" not in page


def test_the_report_lists_the_warnings():
    with pytest.warns(fx2onnx.ExportWarning):
        program = fx2onnx.export(*lossy())
    assert [problem.kind for problem in program.verify().warnings] == ["training", "precision"]

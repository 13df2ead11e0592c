import json

from typer.testing import CliRunner

from fx2onnx.cli import app


def ops(*arguments):
    return CliRunner().invoke(app, ["ops", *arguments])


def test_says_how_each_operator_is_supported():
    listed = json.loads(ops("--json").stdout)
    assert listed["aten.permute"] == ["lowering"]
    assert listed["aten.take"] == ["composite"]
    assert listed["aten.index_put"] == listed["aten.index_put_"] == ["composite", "lowering"]
    assert listed["aten.rot90"] == ["decomposition"]
    assert listed["aten.item"] == ["tracer"]
    assert all(listed.values())


def test_a_name_filters_and_shows_what_is_unsupported():
    assert ops("aten::PIXEL_unshuffle").stdout.split() == ["aten.pixel_unshuffle", "composite"]
    assert ops("cudnn_convolution_relu").stdout.split() == ["aten.cudnn_convolution_relu", "unsupported"]


def test_lists_what_is_missing():
    missing = json.loads(ops("convolution", "--missing", "--json").stdout)
    assert "aten.cudnn_convolution_relu" in missing
    assert not any(missing.values())


def test_an_unknown_name_is_an_error():
    result = ops("no such [thing")
    assert result.exit_code == 1
    assert "No operator's name contains 'no such [thing'" in result.stderr


def test_answers_by_target():
    listed = json.loads(ops("--target", "tensorrt", "--json").stdout)
    assert listed["aten.permute"] == ["lowering"]
    assert listed["onnx.Conv"] == ["native"]
    assert listed["onnx.DFT"] == listed["onnx.Resize.antialias"] == listed["onnx.SequenceAt"] == ["rewritten"]
    assert listed["onnx.Unique"] == listed["onnx.TopK.3840_or_more"] == []


def test_a_target_is_named_with_the_version_that_it_was_read_from():
    lines = ops("roi_align", "--target", "tract", "--missing").stdout.splitlines()
    assert "tract 0.23.9, from" in lines[0]
    assert lines[-1].split() == ["onnx.RoiAlign", "unsupported"]
    assert "There is no target 'tpu'" in ops("--target", "tpu").stderr

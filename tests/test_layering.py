"""Imports run one way, down the pipeline."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fx2onnx

PACKAGE = Path(fx2onnx.__file__).parent
_FACADES = {"cli", "explanation", "exporter", "integrations", "program", "verification"}
FORBIDDEN = {
    "builder": {"capture", "interpreter", "lowering", "passes", *_FACADES},
    "capture": {"builder", "interpreter", "lowering", "passes", *_FACADES},
    "interpreter": {"passes", *_FACADES},
    "lowering": {"capture", "interpreter", "passes", *_FACADES},
    "passes": {"capture", "interpreter", "lowering", *_FACADES},
    "saving": {"capture", "interpreter", "lowering", "passes", *_FACADES},
    "verification": {"cli", "explanation", "exporter"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_a_layer_imports_none_above_it(layer):
    names = {name for path in (PACKAGE / layer).rglob("*.py") for name in imports_of(path)}
    assert names
    assert not {name.removeprefix("fx2onnx.").partition(".")[0] for name in names} & FORBIDDEN[layer]


def test_the_extension_module_can_be_imported_first():
    subprocess.run([sys.executable, "-c", "from fx2onnx import extend"], check=True, cwd=PACKAGE.parent)


def test_the_public_names_are_deliberate():
    functions = {name for name in fx2onnx.__all__ if name.islower()}
    assert functions == {"explain", "export", "export_pretrained", "torch_onnx_backend"}
    assert all(getattr(fx2onnx, name).__doc__ for name in fx2onnx.__all__)

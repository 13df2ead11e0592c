"""Imports run one way: every file is checked against one ordered list of folders."""

import ast
import functools
import subprocess
import sys
from pathlib import Path

import pytest

import fx2onnx

PACKAGE = Path(fx2onnx.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
MOST_FILES = {"": 6, "lowering": None}
MOST_FILES_ELSEWHERE = 20

# A file imports only from its own folder and from folders listed before it. A folder follows its subfolders.
LAYERS = [
    "core",
    "targets",
    "serialization",
    "builder",
    "runtime",
    "capture/environment",
    "capture/shapes",
    "capture/tracer",
    "capture/control_flow",
    "capture/autograph/source",
    "capture/autograph/paths",
    "capture/autograph/shims",
    "capture/autograph",
    "capture/torchscript",
    "capture/inputs",
    "capture/provenance",
    "capture",
    "decompositions/meta",
    "decompositions/tensor",
    "decompositions/complex",
    "decompositions/linalg",
    "decompositions/special",
    "decompositions/nn",
    "decompositions/backward",
    "decompositions/quantized",
    "decompositions",
    "lowering",
    "passes/rewriter",
    "passes/simplify",
    "passes/fusions",
    "passes/expansions",
    "passes/workarounds",
    "passes/portability",
    "passes/quantization",
    "passes/legalize",
    "passes/tract",
    "passes",
    "interpreter",
    "extensions/symbolics",
    "extensions",
    "pipeline/quantization",
    "pipeline",
    "verification/compare",
    "verification/diagnosis",
    "verification/calls",
    "verification",
    "explanation",
    "api",
    "integrations/huggingface",
    "integrations/transformers/loading",
    "integrations/transformers/state",
    "integrations/transformers/media",
    "integrations/transformers/examples",
    "integrations/transformers",
    "integrations/diffusers",
    "integrations/einx",
    "integrations/torch_onnx",
    "integrations/torch_compile",
    "integrations",
    "cli/loading",
    "cli",
    "",
]
# These packages see less than all that comes before them: capture knows no ONNX, and passes know no fx.
ONLY_SEES = {
    "targets": {"core"},
    "serialization": {"core"},
    "builder": {"core", "targets"},
    "runtime": {"core", "targets", "serialization"},
    "capture": {"core"},
    "decompositions": {"core", "capture"},
    "lowering": {"core", "targets", "builder"},
    "passes": {"core", "targets", "builder"},
    "interpreter": {"core", "targets", "builder", "lowering", "capture"},
    "extensions": {"core", "targets", "builder", "lowering", "capture"},
}
# Which folders, with their subfolders, may import each of torch's private modules.
PRIVATE_TORCH = {
    "torch._decomp": {"capture/tracer", "capture/provenance"},
    "torch._dispatch": {"capture/shapes"},
    "torch._dynamo": {"capture/inputs", "integrations/torch_compile"},
    "torch._export": {"capture/environment"},
    "torch._functorch": {"capture/tracer", "integrations/torch_compile"},
    "torch._guards": {"integrations/torch_compile"},
    "torch._higher_order_ops": {"capture/control_flow"},
    "torch._library": {"capture"},
    "torch._ops": {"capture"},
    "torch._prims_common": {"decompositions", "interpreter"},
    "torch._refs": {"capture/tracer"},
    "torch._subclasses": {"capture/environment", "capture/shapes", "capture/provenance"},
    "torch.export.dynamic_shapes._DimHint": {"capture/inputs"},
    "torch.export.dynamic_shapes._DimHintType": {"capture/inputs"},
    "torch.fx.experimental": {"capture", "decompositions"},
    "torch.onnx._internal": {"capture/environment", "extensions/symbolics", "api"},
    "torch.utils._mode_utils": {"capture/shapes"},
    "torch.utils._python_dispatch": {
        "capture",
        "decompositions",
        "verification/compare",
    },
    "torch.utils._pytree": {"core", "capture", "api"},
    "torch.utils._sympy": {"core", "builder", "capture/shapes", "passes/tract"},
}
# Private by name only: torch has no other home for the type of `torch.ops.aten.add.Tensor`.
OPERATOR_TYPES = ("torch._ops.OpOverload", "torch._ops.OpOverloadPacket")


@functools.cache
def folder_of(path):
    return "/".join(path.parent.relative_to(PACKAGE).parts)


@functools.cache
def imports_of(path):
    """Dotted names, wherever the import stands: in a function and under TYPE_CHECKING too."""
    return list(imports_in(path))


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def folder_defining(name):
    parts = name.split(".")[1:]
    while not PACKAGE.joinpath(*parts).is_dir():
        parts.pop()
    return "/".join(parts)


def may_import(folder, imported):
    package, imported_package = folder.partition("/")[0], imported.partition("/")[0]
    is_visible = package not in ONLY_SEES or imported_package in {package, *ONLY_SEES[package]}
    return is_visible and LAYERS.index(imported) <= LAYERS.index(folder)


def private_torch_module(name):
    """The name up to its first private part, if it is torch's and has one."""
    parts = name.split(".")
    private = (i for i, part in enumerate(parts) if part.startswith("_") or part == "experimental")
    end = next(private, None)
    return ".".join(parts[: end + 1]) if parts[0] == "torch" and end and name not in OPERATOR_TYPES else None


def test_every_folder_is_listed_once():
    assert sorted(LAYERS) == sorted({folder_of(path) for path in FILES})


def test_a_folder_follows_its_subfolders():
    assert all(LAYERS.index(folder) <= LAYERS.index(folder.rpartition("/")[0]) for folder in LAYERS)


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_run_downward(folder):
    upward = [
        f"{path.name} imports {name}"
        for path in FILES
        if folder_of(path) == folder
        for name in imports_of(path)
        if name.partition(".")[0] == "fx2onnx" and not may_import(folder, folder_defining(name))
    ]
    assert not upward


def test_private_torch_modules_stay_where_they_are_allowed():
    used = {(private_torch_module(name), folder_of(path)) for path in FILES for name in imports_of(path)}
    used = {(module, folder) for module, folder in used if module}
    allowed = {(module, folder) for module, folders in PRIVATE_TORCH.items() for folder in folders}

    def covers(allowance, use):
        return allowance[0] == use[0] and f"{use[1]}/".startswith(f"{allowance[1]}/")

    assert not [use for use in used if not any(covers(allowance, use) for allowance in allowed)]
    assert not [allowance for allowance in allowed if not any(covers(allowance, use) for use in used)]


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_can_be_read_at_a_glance(folder):
    most = MOST_FILES.get(folder, MOST_FILES_ELSEWHERE)
    assert most is None or sum(folder_of(path) == folder for path in FILES) <= most


def test_the_extension_module_can_be_imported_first():
    subprocess.run([sys.executable, "-c", "from fx2onnx import extend"], check=True, cwd=PACKAGE.parent)


def test_the_public_names_are_deliberate():
    functions = {name for name in fx2onnx.__all__ if name.islower()}
    assert functions == {"explain", "export", "export_pretrained", "torch_onnx_backend"}
    assert all(getattr(fx2onnx, name).__doc__ for name in fx2onnx.__all__)

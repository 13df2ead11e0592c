"""`fx2onnx explain`."""

import os
import sys
from typing import Annotated

from typer import Option

from fx2onnx.cli import terminal
from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.options import AsJson, GraphOptions, QuantizationOptions
from fx2onnx.core.errors import InputError, Problem

_TREE_IN_ASCII = str.maketrans("├└│─", "+`|-")


def explain(
    source: SourceOptions,
    graph: GraphOptions,
    quantization: QuantizationOptions,
    module: Annotated[
        str | None,
        Option("--module", metavar="NAME", help="Only this module and those in it. May hold a *."),
    ] = None,
    operator: Annotated[
        str | None, Option("--operator", metavar="NAME", help="Only operators whose name contains this.")
    ] = None,
    details: Annotated[
        bool | None,
        Option(
            "--details/--brief", help="Show steps, code and kernels. By default, for up to 12 operations."
        ),
    ] = None,
    page: Annotated[
        str | None, Option("--html", metavar="FILE", help="Write a self-contained page, and not the tree.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a model computes: operators, their steps and code, ONNX nodes, and costs.

    \b
    Examples:
      fx2onnx explain torch.nn:BatchNorm2d --arg 4 --input 'input=float32[2,4,8,8]' --train
      fx2onnx explain torchvision:resnet18 --module layer1.0
      fx2onnx explain torchvision:resnet18 --html resnet18.html
    """
    page = page and os.path.expanduser(page)
    with terminal.activity() as activity:
        activity.begin(f"Loading {source.source}")
        if page:
            _check_page(page, source)
        from fx2onnx import explanation
        from fx2onnx.cli.loading.prepared import load
        from fx2onnx.pipeline.quantization.progress import reporting_to

        settings, files = quantization.settings(), quantization.files()
        prepared = load(source)
        activity.begin("Explaining")
        first, *others = prepared.calls
        with reporting_to(activity):
            explained = explanation.explain(
                prepared.model,
                first.args,
                kwargs=first.kwargs,
                examples=others,
                dynamic_shapes=prepared.dynamic_shapes,
                quantize=settings,
                calibration=prepared.calibration(settings, files, quantization.pixels),
                **graph.keywords(),
            ).only(module, operator=operator)
        if page:
            explained.save(page)

    if as_json:
        terminal.show_json(explained.as_json())
    elif page:
        terminal.show_rows([("wrote", page), *(("blocked", str(problem)) for problem in explained.blockers)])
        terminal.show_rows(("warning", problem.with_kind()) for problem in explained.warnings)
    else:
        _show_tree(explained.as_text(details=details))


def _check_page(page: str, source: SourceOptions) -> None:
    from fx2onnx.serialization import check_destination

    check_destination(page)
    if os.path.exists(page) and any(os.path.exists(file) and file.samefile(page) for file in source.files):
        what = f"{page} is one of the files that the model is read from"
        raise InputError.of(Problem(what, None, "Give --html another name, such as model.html."))


def _show_tree(tree: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    tree = terminal.printable(tree if encoding.lower().startswith("utf") else tree.translate(_TREE_IN_ASCII))
    print(tree.encode(encoding, "backslashreplace").decode(encoding))

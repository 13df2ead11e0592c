"""Measures fx2onnx beside other exporters, and writes the figures into docs/performance.md."""

import argparse
import contextlib
import json
import platform
import re
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from benchmarks import compiled, decode, export_time, large, latency, scaling
from benchmarks.measuring import Row
from benchmarks.models import MODELS
from benchmarks.report import write_report

ROOT = Path(__file__).parents[1]
PARTS = "export", "latency", "scaling", "decode", "compiled", "large"


def main() -> None:
    options = _parse_arguments()
    with contextlib.ExitStack() as stack:
        folder = options.files or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        for part in (part for part in PARTS if part in (options.parts or PARTS)):
            for name, row in _rows_of(part, options, folder):
                print(part, name, json.dumps(row), flush=True)
                _store(options.results, part, name, row)
    if options.results == ROOT / "benchmarks/results.json":
        write_report(json.loads(options.results.read_text()), ROOT / "docs/performance.md")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all), or report to only redraw"
    )
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=list(MODELS), help="for export and latency"
    )
    parser.add_argument("--files", type=Path, help="a folder that keeps the exported files for later runs")
    parser.add_argument("--repeats", type=int, default=45, help="timed calls of each file")
    parser.add_argument(
        "--results",
        type=Path,
        default=ROOT / "benchmarks/results.json",
        help="another file to update, which leaves the docs alone",
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "report"}:
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)} and report")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def _rows_of(part: str, options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Row]]:
    if part == "export":
        yield from ((model, export_time.measure(model, folder)) for model in options.models)
    elif part == "latency":
        yield from ((model, latency.measure(model, folder, options.repeats)) for model in options.models)
    elif part == "scaling":
        yield from ((str(blocks), scaling.measure(blocks)) for blocks in scaling.BLOCKS)
    elif part == "compiled":
        yield from ((model, compiled.measure(model, options.repeats)) for model in compiled.MODELS)
    elif part == "large":
        yield from large.measure(folder).items()
    else:
        yield from decode.measure(folder, options.repeats).items()


def _store(path: Path, part: str, name: str, row: Row) -> None:
    """Row by row, so that a run of some parts, or one that is cut short, keeps the other figures."""
    results = json.loads(path.read_text()) if path.exists() else {}
    results["machine"] = _machine()
    results.setdefault(part, {})[name] = row
    path.write_text(json.dumps(results, indent=1) + "\n")


def _machine() -> dict[str, str]:
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": processors[0] if processors else platform.machine(),
        "Python": platform.python_version(),
        **{package: version(package) for package in ("torch", "onnxruntime", "transformers")},
    }


if __name__ == "__main__":
    main()

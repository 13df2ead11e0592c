"""Turns the results into the tables and the chart of docs/performance.md."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.chart import Panel, bar_chart
from benchmarks.measuring import Row

Part = Mapping[str, Row]

LABELS = {
    "fx2onnx": "fx2onnx",
    "fx2onnx-onnxruntime": "fx2onnx for ORT",
    "torch": "torch.onnx",
    "torchscript": "TorchScript",
    "genai": "genai builder",
}


def write_report(results: Mapping[str, Part], page: Path) -> None:
    """Replaces what stands between `<!-- NAME -->` and `<!-- end -->`."""
    export, latency, decode = (results.get(part, {}) for part in ("export", "latency", "decode"))
    sections = {
        "machine": ", ".join(f"{name} {value}" for name, value in results["machine"].items()).removeprefix(
            "processor "
        ),
        "export": _table("Model", export, "seconds", "{:.2f}", with_mean=True),
        "memory": _table("Model", export, "megabytes", "{}", with_ratios=False),
        "nodes": _table("Model", latency, "nodes", "{:,}", with_ratios=False),
        "latency": _table("Model", latency, "ms", "{:.1f}", with_mean=True),
        "scaling": _scaling_table(results.get("scaling", {})),
        "decode": _table("Past tokens", decode, "ms", "{:.1f}"),
        "compiled": _compiled_table(results.get("compiled", {})),
        "large": _large_table(results.get("large", {})),
    }
    pattern = rf"(<!-- ({'|'.join(sections)}) -->\n).*?(<!-- end -->)"
    page.write_text(
        re.sub(pattern, lambda m: f"{m[1]}{sections[m[2]]}\n{m[3]}", page.read_text(), flags=re.S)
    )
    panels = [
        Panel("Export, seconds", _figures(export, "seconds")),
        Panel("Latency, ms", _figures(latency, "ms")),
        Panel("Decode step, ms", {f"past {past}": row for past, row in _figures(decode, "ms").items()}),
    ]
    page.with_suffix(".svg").write_text(
        bar_chart([panel for panel in panels if panel.groups], list(LABELS.values()))
    )


def _figures(part: Part, key: str) -> dict[str, dict[str, float]]:
    return {
        name: {LABELS[e]: cell[key] for e, cell in row.items() if key in cell} for name, row in part.items()
    }


def _table(
    title: str, part: Part, key: str, form: str, with_ratios: bool = True, with_mean: bool = False
) -> str:
    """In brackets, how many times faster than torch.onnx."""
    exporters = [exporter for exporter in LABELS if any(exporter in row for row in part.values())]

    def gain(row: Row, exporter: str) -> float | None:
        own, peer = row[exporter].get(key), row["torch"].get(key)
        return peer / own if with_ratios and own and peer and exporter != "torch" else None

    def cell(row: Row, exporter: str) -> str:
        if row[exporter].get(key) is None:
            return row[exporter].get("fault", "")
        ratio = gain(row, exporter)
        return form.format(row[exporter][key]) + (f" ({ratio:.2f}x)" if ratio else "")

    rows = [[name, *(cell(row, exporter) for exporter in exporters)] for name, row in part.items()]
    if with_mean and rows:
        rows.append(["geometric mean", *(_mean(part.values(), gain, exporter) for exporter in exporters)])
    return _markdown([title, *(LABELS[exporter] for exporter in exporters)], rows)


def _mean(rows: Iterable[Row], gain: Callable[[Row, str], float | None], exporter: str) -> str:
    gains = [ratio for row in rows if (ratio := gain(row, exporter))]
    return f"{statistics.geometric_mean(gains):.2f}x" if gains else ""


def _scaling_table(part: Part) -> str:
    rows, previous = [], None
    for blocks, row in part.items():
        name = f"{int(blocks):,} blocks" if int(blocks) else "one linear layer"
        growth = f"{row['seconds'] / previous:.1f}" if previous else ""
        rows.append([name, f"{row['nodes']:,}", f"{row['seconds']:.3g}", growth])
        previous = row["seconds"] if int(blocks) else None
    return _markdown(["Model", "Nodes", "Seconds", "Times the row above"], rows)


def _compiled_table(part: Part) -> str:
    rows = [[name, *(f"{cell['ms']:.1f}" for cell in row.values())] for name, row in part.items()]
    return _markdown(["Model", "Eager", "Compiled", "Compiled, with `freeze`"], rows)


def _large_table(part: Part) -> str:
    columns = {
        "weights": "Weights",
        "largest tensor": "Largest tensor",
        "limit": "Limit",
        "megabytes": "Added by the export",
        "peak": "Peak",
    }
    rows = [[name, *(f"{row[key]:,}" if key in row else "" for key in columns)] for name, row in part.items()]
    return _markdown(["Model", *columns.values()], rows)


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return "Not measured yet."
    alignment = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))

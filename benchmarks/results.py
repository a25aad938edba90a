"""The benchmark's rows as JSON, a Markdown table, and a plot of fidelity against speed."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]

HEADING = (
    "| Model | Tool | Score (float) | SQNR (dB) | Speed-up | Size (MB) | Time (s) | Peak (GB) |\n"
    + "|---" * 8
    + "|"
)
COLOURS = {"ptqflow": "tab:blue", "ort": "tab:orange", "nncf": "tab:green"}
MARKERS = {"": "o", "default": "o", "tuned": "s", "dynamic": "^", "vnni": "D", "best": "*"}


def write_results(rows: list[Row], folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    table = "\n".join([HEADING, *map(table_line, rows)])
    (folder / "results.json").write_text(json.dumps(rows, indent=1) + "\n")
    (folder / "results.md").write_text(table + "\n")
    plot([row for row in rows if "error" not in row], folder / "fidelity-speed.png")
    return table


def table_line(row: Row) -> str:
    start = f"| {row['model']} | {row['tool']} |"
    if "error" in row:
        return f"{start} failed: {row['error'][:80].replace('|', '/')} | | | | | |"
    score = "" if row["score"] is None else f"{row['score']:.1f} ({row['float_score']:.1f})"
    cost = f"{row['size_mb']:.1f} | {row['seconds']:.0f} | {row['peak_gb']:.1f}"
    return f"{start} {score} | {row['sqnr_db']:.1f} | {row['speedup']:.2f} | {cost} |"


def plot(rows: list[Row], path: Path) -> None:
    models = list(dict.fromkeys(row["model"] for row in rows))
    if not models:
        return
    figure = Figure(figsize=(max(2.4 * len(models), 6), 3.6), layout="constrained")
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    legend = {}
    for panel, model in zip(panels, models, strict=True):
        panel.axvline(1, color="grey", linestyle=":")
        panel.set(title=model, xlabel="Speed-up over float")
        for row in (row for row in rows if row["model"] == model):
            family, _, variant = row["tool"].partition("-")
            style = {"color": COLOURS[family], "marker": MARKERS.get(variant, "x"), "alpha": 0.8}
            legend[row["tool"]] = panel.scatter(row["speedup"], row["sqnr_db"], **style)
    panels[0].set(ylabel="Output SQNR (dB)", xlim=(0, 1.12 * max(1, *(r["speedup"] for r in rows))))
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=6, frameon=False
    )
    figure.savefig(path, dpi=100)

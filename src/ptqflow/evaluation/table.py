"""An evaluation's figures in words."""

import math
from collections.abc import Iterator

from ptqflow.evaluation.evaluate import Figures
from ptqflow.evaluation.ranges import describe_ranges
from ptqflow.evaluation.runtimes import describe_runtime
from ptqflow.tasks.metrics import Score, scores_in
from ptqflow.utils.errors import listing

# key, title, format
ROWS = (
    ("sqnr_db", "Output SQNR (dB)", ".1f"),
    ("median_sample_sqnr_db", "  the median sample", ".1f"),
    ("worst_sample_sqnr_db", "  the worst sample", ".1f"),
    ("size_mb", "Size (MB)", ".2f"),
    ("latency_ms", "Latency, median (ms)", ".2f"),
    ("latency_p95_ms", "Latency, p95 (ms)", ".2f"),
)


def format_table(figures: Figures) -> str:
    rows = [("", "float", figures["variant"], ""), *table_rows(figures)]
    width = max(22, *(len(row[0]) for row in rows))
    lines = [f"{title:{width}}{a:>10}{b:>10}  {remark}".rstrip() for title, a, b, remark in rows]
    return "\n".join([*lines, *footnotes(figures)])


def table_rows(figures: Figures) -> list[tuple[str, str, str, str]]:
    """Title, the float model's figure, the quantized model's, and a remark."""
    rows = [_score_row(score) for score in scores_in(figures) if score.metric.is_shown]
    for key, title, style in ROWS:
        if key in figures:
            before = format(figures[f"float_{key}"], style) if f"float_{key}" in figures else ""
            rows.append((title, before, format(figures[key], style), _remark(key, figures)))
        if key == "sqnr_db":
            rows += _output_rows(figures["outputs"])
    return rows


def _output_rows(outputs: Figures) -> Iterator[tuple[str, str, str, str]]:
    for name, entry in outputs.items():
        if "agreement" in entry:
            yield f"  {name}", "", f"{entry['sqnr_db']:.1f}", f"{entry['agreement']:.1f}% agree"
        elif len(outputs) > 1:
            yield f"  {name}", "", f"{entry['sqnr_db']:.1f}", ""
        for number, part in entry.get("parts", {}).items():
            yield f"    part {number}", "", f"{part['sqnr_db']:.1f}", f"from {part['origin']}"


def footnotes(figures: Figures) -> list[str]:
    kernels = (
        f"{figures['integer_layers']} of {figures['weighted_layers']} weighted layers run as "
        "integer kernels."
    )
    notes = [f"{figures['samples']} samples; {figures['threads']} thread(s) of {figures['cpu']}."]
    if "runtime" in figures:
        notes.append(describe_runtime(figures["runtime"]))
    else:
        notes[0] = f"{kernels} {notes[0]}"
    notes += _timing_notes(figures)
    if "outside_range_share" in figures:
        notes.append(describe_ranges(figures))
    if "quantized_weight_share" in figures:
        notes.append(_coverage_note(figures))
    if "one_step_sqnr_db" in figures:
        drift = figures["one_step_sqnr_db"] - figures["sqnr_db"]
        notes.append(
            f"Each model carried its own state, for up to {figures['longest_sequence']} frames. "
            f"With the float model's state in each frame the SQNR is "
            f"{figures['one_step_sqnr_db']:.1f} dB: a drift of {drift:.1f} dB."
        )
    if changed := figures.get("changed_length"):
        others = figures.get("same_length_sqnr_db")
        rest = "" if others is None else f" The others have an SQNR of {others:.1f} dB."
        notes.append(f"An output changed its length on {changed} sample(s).{rest}")
    if spoiled := figures.get("non_finite"):
        notes.append(f"The quantized model alone gives NaN or infinity on {spoiled} sample(s).")
    if figures.get("near_chance"):
        notes.append("A ruined model could score as well on these labels: see the SQNR too.")
    if figures["latency_is_host_only"]:
        notes.append("The latency is this host's only: it is not the target's hardware.")
    return notes


def _coverage_note(figures: Figures) -> str:
    # Rounded down, so that 100% means all.
    stored, computed = (
        math.floor(round(100 * figures[key], 6))
        for key in ("quantized_weight_share", "integer_multiply_add_share")
    )
    left = listing(
        f"{e.get('module', e['name'])} ({e['operator']}, {e['mb']:.3g} MB)"
        for e in figures["largest_left"]
    )
    note = f"Quantized: {stored}% of the weight bytes and {computed}% of the multiply-adds."
    return f"{note} The largest left: {left}." if left else note


def _timing_notes(figures: Figures) -> Iterator[str]:
    timed = figures.get("latency_shapes", ())
    if len(timed) > 1:
        shapes = ", ".join(f"{entry['shape']} ({entry['speedup']:.2f}x)" for entry in timed)
        yield f"Timed on typical shapes of the data: {shapes}."
    elif timed:
        yield f"Timed on an input of {timed[0]['shape']}."
    if figures.get("latency_is_noisy"):
        yield "The timing is noisy: the runs varied, or waited for a busy CPU."


def _score_row(score: Score) -> tuple[str, str, str, str]:
    metric, style = score.metric, score.metric.style
    if score.of_float is None:
        before, change = "", ""
    else:
        before, change = format(score.of_float, style), format(score.change, style := f"+{style}")
    ends = score.interval and " to ".join(format(end, style) for end in score.interval)
    remark = f"{change} (95% interval {ends})".strip() if ends else change
    return metric.heading, before, format(score.quantized, metric.style), remark


def _remark(key: str, figures: Figures) -> str:
    if key == "size_mb":
        smaller = round(figures["float_size_mb"] / figures["size_mb"], 1)
        return f"{smaller}x smaller" if smaller > 1 else "no smaller"
    if key != "latency_ms":
        return ""
    remark = f"{figures['speedup']:.2f}x speed-up"
    if figures.get("latency_is_noisy"):
        remark += f" (noisy: {figures['speedup_low']:.2f} to {figures['speedup_high']:.2f})"
    return remark

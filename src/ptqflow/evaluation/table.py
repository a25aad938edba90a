"""Format an evaluation's figures as a table with footnotes, for the terminal and the report."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ptqflow.evaluation.accuracy import Figures
from ptqflow.evaluation.ranges import describe_ranges
from ptqflow.evaluation.runtimes import describe_npu, describe_runtime
from ptqflow.evaluation.verdict import Verdict, describe_moved
from ptqflow.tasks.metrics import Score, scores_in
from ptqflow.utils.errors import listing

# Each table row has a key in the figures, a title and a number format.
ROWS = (
    ("sqnr_db", "Output SQNR (dB)", ".1f"),
    ("varying_sqnr_db", "  varying part", ".1f"),
    ("read_sqnr_db", "  what the task reads", ".1f"),
    ("median_sample_sqnr_db", "  median sample", ".1f"),
    ("worst_sample_sqnr_db", "  worst sample", ".1f"),
    ("size_mb", "Size (MB)", ".2f"),
    ("latency_ms", "Latency, median (ms)", ".2f"),
    ("latency_p95_ms", "Latency, p95 (ms)", ".2f"),
    ("first_token_ms", "Encoder and first token (ms)", ".2f"),
    ("tokens_per_s", "New tokens a second", ".1f"),
    ("prompt_tokens_per_s", "Prompt tokens a second", ".1f"),
)


class Row(NamedTuple):
    title: str
    of_float: str
    quantized: str
    remark: str = ""


def format_table(figures: Figures) -> str:
    rows = [Row("", "float", figures["variant"]), *table_rows(figures)]
    width = max(22, *(len(row.title) for row in rows))
    lines = [f"{r.title:{width}}{r.of_float:>10}{r.quantized:>10}  {r.remark}" for r in rows]
    return "\n".join([*map(str.rstrip, lines), *footnotes(figures)])


def format_ending(
    figures: Figures, verdict: Verdict, places: Mapping[str, object], error_follows: bool = False
) -> str:
    """The end of a run: the table, the verdict, and the `places` to look at, by their titles."""
    # The gate's error gives the reason and the cure of a refusal.
    left_out = (verdict.reason, verdict.cure) if error_follows else ()
    said = "\n".join(line for line in verdict.lines if line not in left_out)
    named = "\n".join(f"{title}: {place}" for title, place in places.items() if place)
    return "\n\n".join(filter(None, [format_table(figures), said, named]))


def table_rows(figures: Figures) -> list[Row]:
    rows = [_score_row(score) for score in scores_in(figures) if score.metric.is_shown]
    for key, title, style in ROWS:
        if key in figures:
            of_float = format(figures[f"float_{key}"], style) if f"float_{key}" in figures else ""
            rows.append(Row(title, of_float, format(figures[key], style), _remark(key, figures)))
        if key == "sqnr_db":
            rows += _output_rows(figures["outputs"])
    if "operator_share" in (npu := figures.get("runtime", {}).get("chip", {})):
        share = math.floor(round(100 * npu["operator_share"], 6))  # So that 100 means all.
        rows.append(Row("Operators on NPU (%)", "", str(share), npu["accelerator"]))
        rows.append(Row("NPU's SRAM (KiB)", "", f"{npu['sram_kib']:.0f}", "estimated"))
        rows.append(Row("NPU's time (ms)", "", f"{npu['estimated_ms']:.2f}", "estimated"))
    return rows


def _output_rows(outputs: Figures) -> Iterator[Row]:
    for name, output in outputs.items():
        sqnr = f"{output['sqnr_db']:.1f}"
        if "agreement" in output:
            yield Row(f"  {name}", "", sqnr, f"{output['agreement']:.1f}% agree")
        elif len(outputs) > 1:
            yield Row(f"  {name}", "", sqnr)
        for number, part in output.get("parts", {}).items():
            yield Row(f"    part {number}", "", f"{part['sqnr_db']:.1f}", f"from {part['origin']}")


def footnotes(figures: Figures) -> list[str]:
    setup = f"{figures['samples']} samples; {figures['threads']} thread(s) of {figures['cpu']}."
    if "runtime" in figures:
        notes = [setup, describe_runtime(figures["runtime"])]
        notes += filter(None, [describe_npu(figures["runtime"])])
    else:
        counts = f"{figures['integer_layers']} of {figures['weighted_layers']}"
        notes = [f"{counts} weighted layers run as integer kernels. {setup}"]
    if timed := figures.get("latency_shapes"):
        shapes = ", ".join(f"{entry['shape']} ({entry['speedup']:.2f}x)" for entry in timed)
        several = f"Timed on typical shapes of the data: {shapes}."
        notes.append(several if len(timed) > 1 else f"Timed on an input of {timed[0]['shape']}.")
    if figures.get("decodes"):
        timed = "one request" if "latency_steps" in figures else "one new token"
        notes.append(
            f"The latency is that of {timed}. For it and for the next token's figures, both models "
            "are given the same tokens, and each keeps its own cache."
        )
    if figures.get("latency_is_noisy"):
        notes.append("The timing is noisy: the runs varied, or waited for a busy CPU.")
    if "outside_range_share" in figures:
        notes.append(describe_ranges(figures))
    if "quantized_weight_share" in figures:
        notes.append(_coverage_note(figures))
    if (one_step := figures.get("one_step_sqnr_db")) is not None:
        notes.append(
            f"Each model carried its own state, for up to {figures['longest_sequence']} frames. "
            f"With the float model's state in each frame the SQNR is {one_step:.1f} dB: a drift "
            f"of {one_step - figures['sqnr_db']:.1f} dB."
        )
    if changed := figures.get("changed_length"):
        others = figures.get("same_length_sqnr_db")
        rest = "" if others is None else f" The others have an SQNR of {others:.1f} dB."
        notes.append(f"An output changed its length on {changed} sample(s).{rest}")
    if non_finite := figures.get("non_finite"):
        notes.append(f"Only the quantized model gives NaN or infinity, on {non_finite} sample(s).")
    if figures.get("near_chance"):
        notes.append("A broken model could score as well on these labels, so check the SQNR too.")
    if figures["latency_is_host_only"]:
        notes.append("The latency was measured on this host, which is not the target's hardware.")
    return notes


def _coverage_note(figures: Figures) -> str:
    # Rounded down, so that 100% means all.
    stored = math.floor(round(100 * figures["quantized_weight_share"], 6))
    computed = math.floor(round(100 * figures["integer_multiply_add_share"], 6))
    left = listing(
        f"{weight.get('module', weight['name'])} ({weight['operator']}, {weight['mb']:.3g} MB)"
        for weight in figures["largest_left"]
    )
    note = f"Quantized: {stored}% of the weight bytes and {computed}% of the multiply-adds."
    return f"{note} Largest weights left in float: {left}." if left else note


def _score_row(score: Score) -> Row:
    """Format a metric's row. With a float score, the interval is for the change from float."""
    metric = score.metric
    of_float, remark, style = "", "", metric.style
    if score.of_float is not None:
        style = f"+{metric.style}"
        of_float, remark = format(score.of_float, metric.style), format(score.change, style)
    if score.interval:
        low, high = score.interval
        remark += f" (95% interval {low:{style}} to {high:{style}})"
    return Row(metric.heading, of_float, format(score.quantized, metric.style), remark.strip())


def _remark(key: str, figures: Figures) -> str:
    if key in ("varying_sqnr_db", "read_sqnr_db") and figures[key] == figures.get("judged_sqnr_db"):
        return "counts instead"
    if key == "sqnr_db" and figures.get("decodes"):
        return describe_moved(figures)
    if speedup := figures.get(f"{key}_speedup"):
        return f"{speedup:.2f}x speed-up"
    if key == "size_mb":
        smaller = round(figures["float_size_mb"] / figures["size_mb"], 1)
        return f"{smaller}x smaller" if smaller > 1 else "no smaller"
    if key == "latency_ms" and figures.get("latency_is_noisy"):
        low, high = figures["speedup_low"], figures["speedup_high"]
        return f"{figures['speedup']:.2f}x speed-up (noisy: {low:.2f} to {high:.2f})"
    return f"{figures['speedup']:.2f}x speed-up" if key == "latency_ms" else ""

"""Vela, Arm's compiler for its Ethos-U NPUs. It estimates memory and time, and runs nothing."""

import contextlib
import csv
import io
import re
from pathlib import Path
from typing import Any

from ethosu.vela import vela


def load(job: dict[str, Any]) -> tuple[None, dict[str, Any]]:
    arguments = [job["model"], "--accelerator-config", job["accelerator"], "--output-dir", "out"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = vela.main(arguments)
    # An operator that the NPU lacks goes to the CPU with no error, so the counts matter.
    counts = dict(re.findall(r"(CPU|NPU) operators = (\d+)", printed.getvalue()))
    if status or len(counts) < 2:
        raise RuntimeError(printed.getvalue().strip().rpartition("\n")[2])
    (row,) = csv.DictReader(next(Path("out").glob("*_summary_*.csv")).read_text().splitlines())
    on_npu, on_cpu = int(counts["NPU"]), int(counts["CPU"])
    facts = {"operator_share": on_npu / (on_npu + on_cpu), "cpu_operators": on_cpu}
    memories = {"sram_kib": "sram", "dram_kib": "dram", "flash_kib": "off_chip_flash"}
    facts |= {key: float(row[f"{memory}_memory_used"]) for key, memory in memories.items()}
    facts["estimated_ms"] = 1000 * float(row["inference_time"])
    facts["clock_mhz"] = float(row["core_clock"]) / 1e6
    return None, facts | {"system": f"{row['system_config']}, {row['memory_mode']}"}

"""Usage: python -P worker.py SCRIPT FOLDER. Runs the job in FOLDER/job.json.

A vendor's script defines `load(job)`, which returns two things: a function that runs one feed (None
if the toolchain can only compile), and facts about the compiled model. To measure latency, the
script also defines `timer(job, feed)`. Each result is written as soon as it is known, so a time
limit loses only the later ones.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np


def write(name: str, content: dict[str, Any]) -> None:
    Path("partial").write_text(json.dumps(content), encoding="utf-8")
    Path("partial").replace(name)


def main(script: str, folder: str) -> None:
    os.chdir(folder)
    # With this import blocked, OpenVINO uses a stub and sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    job, vendor = json.loads(Path("job.json").read_bytes()), runpy.run_path(script)
    write("started.json", {})
    try:
        run, facts = vendor["load"](job)
        write("facts.json", facts)
        for number in range(job["runs"] if run else 0):
            with np.load(f"feed-{number}.npz") as stored:
                feed = dict(zip(job["inputs"], stored.values(), strict=True))
            np.savez("partial.npz", *run(feed))
            Path("partial.npz").replace(f"outputs-{number}.npz")
    except Exception as error:
        write("refusal.json", {"cause": str(error) or type(error).__name__})
        return
    if run and job["runs"] and job["latency_runs"] and "timer" in vendor:
        write("times.json", {"pairs": vendor["timer"](job, feed)})


if __name__ == "__main__":
    main(*sys.argv[1:])

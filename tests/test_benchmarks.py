import json
import subprocess
import sys

from nets import FASHION, ROOT


def test_the_comparison_writes_its_table_and_plot(tmp_path):
    arguments = [ROOT / "models", FASHION / "calibration", "--recipe", "fashion", "--out", tmp_path]
    tools = ["--tools", "ptqflow", "ort-tuned"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.compare", *arguments, *tools], cwd=ROOT, check=True
    )
    ours, theirs = json.loads((tmp_path / "results.json").read_text())
    assert ours["sqnr_db"] > theirs["sqnr_db"] > 20
    assert f"| fashion | ort-tuned | {theirs['score']:.1f}" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "fidelity-speed.png").read_bytes().startswith(b"\x89PNG")

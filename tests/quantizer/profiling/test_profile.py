"""`ptqflow profile`, and the key that names its file."""

import dataclasses
import re

import numpy as np
import pytest
from nets import EXAMPLE, ROOT

import ptqflow
from ptqflow.backends.times import CPU_TIMES, NPU_TIMES
from ptqflow.cli import main
from ptqflow.core.options import QuantizeOptions, time_table
from ptqflow.core.time_table import RATES, TimeTable
from ptqflow.quantizer.profiling import measure


def test_the_command_writes_the_table_that_the_key_then_gives(tmp_path, monkeypatch):
    """On a device whose times are just those of a known table."""
    rates = dataclasses.astuple(CPU_TIMES)

    def times(group, _):
        return [np.dot(measure.work_of(*trial), rates) for trial in group]

    monkeypatch.setattr(measure, "min_times", times)
    (path := tmp_path / "times.json").touch()
    main(["profile", "-o", str(path), "--force"])
    assert time_table(QuantizeOptions(profile=str(path)), NPU_TIMES) == CPU_TIMES
    assert time_table(QuantizeOptions(), NPU_TIMES) == NPU_TIMES


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o new.json --target npu", "write the table by hand"),
        ("-o old.json", "old.json exists"),
        ("-o . --force", "is a folder"),
    ],
)
def test_the_command_refuses_before_it_measures(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    NPU_TIMES.save(old := tmp_path / "old.json", "a chip")
    with pytest.raises(SystemExit, match="1"):
        main(["profile", *arguments.split()])
    message = capsys.readouterr().err
    assert cause in message and "the disk" not in message
    assert list(tmp_path.iterdir()) == [old] and TimeTable.load(old) == NPU_TIMES


def test_wrong_keywords_are_refused_before_any_data_is_read(tmp_path):
    with pytest.raises(ptqflow.InputError, match=r"lost\.json cannot be read"):
        ptqflow.quantize(EXAMPLE, "no data", profile=tmp_path / "lost.json")
    with pytest.raises(ptqflow.InputError, match="a number from 1 up"):
        ptqflow.quantize(EXAMPLE, "no data", budget_speedup=0.5)


def test_the_manual_names_every_rate():
    page = (ROOT / "docs/stored-formats.md").read_text()
    assert set(RATES) <= set(re.findall(r"`(\w+)`", page))

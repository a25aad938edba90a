"""The changes that docs/extending.md describes, made to a copy of the library."""

import os
import re
import shutil
import subprocess
import sys

from nets import ROOT

EXAMPLE = r"In `(\S+)`:\s+```python\n(.*?)```\s+In `(\w+)` of `(\S+)`: `(.*?)`"
USE = """
import sys
import numpy as np
import ptqflow
from nets import Net, sqnr, stored_weights

net = Net()
y = net.conv(net.stem(), 8, 8, name="middle")
y = net.op("Mul", y, net.op("Tanh", net.op("Softplus", y)), name="gated")
model, feeds = net.model(net.conv(y, 8, 4)), net.feeds(8)
ours, usual = (ptqflow.quantize(model, feeds, target="dsp", method=m) for m in ("sigma", "minmax"))
assert ours.mod != usual.mod and sqnr(model, ours.mod, feeds, fuse=False) > 15
assert stored_weights(usual.mod, "stem")[1].shape == (8,)
assert ptqflow.capabilities("dsp", model)["nodes"]["gated"]["reason"].startswith("Mish: ")

net = Net((16,))
weight = net.rng.normal(size=(16, 1))
model = net.model(net.op("MatMul", net.x, net.const(weight)))
x = net.rng.normal(size=(64, 16)).astype(np.float32)
np.savez(sys.argv[1], x=x, label=(x @ weight).ravel() + 0.5)
module = ptqflow.quantize(model, x, effort="fast")
figures = module.evaluate(sys.argv[1], latency_runs=2)
assert abs(figures["float_mae"] - 0.5) < 1e-3 and "mae_change_low" in figures
try:
    ptqflow.CalibrationReader(model, x, {"task": "regresion"})
except ptqflow.InputError as error:
    assert "Valid values: regression, classification" in str(error)
else:
    raise AssertionError("An unknown task was accepted.")
"""


def test_each_example_is_one_file_and_one_line_in_a_table(tmp_path):
    library = shutil.copytree(ROOT / "src/ptqflow", tmp_path / "ptqflow")
    examples = re.findall(EXAMPLE, (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert len(examples) == 4
    for file, code, table, index, line in examples:
        (library / file).write_text(code)
        entered = rf"from . import {(library / file).stem}\n\g<0>\n{line}"
        text, count = re.subn(rf"(?m)^{table}: .*{{$", entered, (library / index).read_text())
        assert count == 1
        (library / index).write_text(text)
    paths = os.pathsep.join(map(str, (tmp_path, ROOT / "tests")))
    command = [sys.executable, "-c", USE, tmp_path / "data.npz"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)

import dataclasses

import numpy as np

from ptqflow.backends.targets import TARGETS
from ptqflow.backends.times import CPU_TIMES
from ptqflow.quantizer.profiling.measure import fit_table, quantized, work_of
from ptqflow.quantizer.profiling.probes import Probe, probes_to_time
from ptqflow.runtime import host


def test_the_probes_tell_every_rate_apart():
    work = [work_of(probe, precision) for probe, precision in probes_to_time()]
    table, error = fit_table(work, np.array(work) @ dataclasses.astuple(CPU_TIMES))
    assert table == CPU_TIMES
    assert error < 1e-6


def test_probes_run_in_the_kernels_that_their_precisions_name():
    probe = Probe(1, 16, 4, 4).conv(16, 3).activation("Relu").conv(16)
    precisions = ("float", "integer", "weights", "dynamic")
    kernels = [host.optimized_operators(quantized(probe, p, TARGETS["x86"])) for p in precisions]
    expected = ("Conv", "QLinearConv", "DequantizeLinear", "ConvInteger")
    assert [counts[kernel] for counts, kernel in zip(kernels, expected, strict=True)] == [2] * 4

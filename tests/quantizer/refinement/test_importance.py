import numpy as np
import pytest
import scipy
from language_nets import Decoder
from nets import Net, sqnr

import ptqflow
from ptqflow.calibration.sensitivity.seeds import Seeds
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph.files import load_model
from ptqflow.quantizer import float_runs
from ptqflow.runtime.session import CPU


@pytest.mark.parametrize("chosen", [{"weight_dtype": "int4"}, {"effort": "best"}], ids=str)
def test_a_weighted_fit_serves_the_token_that_the_output_reads(chosen, monkeypatch):
    """Only the first token reaches the output, and it lies in a subspace of its own."""
    net = Net((48, 64))
    y = net.op("Tanh", net.linear(net.x, 64, 64))
    model = net.model(net.op("Gather", y, net.const(0, np.int64), axis=1))
    mixing = net.rng.normal(size=(8, 64)) / 8

    def feed():
        x = net.rng.normal(size=(1, 48, 64)) / 3
        x[0, 0] = net.rng.normal(size=8) @ mixing
        return {"x": x.astype("f4")}

    feeds, unseen = ([feed() for _ in range(64)] for _ in range(2))
    options = {"mode": "weights"} | chosen
    weighted = sqnr(model, ptqflow.quantize(model, feeds, **options).mod, unseen)
    monkeypatch.setattr(float_runs, "measure_importance", lambda *_: {})
    assert weighted > sqnr(model, ptqflow.quantize(model, feeds, **options).mod, unseen) + 3


def test_a_language_models_seeds_predict_the_divergence_and_ignore_a_shift_of_all_logits():
    net = Decoder()
    feeds = ptqflow.CalibrationReader(net.proto, net.feeds(1))
    samples = Samples.write(Batch(feed, ["text"], [None]) for feed in feeds)
    seeds = Seeds(load_model(net.proto), samples, (CPU,), workers=1, by_divergence=True)
    runs = [seeds.run(samples[0], index) for index in range(40)]
    logits = runs[0][0]["logits"].astype("f8")
    errors = 0.5 + 0.01 * np.random.default_rng(0).normal(size=logits.shape)
    p, q = (scipy.special.softmax(x, -1) for x in (logits, logits + errors))
    predicted = np.mean([np.square((seed["logits"] * errors).sum(-1)) / 2 for _, seed in runs])
    assert predicted == pytest.approx(scipy.stats.entropy(p, q, axis=-1).mean(), rel=0.2)

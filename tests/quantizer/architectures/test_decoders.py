"""Decoder language models, from token ids alone."""

import numpy as np
import onnx
import pytest
from language_nets import WIDTH, WORDS, Decoder, TokenNet, greedy, whole_feed
from nets import (
    Net,
    decibels,
    kernels,
    metadata,
    operators,
    precisions,
    recovered,
    session,
    size_share,
    sqnr,
)

import ptqflow
from ptqflow.graph import storage
from ptqflow.graph.layer import layers_of
from ptqflow.runtime import session as sessions
from ptqflow.runtime.observe import outputs_of

INT4 = {"mode": "weights", "weight_dtype": "int4"}


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(("settings", "least_db"), [({}, 28), (INT4, 20)])
def test_greedy_decoding_with_a_cache(merged, settings, least_db, tmp_path):
    net = Decoder(cache=True, merged=merged)
    module = ptqflow.quantize(net.proto, net.feeds(), **settings)
    slow, fast = session(net.proto), session(module.mod)
    prompt = net.feeds(1, length=5)[0]["input_ids"]
    tokens, wanted = greedy(slow, prompt, 20)
    assert decibels(wanted, greedy(fast, prompt, 20, forced=tokens)[1]) > least_db
    assert list(greedy(fast, prompt, 8)[0]) == list(tokens[:8])
    # Both branches run integer kernels, on one copy of the codes.
    assert not {"float", "weights" * (not settings)} & set(precisions(module).values())
    assert size_share(module.mod, net.proto) < (0.37 if merged else 0.32)
    assert recovered(module, net.proto, tmp_path)


def test_masks_positions_and_the_empty_cache_are_those_of_a_generation_loop():
    net = Decoder(cache=True)
    ids = [feed["input_ids"] for feed in net.feeds(3)]
    wanted = [whole_feed(session(net.proto), tokens) for tokens in ids]
    for source in (ids, np.concatenate(ids), {"input_ids": np.concatenate(ids)}, wanted):
        for got, own in zip(ptqflow.CalibrationReader(net.proto, source), wanted, strict=True):
            assert {k: (a.shape, a.dtype, a.tobytes()) for k, a in got.items()} == {
                k: (a.shape, a.dtype, a.tobytes()) for k, a in own.items()
            }


def test_positions_follow_a_mask_that_is_given():
    net = Decoder()
    padded = {"input_ids": np.int64([[0, 0, 7, 8]]), "attention_mask": np.int64([[0, 0, 1, 1]])}
    (feed,) = ptqflow.CalibrationReader(net.proto, [padded])
    assert feed["position_ids"].tolist() == [[0, 0, 0, 1]]


def test_a_decoder_of_single_tokens_is_run_token_by_token():
    net = Decoder(cache=True, tokens=1)
    module = ptqflow.quantize(net.proto, net.feeds(6, length=12))
    figures = module.evaluate(net.feeds(2, length=9), latency_runs=2)
    assert (figures["samples"], figures["longest_sequence"]) == (18, 9) and figures["sqnr_db"] > 25


@pytest.mark.parametrize("dtype", ["int4", "int8", "uint8"])
def test_weights_run_as_matmul_n_bits(dtype):
    net = Decoder()
    quantized = ptqflow.quantize(net.proto, net.feeds(), mode="weights", weight_dtype=dtype).mod
    assert operators(quantized)["MatMulNBits"] == kernels(quantized)["MatMulNBits"] == 15


@pytest.mark.parametrize("settings", [{}, {"weight_symmetric": False}, {"block_size": 16}])
def test_so_do_gemms_whose_inputs_fill_no_whole_number_of_blocks(settings):
    net = Net((72,))
    x = net.op("Gemm", net.x, net.normal(72, 100, spread=0.1), net.normal(100, spread=0.1))
    model = net.model(net.op("Gemm", x, net.normal(9, 100), net.normal(9), transB=1, alpha=0.5))
    quantized = ptqflow.quantize(model, net.feeds(64), **INT4, **settings).mod
    assert kernels(quantized)["MatMulNBits"] == 2 and sqnr(model, quantized, net.feeds()) > 16


@pytest.mark.parametrize("merged", [False, True])
def test_a_size_budget_buys_fidelity_with_eight_bits(merged):
    net, seen = Decoder(cache=merged, merged=merged), []
    feeds, whole = net.feeds(), net.proto.ByteSize() / 1e6
    tests = [whole_feed(session(net.proto), feed["input_ids"]) for feed in net.feeds(8)]
    module = ptqflow.ONNXModule(net.proto)
    module.calibrate(feeds)
    for share in (0.25, 0.29, 0.4):
        module.quantize(budget_mb=share * whole)
        narrow = sum(entry.get("bits") == 4 for entry in module.summary["layers"].values())
        seen.append((-narrow, sqnr(net.proto, module.mod, tests)))
        assert size_share(module.mod, net.proto) <= share
    assert seen[0][0] < seen[1][0] < seen[2][0] == 0 and seen[0][1] < seen[1][1] < seen[2][1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget_mb": 0.05}, "with 4-bit weights throughout this model takes 0.1"),
        ({"budget_mb": 1, "mode": "static"}, "only mode weights"),
        ({"budget_mb": 1, "target": "qnn"}, "only mode weights"),
    ],
)
def test_a_size_budget_that_cannot_be_met_is_refused(settings, message):
    net = Decoder()
    with pytest.raises(ptqflow.InputError, match=message):
        ptqflow.quantize(net.proto, net.feeds(4), **settings)


def test_a_merged_decoder_is_refused_by_its_whole_size_and_the_budget_as_given():
    net = Decoder(cache=True, merged=True)
    with pytest.raises(ptqflow.InputError, match=r"^quantize.budget_mb is 0.1, .* at 0.1\d+ MB"):
        ptqflow.quantize(net.proto, net.feeds(4), budget_mb=0.1, effort="fast")


def test_weights_that_stay_on_disk_give_the_same_model(tmp_path, monkeypatch):
    net, path = Decoder(), tmp_path / "float.onnx"
    feeds = net.feeds(8)
    wanted = ptqflow.quantize(net.proto, feeds, **INT4).mod
    onnx.save(net.proto, path, save_as_external_data=True)
    for module, key in [
        (storage, "MIN_MAPPED_BYTES"),
        (storage, "MAX_IN_MEMORY_BYTES"),
        (sessions, "MAX_SERIALIZED_BYTES"),
    ]:
        monkeypatch.setattr(module, key, 1000)
    module = ptqflow.quantize(path, feeds, **INT4)
    assert metadata(module.mod)["ptqflow.uuid"] == metadata(wanted)["ptqflow.uuid"]
    weights = [layer.weight.const_value for layer in layers_of(module._result.float_model.graph)]
    assert {type(weight).__name__ for weight in weights} == {"LazyTensor", "MappedTensor"}


def test_outlier_channels_are_rescaled_before_they_are_rounded():
    net = Decoder(loud=30.0)
    feeds = net.feeds()
    tests = list(ptqflow.CalibrationReader(net.proto, net.feeds(8)))
    rescaled, plain = (
        sqnr(
            net.proto,
            ptqflow.quantize(
                net.proto, feeds, **INT4, smooth=s, effort="fast", min_sqnr_db=None
            ).mod,
            tests,
        )
        for s in ("auto", "none")
    )
    assert rescaled > plain + 1


def test_smoothing_is_weakened_before_gptq_rounds_to_4_bits(tmp_path):
    """A few inputs are loud. Smoothing them in full lets their weights set each block's scale."""
    net = Net((32, 128))
    gains = np.where(np.arange(128) % 16, 1, 30)
    model = net.model(net.linear(net.op("Mul", net.x, net.const(gains)), 128, 128))
    feeds, unseen = net.feeds(), net.feeds(8)
    weakened, full = (ptqflow.quantize(model, feeds, **INT4, smooth=s) for s in ("auto", "always"))
    assert [entry["rule"] == "weakened" for entry in weakened.summary["rescales"]] == [False, True]
    assert len(full.summary["rescales"]) == 1 and recovered(weakened, model, tmp_path)
    assert sqnr(model, weakened.mod, unseen) > sqnr(model, full.mod, unseen) + 1


def seq2seq(merged=True):
    """With a cache, it gives an empty placeholder for the encoder's keys, as Optimum's does."""
    net, parts = TokenNet(), ("encoder", "decoder")
    heard = net.input("encoder_hidden_states", ("batch", "frames", WIDTH))
    pasts = [net.input(f"past_key_values.0.{p}.key", ("batch", f"{p}_len", WIDTH)) for p in parts]
    table, keys, head = (net.normal(rows, WIDTH, spread=0.2) for rows in (WORDS, WIDTH, WIDTH))

    def step(cached):
        x = net.op("Gather", table, net.x)
        crossed = pasts[0] if cached else net.op("MatMul", heard, keys)
        scores = net.op("MatMul", x, net.op("Transpose", crossed, perm=[0, 2, 1]))
        y = net.op("MatMul", net.op("MatMul", net.op("Softmax", scores), crossed), head)
        kept = net.op("Identity", net.const(np.zeros((0, 1, WIDTH)))) if cached else crossed
        return [y, kept, net.op("Concat", pasts[1], x, axis=1)]

    if merged:
        subgraphs = net.body(lambda: step(True)), net.body(lambda: step(False))
        flag = net.input("use_cache_branch", (1,), bool)
        results = net.op("If", flag, then_branch=subgraphs[0], else_branch=subgraphs[1], outputs=3)
    else:
        results = step(True)
    names = ["logits", *(f"present.0.{part}.key" for part in parts)]
    net.nodes += [onnx.helper.make_node("Identity", [r], [n]) for r, n in zip(results, names)]  # noqa: B905
    sounds = net.rng.normal(size=(8, 1, 5, WIDTH)).astype(np.float32)
    feeds = [feed | {heard: own} for feed, own in zip(net.feeds(8, 8), sounds, strict=True)]
    return net.model(*(names if merged else names[::2])), feeds


def test_a_merged_seq2seq_decoder_keeps_the_encoders_cache_of_its_first_step():
    model, feeds = seq2seq()
    module = ptqflow.quantize(model, feeds, effort="fast")
    assert not any("note" in body for body in module.summary["bodies"].values())
    first, *later = module._samples.select(range(5))
    encoded = session(model).run(None, first.feed)[1]
    for number, batch in enumerate(later):
        np.testing.assert_array_equal(batch.feed["past_key_values.0.encoder.key"], encoded)
        assert batch.feed["past_key_values.0.decoder.key"].shape[1] == 4 + number
    # In evaluation, the quantized model keeps the cache that it computed itself.
    fed, quantized = [], sessions.Session(module._result.model)
    quantized.run = lambda feed, _, run=quantized.run: fed.append(feed) or run(feed)
    own, *_ = list(outputs_of(quantized, module._samples.select(range(5)), "Running"))
    assert not np.array_equal(own["present.0.encoder.key"], encoded)
    for feed in fed[1:]:
        assert np.array_equal(feed["past_key_values.0.encoder.key"], own["present.0.encoder.key"])


def test_a_decoder_that_only_reads_the_encoders_cache_is_not_given_an_empty_one():
    model, feeds = seq2seq(merged=False)
    with pytest.raises(ptqflow.InputError, match="lacks the encoder's keys and values"):
        ptqflow.quantize(model, feeds)

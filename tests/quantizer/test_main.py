"""The main path, called directly."""

from nets import Net, residual_net
from toy_costs import table_for_a_large_model

import ptqflow
from ptqflow.backends.targets import TARGETS
from ptqflow.core.options import QuantizeOptions
from ptqflow.graph.files import load_model, to_proto
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.main import quantize


def test_each_graph_of_a_set_is_quantized_as_it_would_be_alone():
    (net, encoder), head = residual_net(), Net((16,))
    decoder = head.model(head.linear(head.x, 16, 64))
    alone = {
        "encoder": ptqflow.quantize(encoder, net.feeds(8)),
        "decoder": ptqflow.quantize(decoder, None, mode="dynamic"),
    }
    graphs = {
        "encoder": Graph(load_model(encoder), QuantizeOptions(), alone["encoder"]._samples),
        "decoder": Graph(load_model(decoder), QuantizeOptions(mode="dynamic")),
    }
    results = quantize(graphs, TARGETS["x86"])
    assert {name: to_proto(result.model) for name, result in results.items()} == {
        name: module.mod for name, module in alone.items()
    }


def test_a_model_that_is_large_by_its_time_table_stays_near_the_fastest_solution(tmp_path):
    net, model = residual_net()
    profile = table_for_a_large_model("x86", tmp_path)
    summary = ptqflow.quantize(model, net.feeds(8), effort="fast", profile=profile).summary
    fastest, chosen = summary["outlook"]["front"][0], summary["predicted"]
    assert chosen["sqnr_db"] >= fastest["sqnr_db"] > 15
    assert chosen["speedup"] > 0.96 * fastest["speedup"]

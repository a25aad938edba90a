import math

import pytest

from ptqflow.core.time_table import RATES, TimeTable
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.costs.timing import Timing
from ptqflow.quantizer.profiling.probes import Probe


def counting(*rates):
    """A timing in which these rates cost 1, and the others nothing."""
    table = TimeTable(**{name: float(name in rates) for name in RATES})
    return Timing(table, lambda value: math.prod(value.shape.numpy()))


def test_a_layer_pays_for_each_multiply_add_at_its_own_kind_of_rate():
    graph = Probe(1, 16, 10, 10).conv(32, 3, stride=2).conv(32, 5, groups=32).model().graph
    dense, depthwise = layers_of(graph)
    for precision in ("float", "integer", "weights", "dynamic"):
        convs, others = counting(f"conv_{precision}"), counting(f"depthwise_{precision}")
        assert convs.layer(dense, precision) == 25 * 32 * 16 * 9
        assert others.layer(depthwise, precision) == 25 * 32 * 25
        assert convs.layer(depthwise, precision) == others.layer(dense, precision) == 0


def test_a_float_conv_pays_for_whole_blocks_of_channels():
    first, second = layers_of(Probe(1, 3, 1, 1).conv(24).conv(40).model().graph)
    assert counting("conv_float").layer(first, "float") == pytest.approx(3 * 32)
    assert counting("conv_float").layer(second, "float") == pytest.approx(32 * 48)


def test_dynamic_layers_share_the_measuring_of_their_input():
    probe = Probe(1, 5, 8)
    source = probe.last
    probe.matmul(8).last = source
    layers = layers_of(probe.matmul(8).model().graph)
    assert [counting("measure").layer(layer, "dynamic") for layer in layers] == [20, 20]


def test_a_silu_is_one_kernel_in_float_and_two_in_integers():
    probe = Probe(1, 16, 4, 4).conv(16).activation("Relu").conv(16).activation("Sigmoid")
    _, relu, _, gate, product = probe.model().graph
    kernels = counting("kernel")
    assert [kernels.node(node, False) for node in (relu, gate, product)] == [0, 1, 0]
    assert [kernels.node(node, True) for node in (relu, gate, product)] == [0, 1, 1]


def test_only_feature_maps_change_layout_at_a_conversion_even_without_shapes():
    image = Probe(1, 16, 9).conv(16).then("Tanh").last
    tokens = Probe(1, 4, 3, 16).matmul(16).then("Tanh").last
    image.shape = tokens.shape = None
    timing = Timing(
        TimeTable(**{name: float(name == "border_layout") for name in RATES}), lambda _: 7
    )
    assert (timing.quantizing(image), timing.dequantizing(image)) == (7, 7)
    assert (timing.quantizing(tokens), timing.dequantizing(tokens)) == (0, 0)


def test_a_product_of_two_activations_pays_for_its_multiply_adds():
    probe = Probe(3, 8, 8)
    (product,) = probe.then("MatMul", probe.last).model().graph
    assert counting("matmul_float").node(product, False) == 3 * 8**3

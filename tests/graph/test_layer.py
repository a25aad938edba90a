import numpy as np
import pytest
from nets import Net, session

from ptqflow.graph import patches
from ptqflow.graph.files import load_model
from ptqflow.graph.layer import layers_of


@pytest.mark.parametrize("seed", range(40))
def test_matrix_times_patches_is_the_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, group = int(rng.integers(1, 4)), int(rng.choice([1, 2, 6]))
    net = Net((6, *rng.integers(7, 11, rank).tolist()), batch=2, seed=seed)
    geometry = {"strides": rng.integers(1, 3, rank).tolist()}
    if seed % 4:
        geometry |= {
            "pads": rng.integers(0, 3, 2 * rank).tolist(),
            "dilations": rng.integers(1, 3, rank).tolist(),
        }
    else:
        geometry["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    model = net.model(net.conv(net.x, 6, 12, int(rng.integers(1, 4)), group, rank=rank, **geometry))
    feed, (layer,) = net.feeds(1)[0], layers_of(load_model(model).graph)
    (y,) = session(model).run(None, feed)
    positions = np.arange(patches.count_positions(layer, y))
    product = patches.RowReader(layer, 0)(feed["x"], positions) @ layer.matrix().swapaxes(1, 2)
    got = product.swapaxes(0, 1).reshape(len(positions), -1) + layer.bias()
    np.testing.assert_allclose(got, patches.output_rows(layer, y, positions), atol=1e-5)
    np.testing.assert_array_equal(layer.as_weight(layer.matrix()), layer.weight.const_value.numpy())

"""The blocked and the integer linear algebra, against numpy's."""

import numpy as np
import pytest

from ptqflow.quantizer.refinement.cholesky import BLOCK, Cholesky
from ptqflow.quantizer.refinement.gram import MIN_INTEGER_INPUTS, Gram

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(("groups", "size"), [(1, 2 * BLOCK + 7), (3, 9)])
def test_two_triangular_solves_invert_the_sorted_matrix(groups, size):
    rows = np.float32(RANDOM.normal(size=(groups, 4 * size, size)))
    H, B = rows.swapaxes(1, 2) @ rows, np.float32(RANDOM.normal(size=(groups, size, 5)))
    order = np.array([RANDOM.permutation(size) for _ in range(groups)])
    factor = Cholesky(H, order)
    solved = factor.solve(factor.solve(B.copy(), transposed=False), transposed=True)
    wanted = np.linalg.solve([h[np.ix_(o, o)] for h, o in zip(H, order, strict=True)], B)
    np.testing.assert_allclose(solved, wanted, atol=1e-4 * np.abs(wanted).max())


def test_integer_products_hold_for_columns_of_any_size():
    sizes = np.float32(np.geomspace(1e-6, 1e6, MIN_INTEGER_INPUTS))
    rows = np.float32(RANDOM.normal(size=(1, 2000, MIN_INTEGER_INPUTS)))
    errors, gram = rows[..., :3].copy(), Gram(rows * sizes)
    exact = rows[0].T @ rows[0]
    np.testing.assert_allclose(gram.matrix()[0] / np.outer(sizes, sizes), exact, atol=8)
    (cross,) = gram.cross(errors, [slice(None)])
    np.testing.assert_allclose(cross[0] / sizes[:, None], exact[:, :3], atol=8)

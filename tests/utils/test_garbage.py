import gc

import pytest

from ptqflow.utils.garbage import rare_collections


@pytest.mark.parametrize("first", [0, 700, 10**6])
def test_the_callers_setting_comes_back_even_after_an_error(first):
    thresholds = gc.get_threshold()
    gc.set_threshold(first, 9, 8)
    try:
        with pytest.raises(KeyError), rare_collections(), rare_collections():
            assert gc.get_threshold()[0] == (max(first, 50_000) if first else 0)
            raise KeyError
        assert gc.get_threshold()[:2] == (first, 9)
    finally:
        gc.set_threshold(*thresholds)

import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ptqflow.utils import parallel


@pytest.fixture(params=[1, 4], autouse=True)
def cores(request, monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: request.param)


def test_results_come_in_the_order_of_their_jobs():
    assert parallel.each(lambda n: n * n, range(100)) == [n * n for n in range(100)]
    assert parallel.together() == []


def test_jobs_nest_deeper_than_there_are_threads():
    def leaves(depth):
        return sum(parallel.each(leaves, [depth - 1] * 3)) if depth else 1

    assert leaves(6) == 3**6


def test_the_earliest_failure_is_raised_once_no_job_is_running():
    running, started, lock = set(), [], threading.Lock()

    def job(number):
        with lock:
            running.add(number)
            started.append(number)
        try:
            if number >= 5:
                raise ValueError(number)
        finally:
            running.discard(number)

    with pytest.raises(ValueError, match=r"^5$"):
        parallel.each(job, range(1000))
    assert not running
    assert len(started) < 20


def test_calls_that_overlap_keep_blas_on_one_thread_until_the_last_one_ends():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with parallel.single_threaded_blas():
        assert threads() == {1}
    with threadpool_limits(2, "blas"):
        before = threads()
        first, second = parallel.single_threaded_blas(), parallel.single_threaded_blas()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert threads() == {1}
        assert threads() == before

"""The rate limiter."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.services import PATIENCE, kill_shard, pid_of

import replaybank as rb
from replaybank.distributed import RateLimiter


def count_until_held(call):
    """Count the calls that pass before one times out."""
    for count in range(1000):
        try:
            call()
        except TimeoutError:
            return count
    raise AssertionError("the limiter never held a call")


def hasty(service, number, **options):
    """A client that waits only briefly for the limiter, and as long as ever for a shard."""
    client = service.writer(number, **options)
    for allowance in (client._sender._allowance, client._drawer._allowance):
        allowance.patience = 0.3
    return client


def test_each_side_stops_at_the_tolerance_and_preloading_earns_nothing(serve):
    limiter = RateLimiter(min_size=50, samples_per_insert=4, tolerance=40)
    service = serve(rb.ItemBuffer, 10_000, example=0, writers=2, shards=2, limiter=limiter)
    client = hasty(service, 0)

    client.extend(np.arange(49))
    client.flush()
    assert not service.can_sample()
    with pytest.raises(TimeoutError, match="there are 49 steps"):
        client.sample(10)
    # One step to `min_size`, and then 40 / 4.
    assert count_until_held(lambda: client.add(0)) == 11
    assert len(service) == 60
    assert count_until_held(lambda: client.sample(10)) == 8

    with service.writer(1, metered=False) as loader:
        loader.extend(np.arange(3000))
    assert count_until_held(lambda: client.sample(10)) == 0
    assert count_until_held(lambda: client.add(0)) == 20
    assert len(service) == 3080

    # Calls beyond the tolerance take turns.
    assert count_until_held(lambda: client.sample(500)) == 1
    assert count_until_held(lambda: client.extend(np.arange(500))) == 1

    # The writers are ahead, but the data is gone: they must be let through.
    for shard in range(2):
        kill_shard(service, shard)
    with service.writer(0) as writer:
        writer.extend(np.arange(50))
    assert service.sample(10).mask.all()


def test_ratio_holds_between_free_running_clients_after_a_preload(serve):
    limiter = RateLimiter(min_size=100, samples_per_insert=2, tolerance=64)
    service = serve(rb.ItemBuffer, 10_000, example=0, writers=2, limiter=limiter)
    with service.writer(0, metered=False) as loader:
        loader.extend(np.arange(2000))
    # A limiter that is killed starts again at 0, and finds out that the service is past `min_size`.
    os.kill(pid_of(service._actors.gate), signal.SIGKILL)
    written, gaps, lock = [0], [], threading.Lock()

    def write(number):
        with service.writer(number) as writer:
            for item in range(400):
                writer.add(item)
                with lock:
                    written[0] += 1

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, number) for number in range(2)]
        for batches in range(1, 101):
            service.sample(16)
            gaps.append(2 * written[0] - 16 * batches)
        for writer in writers:
            writer.result(PATIENCE)

    # The tolerance, a quarter of it taken in advance, and one uncounted step of each writer.
    assert np.abs(gaps).max() <= 64 + 16 + 4
    assert len(service) == 2800


def test_short_lived_clients_keep_the_ratio_and_threads_do_not_hold_each_other_up(serve):
    limiter = RateLimiter(min_size=1, samples_per_insert=1, tolerance=200)
    service = serve(rb.ItemBuffer, 10_000, example=0, limiter=limiter)
    with service.writer(0, metered=False) as loader:
        loader.add(0)

    def write():
        with hasty(service, 0) as writer:
            writer.extend(np.arange(10))

    # A new client for each call, as a Ray task would get.
    assert count_until_held(lambda: hasty(service, 0).sample(10)) == 20
    assert count_until_held(write) == 40

    with ThreadPoolExecutor(30) as pool:
        # The learner's own flush must not wait for the write that waits for the learner.
        service._sender._allowance.patience = 10
        held = pool.submit(service.add, 0)
        time.sleep(0.3)
        service.flush()
        assert not held.done()
        service.sample(500)
        held.result(PATIENCE)

        # One after the other, these would wait 30 times 0.3 seconds.
        client = hasty(service, 0)
        for call in (lambda: client.sample(10), lambda: client.extend(np.arange(1000))):
            count_until_held(call)
            start, calls = time.monotonic(), [pool.submit(call) for _ in range(30)]
            assert all(isinstance(one.exception(PATIENCE), TimeoutError) for one in calls)
            assert time.monotonic() - start < 6

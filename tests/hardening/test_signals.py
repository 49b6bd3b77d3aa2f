"""A real signal, unlike a traced line, can come just after a `with` block's `__enter__`. It does on Python 3.14."""

import signal
import threading

import numpy as np
import pytest

import replaybank as rb


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("call", ["cut", "ids", "mixture"])
def test_ctrl_c_at_any_moment_leaves_the_buffer_to_other_threads(shared, call):
    buffer = rb.SequenceBuffer(4, example=np.int32(0), shared=shared)
    buffer.add(np.int32(1))
    mixture = rb.Mixture([buffer], [1])
    use = (lambda: mixture.sample(1, 1)) if call == "mixture" else getattr(buffer, call)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for number in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 2e-5 + 1e-7 * (number % 500))
                while True:
                    use()
            except KeyboardInterrupt:
                pass
    finally:
        signal.signal(signal.SIGALRM, before)
    other = threading.Thread(target=buffer.clear, daemon=True)
    other.start()
    other.join(10)
    assert not other.is_alive()

"""The fuzzers' harness notices what it is there to notice."""

import os

import numpy as np
import pytest
from support.limits import CAN_CAP_MEMORY, run_limited


def hang():
    while True:
        pass


def crash():
    os.abort()


def hoard():
    return len(np.empty(3 << 30, np.uint8))


@pytest.mark.parametrize(
    ("function", "sign"), [(hang, "SIGXCPU"), (crash, "SIGABRT"), (hoard, "MemoryError")]
)
def test_a_hang_a_crash_and_a_huge_allocation_fail_and_name_their_place(function, sign):
    if function is hoard and not CAN_CAP_MEMORY:
        pytest.skip("This system does not limit a process's memory.")
    with pytest.raises(AssertionError, match=sign) as caught:
        run_limited(function, cpu_seconds=1)
    assert f"in {function.__name__}" in str(caught.value)

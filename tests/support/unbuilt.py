"""Skips JAX and PyTorch in the tests of what only the host has so far.

Take a module off the list once the device engine passes it. When none is left, delete this file, its import in
tests/buffers/conftest.py, tests/buffers/test_unbuilt.py and src/replaybank/device/unbuilt.py.
"""

import pytest

HOST_ONLY = {"test_agents", "test_chunks", "test_episodes_and_periods", "test_future_ids", "test_unread"}


@pytest.fixture(autouse=True)
def skip_unbuilt(request):
    waits = request.path.stem in HOST_ONLY and "runtime" in request.fixturenames
    if waits and not request.getfixturevalue("runtime").is_host:
        pytest.skip("only the host has this so far")

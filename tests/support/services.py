"""Helpers for the tests of the Ray service."""

import os
import signal
import time
from contextlib import contextmanager

import numpy as np

import replaybank as rb

PATIENCE = 120


def until(condition):
    """Wait for something that another process does."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def chain(first, stop):
    """Steps `first > first + 1` up to `stop`, each with reward 1, that end no episode."""
    obs = np.arange(first, stop)
    return rb.Step(obs, obs, np.ones(len(obs)), obs + 1, np.zeros(len(obs), bool))


def link(obs):
    """One step of a `chain`."""
    return rb.Step(obs, obs, 1.0, obs + 1, False)


def pid_of(remote):
    import ray

    return ray.get(remote.actor.__ray_call__.remote(lambda _: os.getpid()), timeout=PATIENCE)


def kill_shard(service, shard):
    os.kill(pid_of(service._shards[shard]), signal.SIGKILL)


@contextmanager
def frozen_shard(service, shard):
    """Stop a shard's process for a while, and give its id."""
    pid = pid_of(service._shards[shard])
    os.kill(pid, signal.SIGSTOP)
    try:
        yield pid
    finally:
        if os.path.exists(f"/proc/{pid}"):
            os.kill(pid, signal.SIGCONT)

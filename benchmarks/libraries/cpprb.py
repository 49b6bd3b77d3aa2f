"""cpprb. Its `next_of` and `stack_compress` save memory at a cost in time, so they are off unless said."""

from collections.abc import Callable
from typing import Any

import cpprb
import numpy as np

from benchmarks import data
from benchmarks.data import BATCH
from benchmarks.harness import Contender
from replaybank import Step

NAME = "cpprb"


def _layout(steps: Step) -> dict[str, dict[str, Any]]:
    fields = data.columns(data.example(steps))
    return {name: {"shape": value.shape or 1, "dtype": value.dtype} for name, value in fields.items()}


def filled(steps: Step, capacity: int | None = None) -> cpprb.ReplayBuffer:
    capacity = capacity or steps.reward.size
    buffer = cpprb.ReplayBuffer(capacity, _layout(steps))
    for lap in data.laps(steps, capacity):
        buffer.add(**data.columns(data.flat(lap)))
    data.expect_size(buffer.get_stored_size(), capacity)
    return buffer


def _sampler(name: str, buffer: cpprb.ReplayBuffer, steps: Step, batch: int) -> Contender:
    return Contender(
        name, lambda: buffer.sample(batch), check=lambda got: data.expect_transitions(got, steps, batch)
    )


def sample(steps: Step, batch: int, capacity: int | None = None) -> Contender:
    return _sampler(NAME, filled(steps, capacity), steps, batch)


def sample_shared_frames(steps: Step, batch: int, capacity: int) -> Contender:
    """Keep each frame once. cpprb then needs the stack on the last axis, and word of each episode's end."""
    steps = steps._replace(obs=np.moveaxis(steps.obs, 1, -1), next_obs=np.moveaxis(steps.next_obs, 1, -1))
    layout = _layout(steps)
    del layout["next_obs"]
    buffer = cpprb.ReplayBuffer(capacity, layout, next_of="obs", stack_compress="obs")
    for lap in data.laps(steps, capacity):
        bounds = np.union1d([0, len(lap.reward)], np.flatnonzero(data.done(lap)) + 1)
        for episode in map(slice, bounds, bounds[1:]):
            buffer.add(**data.columns(data.part(lap, episode)))
            buffer.on_episode_end()
    data.expect_size(buffer.get_stored_size(), capacity)
    return _sampler("cpprb, frames shared", buffer, steps, batch)


def add(steps: Step, tape: Step) -> Contender:
    # Without compression or n-step sums, `on_episode_end` has nothing to do and is left out.
    buffer, fields = filled(steps), data.looped(map(data.columns, data.one_by_one(tape)))
    return Contender(NAME, lambda: buffer.add(**fields()))


def prioritized(steps: Step, initial: np.ndarray, updates: np.ndarray) -> Contender:
    # `check_for_update`, its guard against late updates, stays off.
    buffer = cpprb.PrioritizedReplayBuffer(steps.reward.size, _layout(steps), alpha=data.ALPHA)
    buffer.add(priorities=initial, **data.columns(steps))
    update = data.looped(updates)

    def call() -> dict[str, np.ndarray]:
        batch = buffer.sample(BATCH, data.BETA)
        buffer.update_priorities(batch["indexes"], update())
        return batch

    return Contender(NAME, call, check=lambda got: data.expect_transitions(got, steps, BATCH))


def between_processes(steps: Step, capacity: int, context: Any) -> cpprb.MPReplayBuffer:
    """It cannot share frames. Of its two backends, the default is the one that frees itself."""
    buffer = cpprb.MPReplayBuffer(capacity, _layout(steps), ctx=context)
    for lap in data.laps(steps, capacity):
        buffer.add(**data.columns(lap))
    data.expect_size(buffer.get_stored_size(), capacity)
    return buffer


def actor(buffer: cpprb.MPReplayBuffer, tape: Step, held_back: int = 0) -> Callable[[], object]:
    """Return a call that adds the next step.

    With `held_back`, steps gather in a buffer of the actor's own and are handed over that many at a time, as in
    cpprb's Ape-X example. That takes the lock less often, and the learner sees steps later.
    """
    fields = data.looped(map(data.columns, data.one_by_one(tape)))
    if not held_back:
        return lambda: buffer.add(**fields())
    local, countdown = cpprb.ReplayBuffer(held_back, _layout(tape)), data.looped(range(1 - held_back, 1))

    def add() -> None:
        local.add(**fields())
        if countdown() == 0:
            buffer.add(**local.get_all_transitions())

    return add

"""Chunks, whole episodes and rare starts on the host."""

from dataclasses import replace
from functools import partial

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.data import FULL, LENGTH, WINDOWS
from benchmarks.harness import Contender, Role, Row, Run

CHUNKS, HORIZON, FRAME = 64, 16, (96, 96, 3)
DEMONSTRATION_STEPS = 25_000
"""About as many as the Push-T demonstrations that diffusion policies are trained on."""

EPISODES, LONGEST = 32, data.EPISODE_LENGTHS[1]
FALLEN = 1e-5


def chunks(run: Run) -> list[Contender]:
    from benchmarks.libraries import plain_numpy

    size, rng = run.size(DEMONSTRATION_STEPS, 2**10), np.random.default_rng(0)
    steps = data.episodes(size)
    frames, actions = rng.integers(1, 256, (size, *FRAME), np.uint8), steps.action
    buffer = rb.SequenceBuffer(size, seed=0)
    buffer.extend({"obs": frames, "action": actions}, done=data.done(steps))
    offsets = {"obs": [-1, 0], "action": range(-1, HORIZON - 1)}
    history, horizon = np.array(offsets["obs"]), np.array(offsets["action"])

    def by_hand(take: bool) -> dict[str, np.ndarray]:
        """It knows nothing of episodes, and gives no mask."""
        index = rng.integers(1, size - HORIZON, (CHUNKS, 1))
        if take:
            return {"obs": frames.take(index + history, 0), "action": actions.take(index + horizon, 0)}
        return {"obs": frames[index + history], "action": actions[index + horizon]}

    def check(got: dict[str, np.ndarray]) -> None:
        data.expect({"obs": got["obs"]}, {"obs": frames[0]}, CHUNKS, 2)
        data.expect({"action": got["action"]}, {"action": actions[0]}, CHUNKS, HORIZON)

    return [
        Contender(
            "replaybank",
            lambda: buffer.sample_chunks(CHUNKS, offsets, margin=(0, 7)).data,
            "ours",
            check=check,
        ),
        Contender("NumPy indexing", partial(by_hand, take=False), check=check),
        Contender("NumPy take", partial(by_hand, take=True), check=check),
        plain_numpy.floor(2 * frames[0].nbytes + HORIZON * actions[0].nbytes, CHUNKS, frames.nbytes),
    ]


def _episodes(steps: rb.Step, laps: int = 1) -> Contender:
    buffer = rb.SequenceBuffer(laps * steps.reward.size, seed=0)
    for _ in range(laps):
        buffer.extend(data.row(steps), done=data.done(steps))
    following = data.looped((data.row(step), data.done(step)) for step in data.one_by_one(data.tape()))

    def call() -> rb.Windows:
        row, done = following()
        buffer.add(row, done=done)
        return buffer.sample(EPISODES, LONGEST, "episode")

    def check(got: rb.Windows) -> None:
        assert got.first[:, 0].all() and got.done.any(axis=1).all(), "A window is no whole episode."

    return Contender("replaybank", call, "ours", check=check)


def whole_episodes(run: Run) -> list[Contender]:
    from benchmarks.libraries import torchrl

    steps = data.episodes(run.size(FULL))
    return [_episodes(steps), torchrl.add_and_episodes(steps, data.tape(), EPISODES, LONGEST)]


def episodes_at_ten_times(run: Run) -> list[Contender]:
    """The peer is the same call on a buffer of a tenth the size."""
    steps = data.episodes(run.size(FULL))
    return [_episodes(steps, laps=10), replace(_episodes(steps), name="replaybank, 2**20 steps", role="peer")]


def fallen_priorities(run: Run) -> list[Contender]:
    """The last steps of an episode start no `"within"` window, so they keep the priority of a new step.

    The peer is the same loop on a buffer in which no priority has fallen.
    """
    steps = data.episodes(run.size(FULL))
    like = data.row(data.example(steps))

    def contender(name: str, role: Role, priority: float) -> Contender:
        buffer = rb.SequenceBuffer(steps.reward.size, sampler=rb.Prioritized(1.0, data.BETA), seed=0)
        buffer.extend(data.row(steps), done=data.done(steps))
        starts = buffer.ids(margin=(0, LENGTH - 1))
        buffer.update_priorities(starts, np.full(len(starts), priority, np.float32))
        priorities = np.full(WINDOWS, priority, np.float32)

        def call() -> rb.Windows:
            windows = buffer.sample(WINDOWS, LENGTH, "within")
            buffer.update_priorities(windows.start, priorities)
            return windows

        return Contender(name, call, role, check=lambda got: data.expect(got.data, like, WINDOWS, LENGTH))

    return [contender("replaybank", "ours", FALLEN), contender("replaybank, at the start", "peer", 1.0)]


ROWS = [
    Row("Host: 64 chunks of two 96 x 96 frames and 16 actions", chunks, speedup=1),
    Row("Host: add + 32 whole episodes", whole_episodes, speedup=5),
    Row("Host: add + 32 whole episodes, at ten times the size", episodes_at_ten_times, speedup=1),
    Row("Host: 'within' windows after priorities have fallen to 1e-5", fallen_priorities, speedup=1 / 3),
]

"""Reading the steps out of any SB3 buffer, and dividing them among another number of envs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import optree
from stable_baselines3.common import buffers

from replaybank.core.ids import env_shift, from_words
from replaybank.core.records import Step, Tree
from replaybank.host import replay

TIMEOUT = "TimeLimit.truncated"
"""The key of an info by which SB3 tells a time limit from a termination."""


@dataclass
class StoredSteps:
    """A buffer's steps in flat arrays. A position is an index into them.

    Attributes:
        steps: The arrays. Here `terminated` is SB3's `done`, and `extras` is the infos or None.
        envs: For each env, the positions of its steps, oldest first.
        cut: For each position, whether its episode stops there although no flag says so.
        next_shift: How far after a step's position its `next_obs` lies.
    """

    steps: Step
    envs: list[np.ndarray]
    cut: np.ndarray
    next_shift: int = 0

    @classmethod
    def of(cls, other: buffers.ReplayBuffer) -> Self:
        """Read a buffer that is not empty, of SB3's classes or of this package's."""
        inner, infos = getattr(other, "buffer", None), getattr(other, "infos", None)
        if isinstance(inner, replay.ReplayBuffer):
            stored = cls._of_replaybank(inner, infos)
        else:
            stored = cls._of_arrays(other, infos)
        stored.cut[[positions[-1] for positions in stored.envs if len(positions)]] = True
        return stored

    @classmethod
    def _of_replaybank(cls, buffer: replay.ReplayBuffer, infos: Any) -> Self:
        ids, count = buffer.ids(), buffer.num_envs or 1
        windows = buffer.get_sequences(ids, 1).map(lambda leaf: leaf[:, 0] if leaf.ndim > 1 else leaf)
        steps = windows.data._replace(
            terminated=windows.data.terminated | windows.data.truncated,
            extras=None if infos is None else infos.reshape(-1)[windows.data.extras],
        )
        starts = np.searchsorted(from_words(ids) >> env_shift(count), np.arange(1, count))
        return cls(steps, np.split(np.arange(len(ids)), starts), windows.done & ~steps.terminated)

    @classmethod
    def _of_arrays(cls, other: buffers.ReplayBuffer, infos: Any) -> Self:
        # With optimize_memory_usage, `next_obs` is the next slot's `obs`, so the newest has overwritten the oldest.
        shared = other.optimize_memory_usage
        size = other.size() - (shared and other.full)
        slots = np.arange(other.pos - size, other.pos) % other.buffer_size
        next_obs = other.observations if shared else other.next_observations
        arrays: Any = Step(
            other.observations,
            other.actions,
            other.rewards,
            next_obs,
            other.dones != 0,
            other.timeouts,
            infos,
        )
        steps: Any = optree.tree_map(lambda leaf: leaf.reshape(other.dones.size, *leaf.shape[2:]), arrays)
        envs = [slots * other.n_envs + env for env in range(other.n_envs)]
        return cls(steps, envs, np.zeros(other.dones.size, bool), shared * other.n_envs)

    def divided(self, in_line: np.ndarray, slots: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Divide the newest steps that fit among envs of `slots` steps each, keeping runs of steps together.

        Args:
            in_line: The numbers of all receiving envs. If the division is uneven, the first get one step more.
            slots: How many steps each of them keeps.

        Yields:
            For each write, a position for every env, and a mask of the envs that take part.
        """
        count = len(in_line)
        ages = np.concatenate([np.arange(len(positions))[::-1] for positions in self.envs])
        order = np.concatenate(self.envs)[np.sort(np.argsort(ages, kind="stable")[: count * slots])]
        rows, left_over = divmod(len(order), count)
        has_more = np.isin(np.arange(count), in_line[:left_over])
        ends = np.cumsum(rows + has_more)
        if left_over:
            yield order[np.where(has_more, ends - rows - 1, 0)], has_more
        for row in range(-rows, 0):
            yield order[ends + row], np.ones(count, bool)

    def row(self, positions: np.ndarray) -> tuple[Any, ...]:
        """Return the arguments of SB3's `add` for the steps at `positions`."""
        obs, action, reward, next_obs, done, timeout, infos = self.steps
        return (
            _take(obs, positions),
            _take(next_obs, (positions + self.next_shift) % len(done)),
            action[positions],
            reward[positions],
            done[positions],
            [{**({} if infos is None else infos[at]), TIMEOUT: bool(timeout[at])} for at in positions],
        )


def _take(obs: Tree, positions: np.ndarray) -> Tree:
    return optree.tree_map(lambda leaf: leaf[positions], obs)

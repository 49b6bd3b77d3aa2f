"""Each way of reading a buffer: how to call it, and the row that the model expects for a start."""

from dataclasses import dataclass

import numpy as np

from replaybank import Hindsight
from support.trees import stack, zeros_like


@dataclass(frozen=True)
class Item:
    """`ItemBuffer.sample`."""

    length = 1
    boundaries = "cross"

    def sample(self, buffer, batch_size, **options):
        return buffer.sample(batch_size, **options)

    def get(self, buffer, ids, **options):
        return buffer.get(ids, **options)

    def can_sample(self, buffer):
        return buffer.can_sample()

    def row(self, model, entry, goal=None):
        return {"data": entry.data if entry else zeros_like(model.example), "mask": entry is not None}


@dataclass(frozen=True)
class NStep(Item):
    """`ReplayBuffer.sample`."""

    n_step: int = 1
    gamma: float = 0.5
    hindsight: Hindsight | None = None

    def sample(self, buffer, batch_size, **options):
        return buffer.sample(batch_size, **vars(self), **options)

    def get(self, buffer, ids, **options):
        return buffer.get(ids, **vars(self), **options)

    def goals(self, model, entry):
        """The chance of each step whose `next_obs` may give the goal; under None, that of no new goal."""
        hindsight, future = self.hindsight, model.rest_of_episode(entry)
        decay = self.gamma if hindsight.decay is None else hindsight.decay
        masses = {
            "future": dict.fromkeys(future, 1.0),
            "final": {future[-1]: 1.0},
            "episode": dict.fromkeys(model.episode(entry), 1.0),
            "geometric": {later: decay**distance for distance, later in enumerate(future)},
        }[hindsight.strategy]
        scale = hindsight.ratio / sum(masses.values())
        return {None: 1 - hindsight.ratio} | {later: mass * scale for later, mass in masses.items()}

    def relabel(self, step, goal):
        def call(function):
            arguments = [step.next_obs["achieved_goal"], goal, step.extras][: 2 + self.hindsight.with_extras]
            return np.asarray(function(*stack([arguments])))[0]

        return step._replace(
            obs=step.obs | {"desired_goal": goal},
            next_obs=step.next_obs | {"desired_goal": goal},
            reward=call(self.hindsight.reward_fn),
            terminated=call(self.hindsight.terminated_fn)
            if self.hindsight.terminated_fn
            else step.terminated,
        )

    def row(self, model, entry, goal=None):
        if entry is None:
            return zeros_like(self._sum([model.example], False))
        steps = []
        for later in model.rest_of_episode(entry, self.n_step):
            steps.append(
                self.relabel(later.data, goal.data.next_obs["achieved_goal"]) if goal else later.data
            )
            if steps[-1].terminated:
                break
        return self._sum(steps, later.done)

    def _sum(self, steps, ends):
        terminated = bool(steps[-1].terminated)
        reward = np.float32(sum(self.gamma**k * np.float64(step.reward) for k, step in enumerate(steps)))
        return {
            "obs": steps[0].obs,
            "action": steps[0].action,
            "reward": reward,
            "next_obs": steps[-1].next_obs,
            "terminated": terminated,
            "done": ends or terminated,
            "discount": np.full_like(reward, 0 if terminated else self.gamma ** len(steps)),
            "steps": np.int32(len(steps)),
            "extras": steps[0].extras,
            "mask": True,
        }


@dataclass(frozen=True)
class Window:
    """`SequenceBuffer.sample` and `ReplayBuffer.sample_sequences`."""

    length: int
    boundaries: str = "cross"

    def sample(self, buffer, batch_size, **options):
        method = getattr(buffer, "sample_sequences", buffer.sample)
        return method(batch_size, self.length, self.boundaries, **options)

    def get(self, buffer, ids, **options):
        return getattr(buffer, "get_sequences", buffer.get)(ids, self.length, self.boundaries, **options)

    def can_sample(self, buffer):
        return buffer.can_sample(self.length, self.boundaries)

    def row(self, model, entry, goal=None):
        real = model.window(entry, self.length, self.boundaries) if entry else []
        rows = [
            {"data": e.data, "first": e.first, "done": e.done, "ids": np.int32(e.id), "mask": True}
            for e in real
        ]
        padding = {
            "data": model.example,
            "first": False,
            "done": False,
            "ids": np.int32([0, 0]),
            "mask": False,
        }
        return stack(rows + [zeros_like(padding)] * (self.length - len(real)))

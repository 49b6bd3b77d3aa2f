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

    def sample_ids(self, buffer, batch_size):
        return buffer.sample_ids(batch_size)

    def can_sample(self, buffer):
        return buffer.can_sample()

    def shares(self, model):
        return model.shares(self.length, self.boundaries)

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
            if steps[-1].terminated.all():
                break
        return self._sum(steps, later.done)

    def _sum(self, steps, ends):
        # `terminated` is one flag, or one for each agent.
        reward, terminated = 0.0, np.False_
        for k, step in enumerate(steps):
            reward = reward + np.where(terminated, 0, self.gamma**k * np.float64(step.reward))
            terminated = terminated | step.terminated
        reward = np.float32(reward)
        return {
            "obs": steps[0].obs,
            "action": steps[0].action,
            "reward": reward,
            "next_obs": steps[-1].next_obs,
            "terminated": terminated,
            "done": ends or bool(steps[-1].terminated.all()),
            "discount": np.full_like(reward, np.where(terminated, 0, self.gamma ** len(steps))),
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

    def sample_ids(self, buffer, batch_size):
        return buffer.sample_ids(batch_size, self.length, self.boundaries)

    def can_sample(self, buffer):
        return buffer.can_sample(self.length, self.boundaries)

    def shares(self, model):
        return model.shares(self.length, self.boundaries)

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


def at_path(tree, path):
    for key in path.split("/") if path else ():
        tree = (
            getattr(tree, key)
            if hasattr(tree, "_fields")
            else tree[key if isinstance(tree, dict) else int(key)]
        )
    return tree


@dataclass(frozen=True, eq=False)
class Chunk(Item):
    """`sample_chunks`."""

    offsets: dict
    pad: str = "edge"
    margin: tuple = (0, 0)

    def sample(self, buffer, batch_size, **options):
        return buffer.sample_chunks(batch_size, self.offsets, pad=self.pad, margin=self.margin, **options)

    def get(self, buffer, ids, **options):
        return buffer.get_chunks(ids, self.offsets, pad=self.pad, **options)

    def sample_ids(self, buffer, batch_size):
        return buffer.sample_ids(batch_size, margin=self.margin)

    def can_sample(self, buffer):
        return buffer.can_sample(margin=self.margin)

    def shares(self, model):
        return model.chunk_shares(*self.margin)

    def row(self, model, entry, goal=None):
        episode = model.episode(entry) if entry else []

        def at(path, offset):
            place = episode.index(entry) + offset if entry else -1
            valid = 0 <= place < len(episode)
            if not valid and (self.pad == "zero" or not entry):
                return zeros_like(at_path(model.example, path)), False
            return at_path(episode[min(max(place, 0), len(episode) - 1)].data, path), valid

        found = {
            path: at(path, own) if isinstance(own, int) else stack([at(path, offset) for offset in own])
            for path, own in self.offsets.items()
        }
        data, valid = ({path: both[part] for path, both in found.items()} for part in (0, 1))
        return {"data": data, "valid": valid, "mask": entry is not None}

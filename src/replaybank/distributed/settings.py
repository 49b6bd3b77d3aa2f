"""What a service stores, and how its envs are divided among writers and shards."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from replaybank.checkpoint.structure import example_of
from replaybank.core.chunks import Paths
from replaybank.core.config import UNIFORM, Config, thaw
from replaybank.core.layout import Layout
from replaybank.core.options import KEEPS_PRIORITIES, Recent
from replaybank.core.records import Tree
from replaybank.core.steps import StepLayout
from replaybank.host.buffer import engine_of
from replaybank.host.items import ItemBuffer
from replaybank.host.replay import ReplayBuffer
from replaybank.host.sequences import SequenceBuffer

# For the estimate of a shard's memory.
_EPISODE_BYTES = 16  # What a step of an episode needs besides its fields.
_PRIORITY_BYTES = 16  # A step's priority and its share of the sum tree.
_EPISODE_STEPS = 50  # The length of episode that is assumed. Each has its first observation stored whole.


@dataclass(frozen=True)
class Settings:
    """A service's arguments, of which every client and shard has a copy.

    Attributes:
        kind: The class of the host buffers.
        config: The options of the one buffer that the shards make up. Its envs are the writers', writer after writer.
        num_envs: The env axis of one writer's writes, if they have one.
    """

    kind: Any
    config: Config
    num_envs: int | None
    writers: int
    shards: int
    example: Tree

    def checked(self) -> "Settings":
        """Check a user's arguments together, and return them as shards and clients take them."""
        kind, config = self.kind, self.config
        if not isinstance(kind, type) or kind not in (ItemBuffer, SequenceBuffer, ReplayBuffer):
            raise TypeError(
                f"kind: expected the class ItemBuffer, SequenceBuffer or ReplayBuffer, got {kind!r}."
            )
        if self.example is None:
            raise TypeError("example: expected one item, row or step, got None. Writers check against it.")
        if kind is not ReplayBuffer and (config.frame_stack, config.stack_axis) != (1, 0):
            raise ValueError(f"frame_stack: expected only with ReplayBuffer, got it with {kind.__name__}.")
        if self.shards > self.writers:
            raise ValueError(
                f"shards: expected at most writers={self.writers}, as each writes to one, got {self.shards}."
            )
        config = config.for_items() if kind is ItemBuffer else config
        # The user's example may hold a framework's tensors. Shards and clients get one of NumPy arrays.
        return replace(self, config=config, example=example_of(self.layout))

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    def writers_of(self, shard: int) -> range:
        return range(shard * self.writers // self.shards, (shard + 1) * self.writers // self.shards)

    def locate(self, writer: int) -> tuple[int, slice]:
        """Return a writer's shard, and its envs there."""
        shard, envs = ((writer + 1) * self.shards - 1) // self.writers, self.num_envs or 1
        first = (writer - self.writers_of(shard).start) * envs
        return shard, slice(first, first + envs)

    def shard_config(self, shard: int) -> Config:
        """Return the options under which a shard's envs behave as they would in the one buffer."""
        whole, sampler = self.config, self.config.sampler
        envs = len(self.writers_of(shard)) * (self.num_envs or 1)
        if isinstance(sampler, Recent):
            sampler = Recent(
                sampler.newest and min(whole.per_env(sampler.newest), whole.slots) * envs,
                sampler.half_life and sampler.half_life * envs / whole.envs,
                period=sampler.period,
            )
        return replace(whole, capacity=whole.slots * envs, num_envs=envs, min_size=1, sampler=sampler)

    def shard_bytes(self, shard: int) -> int:
        """Estimate the memory of a shard's buffer when it is full, less its compressed frames, of unknown size."""
        config, layout = self.shard_config(shard), self.one_writer.row_format.stored_layout
        step, per_env = sum(field.nbytes for field in layout.fields), 0
        if isinstance(layout, StepLayout):
            obs = [field.nbytes for field in layout.parts.obs.fields]
            frames = sum(nbytes // stack.parts for nbytes, stack in zip(obs, layout.stacks, strict=True))
            step += frames - 2 * sum(obs)  # Of `obs` and `next_obs`, only the new frames are stored.
            per_env = layout.depth * step + (2 + config.slots // _EPISODE_STEPS) * sum(obs)
        if self.kind is not ItemBuffer:
            step += _EPISODE_BYTES
        if isinstance(config.sampler, KEEPS_PRIORITIES):
            step += _PRIORITY_BYTES
        return config.envs * (config.slots * step + per_env)

    def build(self, config: Config, seed: Any = None) -> Any:
        options = {"sampler": config.sampler, "seed": seed, "compress": config.compress}
        if self.kind is ReplayBuffer:
            options.update(frame_stack=thaw(config.frame_stack), stack_axis=thaw(config.stack_axis))
        return self.kind(config.capacity, config.num_envs, example=self.example, **options)

    @cached_property
    def one_writer(self) -> Any:
        """An empty store with the envs of one writer. Its `checker` checks, packs and unpacks the writes."""
        config = replace(self.config, capacity=1, num_envs=self.num_envs, min_size=1, sampler=UNIFORM)
        return engine_of(self.build(config)).opened()

    @cached_property
    def layout(self) -> Layout:
        return self.one_writer.layout

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.layout)

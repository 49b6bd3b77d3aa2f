"""What a service stores, and how its envs are divided among writers and shards."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from replaybank.core.config import Config, thaw
from replaybank.core.layout import Layout
from replaybank.core.options import Recent
from replaybank.core.records import Tree
from replaybank.host.packing import Packer
from replaybank.host.replay import ReplayBuffer


@dataclass(frozen=True)
class Blueprint:
    """The same in every client and shard.

    Attributes:
        kind: The class of the host buffers.
        config: Of the one buffer that the shards make up. Its envs are the writers', writer after writer.
        num_envs: Of one writer.
    """

    kind: Any
    config: Config
    num_envs: int | None
    writers: int
    shards: int
    example: Tree

    def __reduce__(self) -> tuple[Any, ...]:
        return Blueprint, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    def writers_of(self, shard: int) -> range:
        return range(shard * self.writers // self.shards, (shard + 1) * self.writers // self.shards)

    def place(self, writer: int) -> tuple[int, slice]:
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
            )
        return replace(whole, capacity=whole.slots * envs, num_envs=envs, min_size=1, sampler=sampler)

    def build(self, config: Config, seed: Any = None) -> Any:
        options = {"sampler": config.sampler, "example": self.example, "seed": seed}
        if self.kind is ReplayBuffer:
            options.update(frame_stack=thaw(config.frame_stack), stack_axis=thaw(config.stack_axis))
        return self.kind(config.capacity, config.num_envs, **options)

    @cached_property
    def _one_writer(self) -> Any:
        config = Config(
            1, self.num_envs, frame_stack=self.config.frame_stack, stack_axis=self.config.stack_axis
        )
        return self.build(config)._opened()

    @cached_property
    def layout(self) -> Layout:
        return self._one_writer.layout

    @cached_property
    def packer(self) -> Packer:
        """Checks and packs the writes of one writer."""
        return self._one_writer.packer

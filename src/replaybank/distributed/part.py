"""A shard's buffer as one part of a larger one: writes to some of its envs, and what a joint draw needs to know."""

from typing import Any

import numpy as np
from numpy import ndarray

from replaybank.core.ids import NULL, from_words, written_ids
from replaybank.core.starts import Starts
from replaybank.distributed.packing import Packer
from replaybank.host.buffer import Buffer, engine_of
from replaybank.host.samplers.drawing import log_start_mass


class Part:
    """Works on a buffer that has its layout, with writes from `packer`. The caller lets one thread in at a time."""

    def __init__(self, buffer: Buffer, packer: Packer) -> None:
        self._engine, self._checker = engine_of(buffer), packer.checker
        self._store, self._sampler = self._engine.opened(), self._engine.sampler

    @property
    def heads(self) -> ndarray:
        """The id that each env's next step will get."""
        return self._engine.heads

    def write(self, envs: slice, packed: bytes) -> None:
        """Store in a writer's envs what `Packer.one` or `many` made."""
        self._store.extend(self._checker.unpack, [packed], envs.start)

    def arrays(self, envs: slice, arrays: list[ndarray]) -> None:
        """Store in a writer's envs what `Packer.check_many` returned."""
        self._engine.append_arrays(self._checker, arrays, first_env=envs.start)

    def prioritize(self, envs: slice, written: ndarray, values: ndarray) -> None:
        """Set the priorities of the write just made to `envs`, whose mask was `written`."""
        written = written.reshape(-1, envs.stop - envs.start)
        self._sampler.assign(written_ids(self.heads[envs] - written.sum(axis=0), written), values)

    def cut(self, envs: slice, mask: bytes | None = None) -> None:
        """End the episodes of a run of envs, or of those in a packed mask over it."""
        self._store.cut(np.frombuffer(mask or b"\1" * (envs.stop - envs.start), bool), envs.start)

    def overwrite(self, ids: ndarray, values: dict[int, Any]) -> None:
        """Like the buffer's `update`, for values that `Layout.split_update` has numbered."""
        self._engine.overwrite(self._engine.checked_ids(ids), values)

    def log_mass(self, starts: Starts) -> float:
        """Return the logarithm of the mass of all allowed starts, on a scale that equal samplers share."""
        return log_start_mass(self._store, self._sampler, starts)

    def masses(self, ids: ndarray, present: ndarray) -> ndarray | None:
        """Return the masses that weigh a batch's ids, 0 where not `present`. None if the sampler has no weights."""
        return self._sampler.weighed_masses(np.where(present, from_words(ids), NULL))

    @property
    def largest(self) -> float:
        """The priority that a new step gets."""
        return self._sampler.largest_priority

    def learn_largest(self, priority: float) -> None:
        """Take note of a priority that was set in another part."""
        self._sampler.raise_largest_priority(priority)

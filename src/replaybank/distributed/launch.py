"""Starting and stopping a service's actors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import ray

from replaybank.distributed.blueprint import Blueprint
from replaybank.distributed.limiter import Gate, RateLimiter, recount
from replaybank.distributed.remote import Remote, ask_all

# Actors reserve no core, so that they cannot keep out the writers they wait for, nor be kept out by them.
# Clients repeat calls themselves, and know when that is safe.
_DEFAULTS = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 0}
_START_SECONDS = 300.0


@dataclass(frozen=True)
class Actors:
    """What a client needs to reach a service."""

    shards: list[Remote]
    gate: Remote | None

    def with_timeout(self, timeout: float) -> "Actors":
        shards = [replace(shard, timeout=timeout) for shard in self.shards]
        return Actors(shards, self.gate and replace(self.gate, timeout=timeout))

    def stop(self) -> None:
        for remote in filter(None, [*self.shards, self.gate]):
            remote.stop()


def per_shard(options: Any, shards: int) -> list[Mapping[str, Any]]:
    """Check `shard_options`, and return those of each shard."""
    listed = [options or {}] * shards if options is None or isinstance(options, Mapping) else options
    if not isinstance(listed, Sequence) or not all(isinstance(one, Mapping) for one in listed):
        raise TypeError(
            f"shard_options: expected a dict of Ray's actor options or a list of them, got {options!r}."
        )
    if len(listed) != shards:
        raise ValueError(f"shard_options: expected one for each of {shards} shards, got {len(listed)}.")
    for name in ("max_concurrency", "max_task_retries"):
        if any(name in one for one in listed):
            raise ValueError(f"shard_options: expected no {name}, which would let writes change places.")
    return list(listed)


def launch(
    plan: Blueprint,
    limiter: RateLimiter | None,
    seeds: np.ndarray,
    folder: Path | None,
    save_every: float | None,
    options: list[Mapping[str, Any]],
    timeout: float,
) -> Actors:
    """Start the actors, on a new local Ray if there is no cluster to join, and wait until they serve."""
    # Here, because it loads Numba, which clients do without.
    from replaybank.distributed.shard import Shard

    if not ray.is_initialized():
        ray.init(include_dashboard=False)
    patience = max(timeout, _START_SECONDS)
    actors = Actors([], None)
    try:
        for number, own in enumerate(options):
            maker: Any = ray.remote(Shard).options(**{**_DEFAULTS, "scheduling_strategy": "SPREAD", **own})
            actor = maker.remote(plan, number, int(seeds[number]), folder, save_every)
            actors.shards.append(Remote(actor, f"Shard {number}", patience))
        if limiter is not None and limiter.samples_per_insert is not None:
            maker = ray.remote(Gate).options(**_DEFAULTS, max_concurrency=1 << 16)
            actor = maker.remote(limiter, plan.writers)
            actors = Actors(actors.shards, Remote(actor, "The rate limiter", patience))
        ask_all(actors.shards, "warm_up")
        recount(actors.gate, actors.shards)
    except BaseException:
        actors.stop()
        raise
    return actors.with_timeout(timeout)

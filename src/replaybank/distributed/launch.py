"""Starting and stopping a service's actors."""

import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from replaybank.distributed.limiter import Gate, RateLimiter, recount
from replaybank.distributed.placement import Options, place_shards, warn_unreserved
from replaybank.distributed.remote import Remote, ask_all
from replaybank.distributed.settings import Settings
from replaybank.distributed.shard import Shard
from replaybank.distributed.shard_folder import check_folder

# Actors ask for no CPU: shards that held the last CPUs would keep their writers from starting, and the other
# way round. Ray retries no call, because its retries run out of order. Clients repeat calls themselves.
_DEFAULTS = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 0}
_START_SECONDS = 300.0
_RESERVE_SECONDS = 30.0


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


def launch(
    settings: Settings,
    limiter: RateLimiter | None,
    seeds: list[int],
    folder: Path | None,
    save_every: float | None,
    options: list[Options],
    timeout: float,
) -> Actors:
    """Start the actors, on a new local Ray if there is no cluster to join, and wait until they serve."""
    if not ray.is_initialized():
        ray.init(include_dashboard=False)
    start_timeout = max(timeout, _START_SECONDS)
    nbytes = [settings.shard_bytes(number) for number in range(settings.shards)]
    additions, new_id = place_shards(options, nbytes), secrets.token_hex(16)

    def start_shard(number: int, added: Options) -> Remote:
        chosen = {**_DEFAULTS, "scheduling_strategy": "SPREAD", **options[number], **added}
        maker: Any = ray.remote(Shard).options(**chosen)
        actor = maker.remote(settings, number, seeds[number], folder, save_every, new_id)
        return Remote(actor, f"Shard {number}", start_timeout)

    actors = Actors([], None)
    try:
        for number, added in enumerate(additions):
            actors.shards.append(start_shard(number, added))
        if limiter is not None and limiter.samples_per_insert is not None:
            maker: Any = ray.remote(Gate).options(**_DEFAULTS, max_concurrency=1 << 16)
            actor = maker.remote(limiter, settings.writers)
            actors = Actors(actors.shards, Remote(actor, "The rate limiter", start_timeout))
        # Ray tells only the cluster's free memory, not each node's, and another job may take it first. So a
        # shard can still be left waiting for memory that it seemed to have.
        deadline = time.monotonic() + _RESERVE_SECONDS
        for number, added in enumerate(additions):
            if "memory" in added and not actors.shards[number].is_up_by(deadline):
                ray.kill(actors.shards[number].actor)
                warn_unreserved([number], nbytes)
                actors.shards[number] = start_shard(number, {**added, "memory": None})
        saved_id = folder and check_folder(folder, ask_all(actors.shards, "inspect_folder"))
        ask_all(actors.shards, "count", "size")  # A shard makes or loads its buffer at this first use.
        if folder:  # Only now that every shard has loaded, so that a refused folder stays as it was.
            ask_all(actors.shards, "join_service", saved_id or new_id)
        recount(actors.gate, actors.shards)
        return actors.with_timeout(timeout)
    except BaseException:
        actors.stop()
        raise

"""The Ray actor options of each shard: checking the user's, and adding memory and a choice of nodes."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from replaybank.core.errors import warn

Options = Mapping[str, Any]

_REORDERING = ("max_concurrency", "max_task_retries", "concurrency_groups")
_NODE_CHOICES = ("label_selector", "fallback_strategy", "accelerator_type")
_HEAD = "node:__internal_head__"  # A resource that only the head node has.
_RELEASE_SECONDS = 2.0  # Ray's count of free memory lags, as after a service has just been closed.


def check_options(options: Any, shards: int) -> list[Options]:
    """Check `shard_options`, and return those of each shard."""
    listed = [options or {}] * shards if options is None or isinstance(options, Mapping) else options
    if not isinstance(listed, Sequence) or not all(isinstance(one, Mapping) for one in listed):
        raise TypeError(
            f"shard_options: expected a dict of Ray's actor options or a list of them, got {options!r}."
        )
    if len(listed) != shards:
        raise ValueError(f"shard_options: expected one for each of {shards} shards, got {len(listed)}.")
    refused = [name for one in listed for name in _REORDERING if name in one]
    if any(one.get("allow_out_of_order_execution") for one in listed):
        refused.append("allow_out_of_order_execution")
    if refused:
        raise ValueError(
            f"shard_options: expected no {refused[0]}, which would let writes change places. Leave it out."
        )
    names = [(one.get("namespace"), one["name"]) for one in listed if one.get("name")]
    if len(set(names)) < len(names):
        raise ValueError(
            "shard_options: expected a different name for each shard, got one twice. Give a list of dicts."
        )
    return list(listed)


def place_shards(options: list[Options], nbytes: list[int]) -> list[Options]:
    """Return the options to add to the user's, for shards that will hold `nbytes`.

    Ray leaves an actor pending for ever if no node has the memory that it asks for. So a shard that does
    not fit asks for none, with a warning.
    """
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    # `ray start --head --num-cpus=0` is how a cluster keeps work off its head, but that only stops actors
    # which ask for a CPU.
    idle_head = next((id_ for id_, has in nodes.items() if _HEAD in has and not has.get("CPU")), None)
    room = {id_: has.get("memory", 0) for id_, has in nodes.items()}
    free = _free_memory(wanted=min(sum(nbytes), sum(room.values())))
    additions: list[Options] = []
    unreserved = []
    for shard, (own, size) in enumerate(zip(options, nbytes, strict=True)):
        added: dict[str, Any] = {}
        additions.append(added)
        if _may_use_placement_group(own):
            continue
        allowed = [id_ for id_, has in nodes.items() if _allows(own, id_, has)]
        chosen_by_user = any(own.get(name) for name in _NODE_CHOICES) or not isinstance(_strategy(own), str)
        if idle_head in allowed and len(allowed) > 1 and not chosen_by_user:
            allowed.remove(idle_head)
            added["label_selector"] = {"ray.io/node-id": f"!{idle_head}"}
        size = (own["memory"] or 0) if "memory" in own else size
        node = max(allowed, key=room.__getitem__, default=None)
        if node is not None and size <= min(room[node], free):
            room[node], free = room[node] - size, free - size
            if "memory" not in own:
                added["memory"] = size
        elif "memory" not in own:
            unreserved.append(shard)
    if unreserved:
        warn_unreserved(unreserved, nbytes)
    return additions


def warn_unreserved(shards: list[int], nbytes: list[int]) -> None:
    warn(
        f"Shard {', '.join(map(str, shards))}: expected a Ray node with {max(nbytes[s] for s in shards):,} bytes "
        "of memory free, found none, and started without reserving any. Ray kills shards if their node runs "
        "out as they fill. Lower the capacity, add nodes and shards, or give shard_options={'memory': ...} to "
        "choose the amount and wait for it.",
    )


def _free_memory(wanted: float) -> float:
    """Return the cluster's unreserved memory, after a short wait if it is less than `wanted`."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while (free := ray.available_resources().get("memory", 0)) < wanted and time.monotonic() < deadline:
        time.sleep(0.1)
    return free


def _strategy(options: Options) -> Any:
    return options.get("scheduling_strategy", "SPREAD")


def _may_use_placement_group(options: Options) -> bool:
    """An actor in a group can only ask for what its bundle holds. With no strategy, it may join its maker's."""
    strategy = _strategy(options)
    return strategy is None or hasattr(strategy, "placement_group") or "placement_group" in options


def _allows(options: Options, node: str, resources: Mapping[str, float]) -> bool:
    """Whether the options' resources and node affinity let an actor run on a node. Labels are left to Ray."""
    needs = {
        "CPU": options.get("num_cpus"),
        "GPU": options.get("num_gpus"),
        **(options.get("resources") or {}),
    }
    has_all = all(resources.get(name, 0) >= (amount or 0) for name, amount in needs.items())
    return has_all and getattr(_strategy(options), "node_id", node) == node

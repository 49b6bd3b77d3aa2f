"""Wrote the files of the latest release, with that release's code. It replaces nothing that exists.

From the repository's root, with the release's source in RELEASE:

    PYTHONPATH=RELEASE/src:tests python -m released.write host jax jax_pickles jax_states torch sb3 interface
    PYTHONPATH=RELEASE/src:tests scripts/loopback-only python -m released.write service

Orbax names the folder in each `commit_success.txt`, which nothing reads. That path was made relative afterwards.
"""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
from released import device_recipes, recipes
from released.recipes import MIXTURE, RECIPES
from support import Steps

import replaybank as rb

KEPT = recipes.KEPT / rb.__version__


def new(name):
    path = KEPT / name
    if path.exists():
        sys.exit(f"{path} exists, and is never written again.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_pickle(name, value, protocol=5):
    new(f"pickles/{name}.{protocol}.pkl").write_bytes(pickle.dumps(value, protocol))


def write_ids(runtime, buffers):
    lines = [f'  "{name}": {json.dumps(buffer.ids().tolist())}' for name, buffer in buffers.items()]
    new(f"{runtime}/ids.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def on_host(recipe, kind=None, *args, **options):
    buffer = (kind or getattr(rb, recipe.kind))(*args, **recipe.arguments(), seed=0, **options)
    recipe.play(buffer)
    return buffer


def host():
    buffers = {name: on_host(recipe) for name, recipe in RECIPES.items()}
    for name, buffer in buffers.items():
        # First, while the newest steps are as `add` left them: a read enters their priorities in the sum tree.
        write_pickle(name, buffer, 4)
        buffer.save(new(f"host/{name}"))
        if len(buffer):
            buffer.sample(
                2,
                **{"ReplayBuffer": {"gamma": 0.5}, "SequenceBuffer": {"length": 2}}.get(
                    RECIPES[name].kind, {}
                ),
            )
        write_pickle(name, buffer, 5)
    write_ids("host", buffers)

    stacks = RECIPES["steps-stacks-prioritized"]
    with tempfile.TemporaryDirectory() as folder:
        write_pickle("mapped", on_host(stacks, folder=folder))
    compressed = on_host(stacks, compress=True)
    write_pickle("compressed", compressed)
    compressed.save(new("host/compressed"))
    write_pickle("subclass", on_host(stacks, recipes.Tagged, "mine"))
    write_pickle("loaded", rb.load(KEPT / "host/steps-stacks-prioritized"))
    write_pickle("stand-ins", rb.load(KEPT / "host/items"))
    write_pickle("example-only", on_host(RECIPES["steps-empty"], example=Steps().example))

    members = [on_host(RECIPES[name]) for name in MIXTURE]
    write_pickle("mixture", (rb.Mixture(members, list(MIXTURE.values())), members))

    rollouts = rb.RolloutBuffer(**recipes.ROLLOUT)
    write_pickle("rollout-empty", rollouts)
    for step, mask, value in recipes.rollout_rows()[:9]:
        if rollouts.is_full():
            rollout = rollouts.finish(np.ones((6, 2), np.float32), gamma=0.5, gae_lambda=1.0)
        rollouts.add(step, mask, value=value)
    write_pickle("rollout", rollouts)

    values, steps = recipes.values()
    items, replay = rb.ItemBuffer(4), rb.ReplayBuffer(4)
    items.extend(steps.obs)
    replay.extend(steps)
    values |= {
        "batch": items.get(items.ids()),
        "transitions": replay.get(replay.ids(), gamma=0.5),
        "windows": replay.get_sequences(replay.ids()[:1], 4),
        "rollout": rollout,
    }
    for protocol in 4, 5:
        write_pickle("values", values, protocol)


def on_jax(recipe):
    from support.adapter import OnJax

    import replaybank.jax as rbx

    buffer = getattr(rbx, recipe.kind)(**recipe.arguments("jax"))
    held = OnJax(buffer, buffer.init(recipe.source().example))
    recipe.play(held)
    return held


def jax():
    import jax
    import orbax.checkpoint as ocp

    import replaybank.jax as rbx
    from replaybank.jax import sharding

    buffers = {name: on_jax(recipe) for name, recipe in RECIPES.items()}
    shards = [on_jax(recipe) for recipe in recipes.SHARDS]
    together = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *(shard.state for shard in shards))
    sharding.save(shards[0].buffer, together, new("sharded"))

    mixture = rbx.Mixture([buffers[name].buffer for name in MIXTURE], list(MIXTURE.values()))
    members = type(mixture.init(Steps().example))(buffers[name].state for name in MIXTURE)
    training = {"weights": jax.numpy.arange(3.0), "mixture": members, "seeds": together}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(new("orbax/training"), training)
    for name, held in buffers.items():
        held.save(new(f"jax/{name}"))
    write_ids("jax", buffers)


def jax_pickles():
    import jax

    for name in recipes.PICKLED_ON_JAX:
        held = on_jax(RECIPES[name])
        # With NumPy's arrays, since how a JAX array pickles is up to the installed JAX.
        write_pickle(f"jax-{name}", (held.buffer, jax.device_get(held.state)))


def write_notes(name, buffers):
    """Keep each buffer's ids, and the `episode_length` that `from_dataset` fitted."""
    notes = {
        name: {"ids": held.ids().tolist(), "episode_length": getattr(held, "episode_length", None)}
        for name, held in buffers.items()
    }
    lines = [f'  "{name}": {json.dumps(note)}' for name, note in notes.items()]
    new(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def jax_states():
    import jax
    import orbax.checkpoint as ocp
    from flax import serialization
    from support import JAX

    buffers = {name: device_recipes.filled(JAX, name) for name in device_recipes.ROOMS}
    with ocp.StandardCheckpointer() as checkpointer:
        for name, held in buffers.items():
            checkpointer.save(new(f"orbax/{name}"), held.state)
            new(f"flax/{name}.msgpack").write_bytes(serialization.to_bytes(held.state))
            write_pickle(f"jax-{name}", (held.buffer, jax.device_get(held.state)))
    write_notes("jax-states", buffers)


def torch():
    import torch
    from support import TORCH

    import replaybank.torch as rbt

    def write_state(name, module):
        torch.save(module.state_dict(), new(f"state_dicts/{name}.pt"))
        write_pickle(f"torch-{name}", module)

    buffers = {name: device_recipes.made(TORCH, recipe) for name, recipe in RECIPES.items()}
    for name, held in buffers.items():
        RECIPES[name].play(held)
        held.save(new(f"torch/{name}"))
    write_ids("torch", buffers)
    write_pickle(
        "torch-mixture", rbt.Mixture([buffers[name].buffer for name in MIXTURE], list(MIXTURE.values()))
    )

    buffers = {name: device_recipes.filled(TORCH, name) for name in device_recipes.ON_TORCH}
    for name, held in buffers.items():
        write_state(name, held.buffer)
    write_notes("torch-states", buffers)

    rollouts = rbt.RolloutBuffer(**recipes.ROLLOUT)
    for step, mask, value in recipes.rollout_rows()[:9]:
        if rollouts.is_full():
            rollouts.finish(torch.ones(6, 2), gamma=0.5, gae_lambda=1.0)
        rollouts.add(step, mask, value=value)
    write_state("rollout", rollouts)


def sb3():
    from released import sb3_recipes

    for name in sb3_recipes.NAMES:
        model = sb3_recipes.model(name)
        sb3_recipes.fill(name, model.replay_buffer)
        if name == "prioritized":
            buffer = model.replay_buffer.buffer
            buffer.update_priorities(buffer.ids(), sb3_recipes.PRIORITIES)
        model.save_replay_buffer(new(f"sb3/{name}.pkl"))


def service():
    import ray
    from ray.cluster_utils import Cluster

    from replaybank.distributed import ReplayService

    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
    writes = recipes.service_writes()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        cluster = Cluster(enable_token_auth=False)
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
        ray.init(address=cluster.address)
        options = {"example": writes[0][0].example, "folder": new("service"), "timeout": 300}
        with ReplayService(rb.ReplayBuffer, **recipes.SERVICE, **options) as replay:
            for number, (_, steps, mask, priority) in enumerate(writes):
                writer = replay.writer(number)
                writer.extend(steps, mask, priority=priority)
                writer.flush()
        ray.shutdown()
        cluster.shutdown()


def interface():
    from released import surface

    new("signatures.txt").write_text("".join(f"{line}\n" for line in surface.public_lines()))
    flags = {command: surface.flags(*command.split()) for command in ["", *surface.COMMANDS]}
    with tempfile.TemporaryDirectory() as folder:
        document = {"flags": flags, "calls": surface.answers(Path(folder))}
    new("command.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    if recipes.RELEASES[-1] != rb.__version__:
        sys.exit(f"Expected replaybank {recipes.RELEASES[-1]}, got {rb.__version__}.")
    parts = {
        part.__name__: part for part in (host, jax, jax_pickles, jax_states, torch, sb3, service, interface)
    }
    for name in sys.argv[1:]:
        parts[name]()

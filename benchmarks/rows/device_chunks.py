"""Chunks on JAX and PyTorch, and R2D2's prioritized windows on JAX."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.data import FULL
from benchmarks.harness import Contender, Row, Run
from benchmarks.rows.host_chunks import CHUNKS, DEMONSTRATION_STEPS, FRAME, HORIZON
from benchmarks.rows.jax import ENVS

OFFSETS = {"obs": [-1, 0], "action": range(-1, HORIZON - 1)}
MARGIN = (0, 7)
R2D2_LENGTH, R2D2_PERIOD = 80, 40


def _demonstrations(run: Run) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the rows, and which of them end an episode."""
    size = run.size(DEMONSTRATION_STEPS, 2**10)
    steps, frames = data.episodes(size), np.random.default_rng(0).integers(1, 256, (size, *FRAME), np.uint8)
    return {"obs": frames, "action": steps.action}, data.done(steps)


def _check(like: dict[str, np.ndarray], got: dict[str, Any]) -> None:
    for path, own in OFFSETS.items():
        data.expect({path: got[path]}, {path: like[path]}, CHUNKS, len(own))


def jax_chunks(run: Run) -> list[Contender]:
    """Each contender is one jitted call. Indexing by hand knows nothing of episodes, and gives no mask."""
    import jax

    import replaybank.jax as rbx

    rows, done = _demonstrations(run)
    like, buffer = {path: leaf[0].copy() for path, leaf in rows.items()}, rbx.SequenceBuffer(len(done))
    arrays = jax.device_put(rows)
    state = buffer.extend(buffer.init(like), arrays, done=done)
    key = data.looped(list(jax.random.split(jax.random.key(0), 4096)))

    def by_hand(arrays: dict[str, jax.Array], key: jax.Array) -> dict[str, jax.Array]:
        index = jax.random.randint(key, (CHUNKS, 1), 1, len(done) - HORIZON)
        return {path: arrays[path][index + np.array(own)] for path, own in OFFSETS.items()}

    ours = jax.jit(lambda state, key: buffer.sample_chunks(state, key, CHUNKS, OFFSETS, margin=MARGIN))
    peer, check = jax.jit(by_hand), partial(_check, like)
    return [
        Contender("replaybank", lambda: jax.block_until_ready(ours(state, key())).data, "ours", check=check),
        Contender("JAX indexing", lambda: jax.block_until_ready(peer(arrays, key())), check=check),
    ]


def torch_chunks(run: Run) -> list[Contender]:
    """Each contender runs eagerly."""
    import torch

    import replaybank.torch as rbt
    from benchmarks.libraries import torch_loop

    rows, done = _demonstrations(run)
    like, device = {path: leaf[0].copy() for path, leaf in rows.items()}, torch_loop.device(run)
    tensors, buffer = torch_loop.tensors(rows, run), rbt.SequenceBuffer(len(done), seed=0, device=device)
    buffer.extend(tensors, done=done)
    offsets = {path: torch.tensor(own, device=device) for path, own in OFFSETS.items()}

    def by_hand(select: bool) -> dict[str, torch.Tensor]:
        drawn = torch.randint(1, len(done) - HORIZON, (CHUNKS, 1), device=device)
        if not select:
            return {path: tensors[path][drawn + own] for path, own in offsets.items()}
        return {
            path: tensors[path].index_select(0, (drawn + own).view(-1)).unflatten(0, (CHUNKS, -1))
            for path, own in offsets.items()
        }

    def check(got: dict[str, torch.Tensor]) -> None:
        _check(like, {path: tensor.cpu().numpy() for path, tensor in got.items()})

    def ours() -> dict[str, torch.Tensor]:
        return buffer.sample_chunks(CHUNKS, OFFSETS, margin=MARGIN).data

    torch_loop.warm_up(ours, run)
    torch_loop.keep_heap(run)
    timed = partial(torch_loop.timed, check=check, run=run)
    return [
        timed("replaybank", ours, "ours"),
        timed("PyTorch indexing", partial(by_hand, select=False), "peer"),
        timed("PyTorch index_select", partial(by_hand, select=True), "peer"),
    ]


def prioritized_windows(run: Run) -> list[Contender]:
    from benchmarks.libraries import flashbax, jax_loop, ours_jax

    steps, tape = data.episodes(run.size(FULL), ENVS), data.tape(ENVS)
    buffers = [
        ours_jax.prioritized_windows(steps, R2D2_LENGTH, R2D2_PERIOD),
        flashbax.prioritized_windows(steps, R2D2_LENGTH, R2D2_PERIOD, run.device),
    ]
    return [jax_loop.in_scan(buffer, tape) for buffer in buffers]


ROWS = [
    Row("JAX: 64 chunks of two 96 x 96 frames and 16 actions", jax_chunks, speedup=0.7),
    Row("JAX: add + 16 prioritized windows of 80, period 40 + update", prioritized_windows, speedup=1),
    Row(
        "PyTorch: 64 chunks of two 96 x 96 frames and 16 actions",
        torch_chunks,
        speedup=0.8,
        gpu_speedup=1,
        framework="torch",
    ),
]

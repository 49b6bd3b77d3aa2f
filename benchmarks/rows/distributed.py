"""The Ray service against a bare actor that returns or accepts ready-made arrays of the same size.

The bare actor gets one call for each batch. The service, at its defaults, puts several small batches in a call.
Each row runs in a process of its own under `scripts/loopback-only`, and Ray starts nowhere else.
"""

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import optree

import replaybank as rb
from benchmarks import data
from benchmarks.harness import Contender, Figure, Row, Run, interleave

ROOT = Path(__file__).parents[2]
UNDER_WAY = 8
"""The bare actor's calls are pipelined as deep as the service prefetches."""


class Bare:
    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays

    def give(self) -> list[Any]:
        return self.arrays

    def take(self, arrays: list[Any]) -> None:
        pass


def _bare(name: str, submit: Callable[[], Any], calls: int, depth: int) -> Contender:
    import ray

    def run() -> None:
        replies: deque[Any] = deque()
        for _ in range(calls):
            replies.append(submit())
            if len(replies) == depth:
                ray.get(replies.popleft())
        ray.get(list(replies))

    return Contender(name, run, repeats=calls)


def _filled(steps: rb.Step, capacity: int, shards: int, **options: Any) -> Any:
    from replaybank.distributed import ReplayService

    options.update(example=data.example(steps), writers=shards, shards=shards)
    service = ReplayService(rb.ReplayBuffer, capacity, **options)
    for number in range(shards):
        with service.writer(number) as writer:
            for lap in data.laps(steps, capacity // shards):
                writer.extend(lap)
    data.expect_size(len(service), capacity)
    return service


def _sampling(name: str, service: Any, steps: rb.Step, batch: int, calls: int) -> Contender:
    def run() -> rb.Transitions:
        for _ in range(calls):
            drawn = service.sample(batch, gamma=data.GAMMA)
        service.flush()  # Or the next turn would start with batches drawn off the clock.
        return drawn

    def check(drawn: rb.Transitions) -> None:
        data.expect_transitions(data.columns(drawn), steps, batch)

    return Contender(name, run, "ours", check=check, repeats=calls)


def _contenders(writing: bool, atari: bool, run: Run) -> list[Contender]:
    import ray

    if atari:
        steps, capacity, batch, calls = data.breakout(run.size(2000, 200)), run.size(100_000, 1000), 32, 100
    else:
        steps, capacity, batch, calls = data.episodes(run.size(2**16)), run.size(data.FULL), data.BATCH, 1000
    filled = partial(_filled, steps, capacity, frame_stack=4 if atari else 1)
    service, calls = filled(1), run.size(calls, 20)
    arrays = optree.tree_leaves(service.sample(batch, gamma=data.GAMMA), namespace="replaybank")
    actor = ray.remote(Bare).options(num_cpus=0).remote(arrays)
    if writing:
        parts = [data.part(steps, slice(i, i + batch)) for i in range(0, len(steps.reward) - batch, batch)]
        next_steps, next_arrays = data.looped(parts), data.looped(map(optree.tree_leaves, parts))

        def write() -> None:
            for _ in range(calls):
                service.extend(next_steps())
            service.flush()

        def submit() -> Any:
            return actor.take.remote(next_arrays())

        ours = [Contender("replaybank", write, "ours", repeats=calls)]
    else:
        submit = actor.give.remote
        ours = [
            _sampling("replaybank", service, steps, batch, calls),
            _sampling("replaybank, 2 shards", filled(2), steps, batch, calls).shown(),
        ]
    return [
        *ours,
        _bare("Bare actor, pipelined", submit, calls, UNDER_WAY),
        _bare("Bare actor, call by call", submit, calls, 1),
    ]


def _measure(writing: bool, atari: bool, quick: bool, out: str) -> None:
    """The process under the wrapper."""
    # Left alone, Ray runs all actors at a lower priority than this process, and other load then decides.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    import ray

    ray.init("local", include_dashboard=False, object_store_memory=1 << 30)
    try:
        figures = interleave(_contenders(writing, atari, Run(quick)), *((0, 2) if quick else (10, 7)))
    finally:
        ray.shutdown()
    Path(out).write_text(json.dumps([(figure.name, figure.values, figure.role) for figure in figures]))


def _isolated(writing: bool, atari: bool, run: Run) -> list[Figure]:
    out = run.folder() / "figures.json"
    script = f"from {__name__} import _measure; _measure{writing, atari, run.quick, str(out)!r}"
    command = [ROOT / "scripts" / "loopback-only", sys.executable, "-c", script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return [Figure(*figure) for figure in json.loads(out.read_text())]


ROWS = [
    Row("Ray: sample 256 transitions", partial(_isolated, False, False), group="ray", speedup=0.7),
    Row("Ray: sample 32 Atari transitions", partial(_isolated, False, True), group="ray", speedup=0.7),
    Row("Ray: write 256 steps", partial(_isolated, True, False), group="ray", speedup=0.7),
    Row("Ray: write 32 Atari steps", partial(_isolated, True, True), group="ray", speedup=0.7),
]

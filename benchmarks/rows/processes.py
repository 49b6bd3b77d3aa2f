"""Buffers that several processes share, writes to single envs, and saves in the background."""

import functools
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.data import BATCH, FULL, GAMMA
from benchmarks.harness import Contender, Figure, Row, Run
from benchmarks.libraries import ours

SPAWN = multiprocessing.get_context("spawn")
TURN_SECONDS = 0.2
"""Long enough for the scheduler to give each of two processes a core."""
HELD_BACK = 100
READERS = 4
FRAME_BYTES = 84 * 84


def _started(run: Run, target: Callable[..., None], *args: Any) -> tuple[Connection, int]:
    """Run `target(pipe, *args)` in a process until the row ends. Returns the pipe's other end, and the pid."""
    near, far = SPAWN.Pipe()
    process = SPAWN.Process(target=target, args=(far, *args), daemon=True)
    process.start()
    far.close()  # So that `recv` raises if the process dies.
    run.cleanup.callback(near.close)  # Only after the kill, or the process would report the closed pipe.
    run.cleanup.callback(process.join)
    run.cleanup.callback(process.kill)
    return near, process.pid


def _seconds_a_call(call: Callable[[], object], start: float) -> float:
    """Call without a pause through the turn that begins at `start`. All processes read the same clock."""
    calls = 0
    while time.monotonic() < start:
        call()
    begun = now = time.monotonic()
    while not calls or now < start + TURN_SECONDS:
        for _ in range(10):
            call()
        calls, now = calls + 10, time.monotonic()
    return (now - begun) / calls


def _act(pipe: Connection, actor: Callable[..., Callable[[], object]], *args: Any) -> None:
    add = actor(*args)
    pipe.send("ready")
    while True:
        pipe.send(_seconds_a_call(add, pipe.recv()))


def _our_actor(buffer: rb.ReplayBuffer, tape: rb.Step) -> Callable[[], object]:
    step = data.looped(data.one_by_one(tape))
    return lambda: buffer.add(step())


@functools.cache
def _both_sides(atari: bool, quick: bool) -> dict[str, list[Figure]]:
    """Time an actor and a learner while both run flat out. This process is the learner."""
    from benchmarks.libraries import cpprb

    run = Run(quick)
    if atari:
        steps = tape = data.breakout(run.size(1000, 200))
        capacity, batch, stack = run.size(20_000, 1000), 32, 4
    else:
        steps, tape, capacity, batch, stack = (
            data.episodes(run.size(FULL)),
            data.tape(),
            run.size(FULL),
            BATCH,
            1,
        )
    with run.cleanup:
        mine = ours.filled(steps, capacity, frame_stack=stack, shared=True, example=data.example(steps))
        theirs = cpprb.between_processes(steps, capacity, SPAWN)
        sample_mine, sample_theirs = lambda: mine.sample(batch, gamma=GAMMA), lambda: theirs.sample(batch)
        pairs = {
            ours.NAME: (sample_mine, _our_actor, mine, tape),
            cpprb.NAME: (sample_theirs, cpprb.actor, theirs, tape),
            f"cpprb, {HELD_BACK} steps at a time": (sample_theirs, cpprb.actor, theirs, tape, HELD_BACK),
        }
        pipes = {name: _started(run, _act, *actor)[0] for name, (_, *actor) in pairs.items()}
        for pipe in pipes.values():
            pipe.recv()
        sides = {side: {name: list[float]() for name in pairs} for side in ("actor", "learner")}
        for _ in range(run.size(9, 2)):
            for name, (sample, *_) in pairs.items():
                start = time.monotonic() + TURN_SECONDS / 10
                pipes[name].send(start)
                sides["learner"][name].append(_seconds_a_call(sample, start))
                sides["actor"][name].append(pipes[name].recv())
        assert mine.num_added > capacity, "The actor's steps did not reach the learner."
        ours.check(sample_mine(), steps, batch)
        data.expect_transitions(sample_theirs(), steps, batch)
    return {
        side: [Figure(name, times, "ours" if name == ours.NAME else "peer") for name, times in each.items()]
        for side, each in sides.items()
    }


def one_side(run: Run, atari: bool, side: str) -> list[Figure]:
    return _both_sides(atari, run.quick)[side]


def alone(run: Run, adds: bool) -> list[Contender]:
    steps = data.episodes(run.size(FULL))
    build = functools.partial(*((ours.add, steps, data.tape()) if adds else (ours.sample, steps, BATCH)))
    return [build(shared=True, example=data.example(steps)), replace(build(), name="not shared", role="peer")]


def single_envs(run: Run) -> list[Contender]:
    """The envs take turns. Each plays the same tape from a place of its own, so both buffers read equal inputs."""
    tape = data.one_by_one(data.tape())

    def adding(name: str, envs: int, role: Any) -> Contender:
        buffer = ours.filled(data.episodes(run.size(FULL, 2**17), envs))
        turns = (divmod(turn, envs) for turn in range(256 * len(tape)))
        following = data.looped((tape[(lap + env) % len(tape)], env) for lap, env in turns)

        def call() -> None:
            step, env = following()
            buffer.add(step, env=env)

        return Contender(name, call, role, check=lambda _: data.expect_size(len(buffer), buffer.capacity))

    return [adding(ours.NAME, 256, "ours"), adding("with one env", 1, "peer")]


def _atari_buffer(run: Run, nbytes: int, **options: Any) -> tuple[rb.ReplayBuffer, rb.Step]:
    steps, rng = data.breakout(run.size(1000, 200)), np.random.default_rng(0)
    capacity = run.size(nbytes // FRAME_BYTES, 4000)
    buffer = rb.ReplayBuffer(capacity, frame_stack=4, example=data.example(steps), **options)
    # More than a lap. A save stores equal files once, so no lap may repeat another.
    for lap in data.laps(steps, capacity + capacity // 7):
        buffer.extend(lap._replace(reward=rng.random(lap.reward.shape, np.float32)))
    return buffer, steps


def _read(pipe: Connection) -> None:
    pipe.send("ready")
    buffer = rb.attach(pipe.recv())
    ids = buffer.ids()[::4]  # With stacks of four, these show every frame.
    seen = [buffer.get(ids[i : i + 32], gamma=GAMMA).obs[:, 0].any() for i in range(0, len(ids), 32)]
    pipe.send(all(seen))
    pipe.recv()


def readers(run: Run) -> list[Figure]:
    """Memory is the sum of the processes' proportional set sizes, which counts a shared page once."""
    import psutil

    buffer, _ = _atari_buffer(run, 2 * 10**9, shared=True)
    pipes, pids = zip(*(_started(run, _read) for _ in range(READERS)), strict=True)

    def memory_once_all_answer() -> int:
        assert all(pipe.recv() for pipe in pipes), "A reader got empty frames."
        return sum(psutil.Process(pid).memory_full_info().pss for pid in (os.getpid(), *pids))

    before = memory_once_all_answer()
    for pipe in pipes:
        pipe.send(buffer.name)
    return [Figure(ours.NAME, [100 * (memory_once_all_answer() - before) / buffer.nbytes], "ours")]


def writer_during_save(run: Run) -> list[Figure]:
    """The writer calls `save` itself. A wait lasts from when a step is due until its `add` returns."""
    buffer, steps = _atari_buffer(run, 10**9)
    step, folder = data.looped(data.one_by_one(steps)), run.folder() / "checkpoint"
    waits, saves = [], []
    for _ in range(run.size(3, 2)):
        os.sync()  # Or the save's fsync pays for the last round's deletion.
        start = due = time.perf_counter()
        saving, longest = buffer.save(folder, background=True), 0.0
        while True:
            buffer.add(step())
            now = time.perf_counter()
            longest, due = max(longest, now - due), max(due + 1e-3, now)
            if saving.done():
                break
            time.sleep(due - now)
        saving.result()
        waits.append(longest)
        saves.append(now - start)
        assert sum(path.stat().st_size for path in folder.iterdir()) > buffer.capacity * FRAME_BYTES
        shutil.rmtree(folder)
    return [Figure(ours.NAME, waits, "ours"), Figure("the whole save", saves)]


_row = functools.partial(Row, group="processes")
ROWS = [
    *(
        _row(f"Two processes: {name}", functools.partial(one_side, atari=atari, side=side), speedup=2)
        for name, atari, side in (
            ("add a step, while a learner samples", False, "actor"),
            ("sample 256, while an actor adds", False, "learner"),
            ("add an Atari step, while a learner samples", True, "actor"),
            ("sample 32 Atari transitions, while an actor adds", True, "learner"),
        )
    ),
    _row("Shared, one process: add a step", functools.partial(alone, adds=True), speedup=0.5),
    _row("Shared, one process: sample 256", functools.partial(alone, adds=False), speedup=0.5),
    _row("Host: add(env=i) with 256 envs", single_envs, speedup=1 / 1.5),
    _row("Shared: memory that four readers add to a 2 GB buffer", readers, unit="%", at_most=10),
    _row("Host: a writer's longest wait in a background save of 1 GB", writer_during_save, speedup=50),
]

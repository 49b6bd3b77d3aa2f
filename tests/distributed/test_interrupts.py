"""Ctrl-C at every line of every call. Every step is unique, so losses and doubles can be counted."""

import itertools
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray
from support.local_ray import Actor
from support.services import PATIENCE, chain, frozen_shard, link

import replaybank as rb
import replaybank.distributed
from replaybank.distributed import RateLimiter, ReplayService, sender
from replaybank.distributed.shard_folder import ShardFolder

PACKAGE = str(Path(replaybank.distributed.__file__).parent)


def in_finalizer(frame):
    """Python ignores an exception there."""
    while frame and frame.f_code.co_name not in ("__del__", "interrupted"):
        frame = frame.f_back
    return frame.f_code.co_name == "__del__"


def interrupted(call, at):
    """Raise KeyboardInterrupt before line number `at` of those that the call runs in the service's package."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not (frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code is Actor.submit.__code__):
            return None
        if event == "line" and not in_finalizer(frame) and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def at_every_line(trial):
    """Call `trial(stop)` once for each line of the call that it gives to `stop`. Return its set of results."""
    outcomes, stopped = set(), []
    for at in itertools.count():
        outcomes.add(trial(lambda call, at=at: stopped.append(interrupted(call, at)) or at))
        if not stopped[-1]:
            break
    assert sum(stopped) > 10
    return outcomes


def make(kind=rb.ReplayBuffer, **options):
    example = link(0) if kind is rb.ReplayBuffer else 0
    return ReplayService(kind, 200, example=example, save_every=None, seed=0, **options)


def add(writer, number):
    writer.add(link(number) if is_replay(writer) else number)


def extend(writer, first, stop):
    writer.extend(chain(first, stop) if is_replay(writer) else np.arange(first, stop))


def is_replay(service):
    return service._settings.kind is rb.ReplayBuffer


def stored(service):
    return (service.contents().obs if is_replay(service) else service.contents()).tolist()


def joined(service):
    """Return the pairs of steps that a window within an episode holds."""
    ids = service.ids()
    windows = service.get_sequences(ids, 2, "pad") if is_replay(service) else service.get(ids, 2, "pad")
    numbers = windows.data.obs if is_replay(service) else windows.data
    return {tuple(pair) for pair in numbers[windows.mask.all(axis=1)].tolist()}


@pytest.fixture(params=["gathered", "sent at once"])
def pace(request, monkeypatch):
    """Either writes wait in the client, or each is a message and so waits for earlier ones to be answered."""
    monkeypatch.setattr(sender, "LINGER_SECONDS", 1e6 if request.param == "gathered" else 0)


WRITES = {
    "add": (lambda writer: add(writer, 6), [6]),
    "extend": (lambda writer: extend(writer, 6, 9), [6, 7, 8]),
    "long extend": (lambda writer: extend(writer, 6, 9), [6, 7, 8]),
}


@pytest.mark.parametrize("kind", [rb.ReplayBuffer, rb.SequenceBuffer])
@pytest.mark.parametrize("name", WRITES)
def test_interrupted_write_is_stored_once_or_not_at_all_and_harms_no_other(
    local_ray, monkeypatch, pace, kind, name
):
    write, steps = WRITES[name]
    if name == "long extend":
        monkeypatch.setattr(sender, "MESSAGE_BYTES", 20)
        monkeypatch.setattr(sender, "LONGEST_BYTES", 20)
    earlier, later = list(range(6)), [steps[-1] + 1, steps[-1] + 2]

    def trial(stop):
        service = make(kind)
        for number in earlier:
            add(service, number)
        at = stop(lambda: write(service))
        for number in later:
            add(service, number)
        held = stored(service)
        assert held in (earlier + later, earlier + steps + later)
        pairs = joined(service)
        assert pairs >= {*itertools.pairwise(earlier), tuple(later)}
        # Before its first line the call has not begun, and only observations can show that a step is missing.
        if at > 0 or kind is rb.ReplayBuffer:
            assert all(second == first + 1 for first, second in pairs)
        return len(held)

    assert len(at_every_line(trial)) == 2


def test_write_repeated_after_an_interrupt_is_not_joined_to_itself(local_ray):
    def trial(stop):
        service = make(rb.SequenceBuffer)
        stop(lambda: service.add(0))
        service.extend(np.arange(2))
        if stored(service) == [0, 0, 1]:
            return (0, 0) in joined(service)
        assert stored(service) == [0, 1]

    # Only the call that returned is joined to its repeat, and that is the last trial.
    outcomes = []
    at_every_line(lambda stop: outcomes.append(trial(stop)))
    assert set(outcomes[:-1]) == {None, False}


def test_interrupted_first_write_under_a_limiter_keeps_its_priority_with_its_step(local_ray):
    def trial(stop):
        service = make(rb.ItemBuffer, sampler=rb.Prioritized(), limiter=RateLimiter(1, 1, 100))
        stop(lambda: service.add(2, priority=2))
        service.add(3, priority=3)
        assert service.priorities(service.ids()).tolist() == stored(service)
        assert service.sample(4).mask.all()
        return tuple(stored(service))

    assert at_every_line(trial) == {(3,), (2, 3)}


CALLS = {
    "cut": lambda service, ids: service.cut(),
    "flush": lambda service, ids: service.flush(),
    "len": lambda service, ids: len(service),
    "nbytes": lambda service, ids: service.nbytes,
    "num_added": lambda service, ids: service.num_added,
    "reseed": lambda service, ids: service.reseed(1),
    "can_sample": lambda service, ids: service.can_sample(2),
    "sample": lambda service, ids: service.sample(4, gamma=1),
    "sample_sequences": lambda service, ids: service.sample_sequences(4, 2),
    "get": lambda service, ids: service.get(ids, gamma=1),
    "priorities": lambda service, ids: service.priorities(ids),
    "ids": lambda service, ids: service.ids(),
    "contents": lambda service, ids: service.contents(),
    "writer": lambda service, ids: service.writer(0),
    "close of a copy": lambda service, ids: service.close(),
}


@pytest.mark.parametrize("name", CALLS)
def test_interrupted_call_loses_none_of_the_writes_that_it_was_sending(local_ray, monkeypatch, name):
    monkeypatch.setattr(sender, "LINGER_SECONDS", 1e6)

    def trial(stop):
        client = make(sampler=rb.Prioritized()).writer(0)
        extend(client, 0, 3)
        ids = client.ids()
        extend(client, 3, 5)
        stop(lambda: CALLS[name](client, ids))
        add(client, 5)
        assert stored(client) == list(range(6))
        assert joined(client) | ({(4, 5)} if name == "cut" else set()) == set(itertools.pairwise(range(6)))

    at_every_line(trial)


def two_shards(**options):
    """Return a service with the steps 0 to 2 on one shard and 10 to 12 on the other."""
    service = make(writers=2, shards=2, **options)
    for number in range(2):
        with service.writer(number) as writer:
            extend(writer, 10 * number, 10 * number + 3)
    return service


BOTH = [0, 1, 2, 10, 11, 12]


@pytest.mark.parametrize("earlier_calls", [1, 2, 3])
def test_sampling_goes_on_after_an_interrupt_in_a_prefetched_batch(local_ray, earlier_calls):
    def trial(stop):
        service = two_shards(prefetch=4)
        for _ in range(earlier_calls):
            service.sample(5, gamma=1)
        stop(lambda: service.sample(5, gamma=1))
        for _ in range(6):
            batch = service.sample(5, gamma=1)
            assert batch.obs.shape == (5,) and set(batch.obs) <= set(BOTH)
            assert (batch.next_obs == batch.obs + 1).all()

    at_every_line(trial)


def test_interrupted_update_reaches_all_shards_or_none(local_ray):
    def trial(stop):
        service = two_shards()
        ids = service.ids()
        stop(lambda: service.update(ids, reward=np.full(6, 7.0)))
        service.update(ids[[0, 3]], reward=[9.0, 9.0])
        return tuple(service.contents().reward.tolist())

    assert at_every_line(trial) == {(9, 1, 1) * 2, (9, 7, 7) * 2}


def test_interrupted_priority_update_reaches_all_shards_or_none_and_keeps_its_place(local_ray):
    def trial(stop):
        service = two_shards(sampler=rb.Prioritized())
        ids = service.ids()
        for _ in range(5):
            service.update_priorities(ids, np.full(6, 2))
        stop(lambda: service.update_priorities(ids, np.full(6, 7)))
        service.update_priorities(ids[[0, 3]], [9, 9])
        service.flush()
        return tuple(service.priorities(ids).tolist())

    assert at_every_line(trial) == {(9, 2, 2) * 2, (9, 7, 7) * 2}


def test_interrupted_clear_empties_all_shards_or_none_and_spares_later_writes(local_ray):
    def trial(stop):
        service = two_shards()
        stop(service.clear)
        with service.writer(1) as writer:
            add(writer, 20)
        return tuple(stored(service))

    assert at_every_line(trial) == {(20,), (*BOTH, 20)}


def test_interrupted_preload_stores_no_step_twice_and_joins_none_to_later_writes(local_ray):
    steps = chain(0, 5)
    data = {"observations": steps.obs, "actions": steps.action, "rewards": steps.reward}
    data |= {"next_observations": steps.next_obs, "terminals": steps.terminated}

    def trial(stop):
        service = make()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*steps unsent")
            stop(lambda: service.preload(data))
        add(service, 5)
        assert (4, 5) not in joined(service)
        return tuple(stored(service))

    assert at_every_line(trial) == {(5,), (0, 1, 2, 3, 4, 5)}


@pytest.mark.parametrize("later", [[3], []])
def test_interrupted_flush_still_tells_of_steps_that_a_restart_lost(local_ray, monkeypatch, tmp_path, later):
    monkeypatch.setattr(sender, "LINGER_SECONDS", 1e6)
    monkeypatch.setattr(ShardFolder, "save", lambda *_, **__: 1)  # So that each restart loses everything.
    service = make(rb.SequenceBuffer, folder=tmp_path)

    def trial(stop):
        writer = service.writer(0)
        extend(writer, 0, 3)
        writer.flush()
        local_ray.actors[0].restart()
        for number in later:
            add(writer, number)
        with pytest.warns(RuntimeWarning, match="lost the 3 steps"):
            stop(lambda: writer.flush(durable=True))
            writer.flush(durable=True)
        with warnings.catch_warnings(action="error"):
            writer.flush(durable=True)
        assert stored(writer) == later

    at_every_line(trial)


@pytest.mark.parametrize("name", ["durable flush", "save", "save elsewhere", "close"])
def test_folder_resumes_whole_after_an_interrupted_save_or_close(local_ray, monkeypatch, tmp_path, name):
    monkeypatch.setattr(
        os, "fsync", lambda _: None
    )  # Hundreds of saves, none of which must outlast a power cut.
    folders = (tmp_path / str(number) for number in itertools.count())

    def trial(stop):
        folder, copy = next(folders), next(folders)
        service = two_shards(folder=folder)
        writer = service.writer(1)
        add(writer, 13)
        calls = {
            "durable flush": lambda: writer.flush(durable=True),
            "save": service.save,
            "save elsewhere": lambda: service.save(copy),
            "close": service.close,
        }
        stop(calls[name])
        running = {actor.instance is not None for actor in local_ray.actors}
        assert len(running) == 1
        if running == {True}:
            add(writer, 14)
            writer.flush()
        service.close()
        assert stored(make(writers=2, shards=2, folder=folder)) == [*BOTH, 13] + [14] * running.pop()
        if copy.exists():  # The shards finish an interrupted save, which may begin after the later write.
            assert stored(make(writers=2, shards=2, folder=copy)) in ([*BOTH, 13], [*BOTH, 13, 14])
        local_ray.kill_all()

    at_every_line(trial)


def test_write_that_ray_cannot_accept_yet_is_sent_later(local_ray, monkeypatch):
    monkeypatch.setattr(sender, "LINGER_SECONDS", 0)
    service = make()
    add(service, 0)

    def full(*_):
        raise ray.exceptions.ObjectStoreFullError("full")

    with monkeypatch.context() as patch:
        patch.setattr(Actor, "run", full)
        add(service, 1)
        with pytest.raises(ray.exceptions.ObjectStoreFullError):
            service.flush()
    assert stored(service) == [0, 1]


def test_writer_on_ray_survives_an_interrupt_at_every_line_of_add(serve, monkeypatch):
    monkeypatch.setattr(sender, "LINGER_SECONDS", 0)
    service = serve(rb.ReplayBuffer, 10_000, example=link(0))
    numbers, returned = itertools.count(0, 2), []

    def trial(stop):
        number = next(numbers)
        stop(lambda: add(service, number))
        add(service, number + 1)
        returned.append(number + 1)

    at_every_line(trial)
    held = stored(service)
    assert held == sorted(set(held)) and set(returned) <= set(held)
    assert all(second == first + 1 for first, second in joined(service))


def test_real_signal_during_a_wait_for_a_silent_shard_loses_nothing(serve):
    service = serve(rb.SequenceBuffer, 100, example=0)
    add(service, 0)
    with frozen_shard(service, 0), pytest.raises(KeyboardInterrupt):
        add(service, 1)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        service.flush()
    # From another thread, which would wait for ever for a lock that the interrupt had left held.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(add, service, 2).result(PATIENCE)
    assert stored(service) == [0, 1, 2]
    assert joined(service) == {(0, 1), (1, 2)}

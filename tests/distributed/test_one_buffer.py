"""Shards on two nodes behave as one buffer."""

from typing import NamedTuple

import numpy as np
import optree
import pytest
import ray
from support.services import chain, link
from support.statistics import assert_drawn_evenly, assert_shares

import replaybank as rb
from replaybank.core.starts import Starts
from replaybank.host.buffer import engine_of
from replaybank.host.samplers.drawing import log_start_mass

LINEAR = rb.Prioritized(alpha=1, beta=1, eps=0)


def assert_same(got, expected):
    """Compare all but the ids."""
    names = [name for name in expected.__dataclass_fields__ if name not in ("ids", "start", "weight")]
    optree.tree_map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True),
        *([getattr(record, name) for name in names] for record in (got, expected)),
    )
    np.testing.assert_allclose(got.weight, expected.weight, rtol=1e-5, strict=True)


def dataset(steps):
    """Episodes of ten steps, with one array more than a step needs."""
    episodes = chain(0, steps)
    return {
        "observations": episodes.obs,
        "actions": episodes.action,
        "rewards": episodes.reward,
        "next_observations": episodes.next_obs,
        "terminals": episodes.obs % 10 == 9,
        "timeouts": np.zeros(steps, bool),
        "cost": episodes.obs / 2,
    }


def test_random_writes_read_back_as_from_one_host_buffer(serve):
    class Extras(NamedTuple):
        skill: np.ndarray

    rng, writers, envs = np.random.default_rng(0), 3, 2
    obs = {"pixels": np.zeros((96, 96, 3), np.uint8), "state": np.float32(0)}
    options = {
        "example": rb.Step(obs, 0, 0.0, obs, False, extras=Extras(0)),
        "frame_stack": {"pixels": 3},
        "stack_axis": {"pixels": -1},
        "sampler": rb.Prioritized(),
    }
    service = serve(rb.ReplayBuffer, 240, envs, writers=writers, shards=2, **options)
    model = rb.ReplayBuffer(240, writers * envs, **options)
    clients = [service.writer(number) for number in range(writers)]
    frames, clocks = rng.integers(256, size=(96, 96, 2000), dtype=np.uint8), np.zeros((writers, envs), int)

    def observe(times):
        pixels = np.moveaxis(frames[:, :, times[..., None] + np.arange(3)], (0, 1), (2, 3))
        return {"pixels": pixels, "state": times.astype(np.float32)}

    # The longest is a message of its own, and laps its envs.
    for turn, length in enumerate([1, 1, 3, 45, 1, 7, 1, 1, 2, 12, 1, 5, 1, 1, 30, 1, 4, 1]):
        writer, shape = rng.integers(writers), (length, envs)
        mask, priority = rng.random(shape) < 0.9, rng.random(shape) if turn % 2 else None
        times = clocks[writer] + np.cumsum(mask, axis=0)
        clocks[writer] = times[-1]
        ends = rng.random((2, *shape)) < 0.05
        steps = rb.Step(observe(times), times, rng.random(shape), observe(times + 1), *ends, Extras(times))
        if length == 1:
            one = optree.tree_map(lambda leaf: leaf[0], (steps, mask, priority))
            clients[writer].add(*one[:2], priority=one[2])
        else:
            clients[writer].extend(steps, mask, priority=priority)
        mine = np.arange(writers * envs) // envs == writer
        wide = optree.tree_map(lambda leaf: np.concatenate([leaf] * writers, 1), (steps, mask, priority))
        model.extend(wide[0], wide[1] & mine, priority=wide[2])
        if turn % 5 == 0:
            clients[writer].cut([True, False])
            model.cut(mine & (np.arange(writers * envs) % 2 == 0))
        steps.obs["pixels"][:] = 0  # The writer has its own copy.
    for client in clients:
        client.flush()

    assert (len(service), service.is_full()) == (len(model), model.is_full())
    assert service.nbytes > 240 * 96 * 96
    optree.tree_map(np.testing.assert_array_equal, service.contents(), model.contents())
    ids, own = service.ids(), model.ids()
    np.testing.assert_array_equal(service.priorities(ids), model.priorities(own))
    order = rng.integers(len(ids), size=(5, 8))
    for buffer, names in ((service, ids[order]), (model, own[order])):
        buffer.update_priorities(names, order / 7)
        buffer.update(names[0], Extras(-order[0]))
    assert_same(service.get(ids, gamma=0.9, n_step=4), model.get(own, gamma=0.9, n_step=4))
    assert_same(service.get(ids[order], gamma=1, beta=0.9), model.get(own[order], gamma=1, beta=0.9))
    for boundaries in ("cross", "within", "pad", "align_end"):
        assert_same(
            service.get_sequences(ids[order], 3, boundaries), model.get_sequences(own[order], 3, boundaries)
        )
    assert_same(service.get(service.ids(newest=3), gamma=1), model.get(model.ids(newest=3), gamma=1))
    assert_same(
        service.get(clients[2].ids(newest=3), gamma=1), model.get(model.ids(newest=3)[:, 4:], gamma=1)
    )
    assert_same(service.get(ids[:0], gamma=1), model.get(own[:0], gamma=1))

    batch = service.sample(32, gamma=0.9, n_step=3)
    assert_same(batch, service.get(batch.ids, gamma=0.9, n_step=3))
    assert type(batch.extras) is Extras
    assert batch.obs["pixels"].flags.writeable
    windows = service.sample_sequences(4, 3, "within")
    assert_same(windows, service.get_sequences(windows.start, 3, "within"))

    service.clear()
    assert not service.can_sample()
    assert not service.get(ids[:9], gamma=1).mask.any()
    with pytest.raises(rb.NotEnoughData):
        service.sample(32, gamma=0.9, n_step=3)


def test_tasks_write_streams_of_their_own_and_are_drawn_by_size(serve):
    service = serve(rb.ReplayBuffer, 300, example=link(0), writers=3, shards=2)

    @ray.remote(num_cpus=0)
    def write(service, number, first, stop):
        with service.writer(number) as writer:
            for obs in range(first, stop):
                writer.add(link(obs))

    # Each goes on where the one before stops, so only the streams keep them apart.
    bounds = [0, 5, 20, 60]
    ray.get([write.remote(service, number, *bounds[number : number + 2]) for number in range(3)])
    batches = [service.sample(500, gamma=1.0, n_step=100) for _ in range(20)]

    obs = np.concatenate([batch.obs for batch in batches])
    assert_drawn_evenly(obs, range(60))
    assert_drawn_evenly(np.concatenate([batch.obs[:100] for batch in batches]), range(60))
    ends = np.take(bounds, np.searchsorted(bounds, obs, side="right"))
    np.testing.assert_array_equal(np.concatenate([batch.reward for batch in batches]), ends - obs)
    assert len({batch.obs.tobytes() for batch in batches}) == 20
    assert all((batch.weight == 1).all() for batch in batches)

    drawn = ray.remote(num_cpus=0)(lambda client: client.sample_sequences(3000, 5).data.obs[:, 0])
    assert_drawn_evenly(ray.get(drawn.remote(service)), [0, *range(5, 16), *range(20, 56)])

    # The example has no extras, so the file's are left out, whether or not there is room to spare.
    for steps in (90, 300):
        service.clear()
        service.preload(dataset(steps))
        stored = service.get(service.ids(), gamma=1.0, n_step=100)
        assert sorted(stored.obs) == list(range(steps))
        np.testing.assert_array_equal(stored.reward, 10 - stored.obs % 10)


def test_a_preload_whose_ends_are_in_doubt_refuses_a_critic_until_it_is_cleared(serve):
    service = serve(rb.ReplayBuffer, 100, example=link(0), writers=2, shards=2)
    arrays = {name: array for name, array in dataset(40).items() if name not in ("terminals", "timeouts")}
    arrays["dones"] = np.arange(40) % 10 == 9
    service.preload(arrays)
    assert service.sample_sequences(4, 2).mask.all()
    with pytest.raises(ValueError, match=r"in doubt.*time_limit=10"):
        service.sample(4, gamma=1.0)
    service.clear()
    service.preload(arrays, time_limit=10)
    assert service.sample(4, gamma=1.0).discount.all()


def test_preload_keeps_the_extras_that_the_example_has(serve):
    service = serve(rb.ReplayBuffer, 100, example=link(0)._replace(extras={"cost": 0.0}))
    with pytest.raises(TypeError, match="frame_stack"):
        service.preload(dataset(20), frame_stack=2)
    service.preload(dataset(20))
    np.testing.assert_array_equal(service.contents().extras["cost"], np.arange(20) / 2)


def test_priorities_and_windows_follow_the_mass_of_allowed_starts(serve):
    service = serve(rb.SequenceBuffer, 24, example=0, writers=2, shards=2, sampler=LINEAR)
    # Most of the first shard's mass lies on rows that start no full window.
    priority = {0: 1, 1: 2, 2: 30, 3: 40, 4: 5, 5: 60, 6: 70} | {row: row / 10 for row in range(103, 115)}
    with service.writer(0) as first, service.writer(1) as second:
        first.extend(np.arange(7), done=np.arange(7) == 3, priority=[priority[row] for row in range(7)])
        second.extend(np.arange(100, 115), priority=np.arange(100, 115) / 10)
    full = [*range(5), *range(103, 113)]
    starts = {"pad": priority, "cross": full, "within": [0, 1, *full[4:]], "align_end": full}

    for boundaries, allowed in starts.items():
        windows = service.sample(6000, 3, boundaries)
        rows = service.get(windows.start, 1).data[:, 0]
        assert_shares(rows, {row: priority[row] for row in allowed})
        masses = np.array([priority[row] for row in rows])
        np.testing.assert_allclose(windows.weight, masses.min() / masses, rtol=1e-5)
    assert service.can_sample(12, "within")

    ids = service.ids()
    service.update_priorities(ids, [0] * 7 + [1] * 11 + [500])
    service.flush()
    assert service.sample(500, 1).data.min() >= 103
    with service.writer(0) as first:
        first.add(7)
        assert service.priorities(first.ids(newest=1)).tolist() == [500]
    service.update_priorities(ids[7:], np.zeros(12))
    assert service.can_sample() and not service.can_sample(2)


def test_recent_counts_the_steps_of_all_shards_and_hindsight_runs_in_them(serve):
    def step(at):
        obs = [{"achieved_goal": float(x), "desired_goal": -1.0} for x in (at, at + 1)]
        return rb.Step(obs[0], at, 0.0, obs[1], False)

    sampler = rb.Recent(newest=12, half_life=6)
    service = serve(rb.ReplayBuffer, 60, example=step(0), writers=3, shards=2, sampler=sampler)
    stops = [2, 110, 230]
    for number, stop in enumerate(stops):
        with service.writer(number) as writer:
            for at in range(100 * number, stop):
                writer.add(step(at))

    hindsight = rb.Hindsight(lambda achieved, desired: desired - achieved, "final", ratio=1)
    batch = service.sample(6000, gamma=0.5, hindsight=hindsight)

    # Each of three envs offers its newest 4, and has a half-life of 2.
    shares = {stop - 1 - age: 0.5 ** (age / 2) for stop in stops for age in range(min(4, stop))}
    assert_shares(batch.action, shares)
    np.testing.assert_array_equal(batch.reward, np.take(stops, batch.action // 100) - batch.action - 1)


@pytest.mark.parametrize("sampler", [rb.Uniform(), LINEAR, rb.Recent(newest=90), rb.Recent(half_life=40)])
def test_mass_of_starts_is_that_of_a_list(sampler):
    rng, slots = np.random.default_rng(0), 150
    buffer = rb.SequenceBuffer(3 * slots, 3, sampler=sampler, example=0)
    done, mask, priority = (
        rng.random((400, 3)) < 0.03,
        rng.random((400, 3)) < [0.1, 0.6, 1],
        rng.random((400, 3)),
    )
    buffer.extend(np.zeros((400, 3), int), mask, done=done, priority=priority if sampler == LINEAR else None)
    engine = engine_of(buffer)
    newest, rate = engine.config.recency

    for length, boundaries in [(1, "cross"), (9, "cross"), (9, "within"), (70, "within"), (150, "align_end")]:
        total = 0.0
        for env in range(3):
            ends, masses = (x[mask[:, env], env][-slots:] for x in (done, priority))
            for start in range(len(ends) - length + 1):
                age = len(ends) - length - start
                if age < newest and not (boundaries == "within" and ends[start : start + length - 1].any()):
                    by_age = np.exp(-rate * age) * -np.expm1(-rate) if rate else 1
                    total += masses[start] if sampler == LINEAR else by_age
        log_mass = log_start_mass(engine.store, engine.sampler, Starts.of_windows(length, boundaries))
        assert np.exp(log_mass) == pytest.approx(total, rel=1e-6)


@pytest.mark.parametrize("shards", [1, 2])
def test_batches_whose_replies_come_in_pieces_are_whole_and_do_not_overlap(serve, shards):
    rows = np.arange(8, dtype=np.int32)[:, None] + np.arange(1001, dtype=np.int32)
    service = serve(rb.ItemBuffer, 8, example=rows[0], writers=2, shards=shards)
    for number in range(2):
        with service.writer(number) as writer:
            writer.extend(rows[4 * number : 4 * number + 4])
    for _ in range(10):
        batch = service.sample(33)
        np.testing.assert_array_equal(batch.data, batch.data[:, :1] + np.arange(1001))
        np.testing.assert_array_equal(batch.data, service.get(batch.ids).data)
        batch.data[:] = -1

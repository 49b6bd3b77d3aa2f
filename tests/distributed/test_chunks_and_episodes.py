"""Chunks, whole episodes, periods, future steps and agents, from two shards as from one buffer."""

import numpy as np
import pytest
from support import Chunk, Model, Steps, Window, assert_same, assert_shares, stack, step
from support.filled import HISTORIES, samplers, stacked

import replaybank as rb
from replaybank.distributed import ReplayService

OFFSETS = {"obs": [-1, 0], "next_obs/pixels": 1, "action": range(-1, 3), "": [2]}


def filled(make, sampler):
    """Return a service of three writers in two shards, its model, and the model's steps by their ids."""
    sources = [Steps(None, stacked, depth=2) for _ in HISTORIES]
    example = sources[0].example
    service = make(
        rb.ReplayBuffer,
        33,
        example=example,
        writers=3,
        shards=2,
        sampler=sampler,
        frame_stack={"pixels": 2},
        seed=0,
    )
    model, writers = Model(33, 3, example=example, sampler=sampler), [service.writer(n) for n in range(3)]
    for word in zip(*HISTORIES, strict=True):
        writes = [source.one(letter)[:2] for source, letter in zip(sources, word, strict=True)]
        model.add(*stack(writes))
        for writer, write in zip(writers, writes, strict=True):
            writer.add(*write)
    for writer in writers:
        writer.flush()
    if isinstance(sampler, rb.Prioritized):
        priorities = np.random.default_rng(0).uniform(0.2, 5, len(model))
        model.update_priorities(model.entries(), priorities)
        service.update_priorities(service.ids(), priorities)
    return service, model, dict(zip(map(tuple, service.ids().tolist()), model.entries(), strict=True))


def entries(named, ids):
    return [named.get(tuple(each)) for each in ids.reshape(-1, 3).tolist()]


def check_chunks(chunks, view, model, named):
    starts = entries(named, chunks.ids)
    rows = {entry: view.row(model, entry) for entry in set(starts)}
    assert_same(
        {"data": chunks.data, "valid": chunks.valid, "mask": chunks.mask}, stack([rows[e] for e in starts])
    )
    np.testing.assert_allclose(chunks.weight, model.weights(starts), rtol=1e-5)


@pytest.mark.parametrize("sampler", list(samplers()))
@pytest.mark.parametrize("period", [1, 2])
def test_draws_have_the_shares_of_one_buffer(local_ray, sampler, period):
    service, model, named = filled(ReplayService, samplers(period)[sampler])
    for view in (Window(3, "episode"), Window(3, "within"), Window(3), Window(3, "pad")):
        assert view.can_sample(service)
        assert_shares(entries(named, view.sample(service, 3000).start), view.shares(model))
    assert_shares(entries(named, service.sample(3000, gamma=0.5).ids), model.shares())
    view = Chunk(OFFSETS, margin=(1, 1))
    chunks = view.sample(service, 3000)
    assert_shares(entries(named, chunks.ids), view.shares(model))
    check_chunks(chunks, view, model, named)
    assert view.can_sample(service) and not service.can_sample(margin=(5, 5))


def test_chunks_margins_and_future_steps_cross_real_nodes(serve):
    service, model, named = filled(serve, rb.Prioritized())
    view = Chunk(OFFSETS, "zero")
    check_chunks(view.get(service, service.ids()), view, model, named)
    for _ in range(3):  # A repeated call is drawn ahead.
        check_chunks(view.sample(service, 16), view, model, named)
    assert entries(named, service.ids(margin=(1, 2))) == model.with_margin(1, 2)

    ids = np.stack([service.ids()] * 100)
    later, distance = service.future_ids(ids, decay=0.5)
    assert later.shape == ids.shape and distance.shape == ids.shape[:-1]
    shares = {}
    for entry in model.entries():
        rest = model.rest_of_episode(entry)
        shares |= {(entry, goal, k): 0.5**k / (2 - 0.5 ** (len(rest) - 1)) for k, goal in enumerate(rest)}
    drawn = zip(entries(named, ids), entries(named, later), distance.ravel().tolist(), strict=True)
    assert_shares(drawn, shares)
    last = service.future_ids(service.ids(), decay=1, overflow="clip")[0]
    assert entries(named, last) == [model.rest_of_episode(entry)[-1] for entry in model.entries()]
    steps = model.contents()
    assert_same(service.contents(), steps)
    assert_same(
        service.contents(["reward", "next_obs"]), {"reward": steps.reward, "next_obs": steps.next_obs}
    )


def test_each_agent_has_its_own_termination_and_a_resumed_service_keeps_it(local_ray, tmp_path):
    steps = stack([step(t, t + 1, [1, 1], out) for t, out in enumerate([[0, 0], [0, 1], [1, 1], [0, 0]])])
    options = {"example": step(0, 0, [0, 0], [0, 0]), "folder": tmp_path, "sampler": rb.Uniform(period=3)}
    with ReplayService(rb.ReplayBuffer, 8, **options) as service:
        service.extend(steps)
    with ReplayService(rb.ReplayBuffer, 8, **options) as service:
        batch = service.get(service.ids()[:1], gamma=0.5, n_step=4)
        assert (batch.reward.tolist(), batch.discount.tolist(), batch.steps) == ([[1.75, 1.5]], [[0, 0]], 3)
        assert set(service.sample(50, gamma=0.5).obs.tolist()) == {0, 3}


def test_bad_arguments_are_refused_by_the_client(local_ray):
    rows, items = (ReplayService(kind, 4, example={"x": 0}) for kind in (rb.SequenceBuffer, rb.ItemBuffer))
    with pytest.raises(ValueError, match="The fields are 'x'"):
        rows.sample_chunks(1, {"y": 0})
    with pytest.raises(ValueError, match="fields: expected the path of a field"):
        rows.contents(["y"])
    with pytest.raises(ValueError, match="margin: expected one that fits"):
        rows.ids(margin=(2, 2))
    with pytest.raises(ValueError, match="batch_size: expected data that fits"):
        rows.sample_chunks(2**30, {"x": range(2**18)})
    with pytest.raises(rb.NotEnoughData, match=r"a margin of \(0, 1\)"):
        rows.sample_chunks(1, {"x": 0}, margin=(0, 1))
    for call in (
        lambda: items.sample_chunks(1, {"x": 0}),
        lambda: items.future_ids(items.ids()),
        lambda: items.ids(margin=(0, 1)),
        lambda: items.can_sample(boundaries="episode"),
    ):
        with pytest.raises(TypeError, match="got one of ItemBuffer"):
            call()
    with pytest.raises(ValueError, match="no period for an ItemBuffer"):
        ReplayService(rb.ItemBuffer, 4, example=0, sampler=rb.Uniform(period=2))

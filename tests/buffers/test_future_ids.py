"""`future_ids`: a later step of the same episode."""

from collections import Counter

import numpy as np
import pytest
from support import assert_drawn_evenly, assert_shares
from support.filled import filled, rows_of
from support.mixtures import mix

import replaybank as rb


@pytest.mark.parametrize(
    ("decay", "shares"),
    [(0.5, {0: 4, 1: 2, 2: 1}), (None, {0: 1, 1: 1, 2: 1}), (1, {0: 1, 1: 1, 2: 1}), (0, {0: 1})],
)
def test_chances_fall_with_the_distance_and_stop_at_the_episodes_end(runtime, decay, shares):
    buffer = rows_of(runtime, range(3), range(10, 11))
    later, distance = buffer.future_ids(buffer.ids()[np.zeros(2000, int)], decay=decay)
    assert distance.dtype == np.int32 and (buffer.get(later, 1).data["obs"][:, 0] == distance).all()
    assert_shares(distance, shares)


@pytest.mark.parametrize("kind", ["SequenceBuffer", "ReplayBuffer"])
@pytest.mark.parametrize("decay", [None, 0.6])
def test_every_slot_draws_as_in_the_model_whatever_the_sampler(runtime, kind, decay):
    pair = filled(runtime, kind, rb.Prioritized(period=2))
    ids = np.stack([pair.slot_ids()] * 200)
    later, distance = pair.buffer.future_ids(ids, decay=decay)
    assert later.shape == ids.shape and distance.shape == ids.shape[:-1]
    shares = {(None, None, 0): pair.entries(ids[0]).count(None)}
    for entry in pair.model.entries():
        rest = pair.model.rest_of_episode(entry)
        masses = (decay or 1.0) ** np.arange(len(rest))
        shares |= {(entry, goal, k): masses[k] / masses.sum() for k, goal in enumerate(rest)}
    assert_shares(zip(pair.entries(ids), pair.entries(later), distance.ravel().tolist(), strict=True), shares)


@pytest.mark.parametrize(("decay", "shares"), [(0.5, {0: 2, 1: 1, 2: 1}), (1, {2: 1}), (0, {0: 1})])
def test_clip_moves_a_distance_past_the_episodes_end_to_that_end(runtime, decay, shares):
    buffer = rows_of(runtime, range(3), range(10, 11))
    later, distance = buffer.future_ids(buffer.ids()[np.zeros(20_000, int)], decay=decay, overflow="clip")
    assert distance.dtype == np.int32 and (buffer.get(later, 1).data["obs"][:, 0] == distance).all()
    assert_shares(distance, shares)


def test_every_slot_clips_as_a_geometric_distance_in_the_model_would(runtime):
    pair = filled(runtime, "ReplayBuffer", rb.Prioritized(period=2))
    ids = np.stack([pair.slot_ids()] * 200)
    later, distance = pair.buffer.future_ids(ids, decay=0.6, overflow="clip")
    shares = Counter({(None, None, 0): pair.entries(ids[0]).count(None)})
    for entry in pair.model.entries():
        rest = pair.model.rest_of_episode(entry)
        for drawn in range(100):
            k = min(drawn, len(rest) - 1)
            shares[entry, rest[k], k] += 0.4 * 0.6**drawn
    assert_shares(zip(pair.entries(ids), pair.entries(later), distance.ravel().tolist(), strict=True), shares)


def test_a_stale_id_gives_a_null_id(runtime):
    buffer = rows_of(runtime, range(3), capacity=3, running=True)
    oldest, null = buffer.ids()[0], buffer.ids(newest=4)[0]
    buffer.add({"obs": np.int32(3), "action": np.int32(3)})
    later, distance = buffer.future_ids(oldest)
    assert later.tolist() == null.tolist() and distance.tolist() == 0


def test_a_mixture_draws_within_each_ids_member(runtime):
    mixture = mix([rows_of(runtime, range(2)), rows_of(runtime, range(10, 12))])
    now = mixture.sample(800, 1)
    later, distance = mixture.future_ids(now.start)
    first, second = now.data["obs"][:, 0], mixture.get(later, 1).data["obs"][:, 0]
    assert (second == first + distance).all()
    shares = {(0, 0): 1, (0, 1): 1, (1, 1): 2, (10, 10): 1, (10, 11): 1, (11, 11): 2}
    assert_shares(zip(first.tolist(), second.tolist(), strict=True), shares)
    last = mixture.get(mixture.future_ids(now.start, decay=1, overflow="clip")[0], 1).data["obs"][:, 0]
    assert (last == np.where(first < 10, 1, 11)).all()


def test_a_decay_outside_0_to_1_is_refused(runtime):
    buffer = rows_of(runtime, range(2))
    with pytest.raises(ValueError, match="decay: expected"):
        buffer.future_ids(buffer.ids(), decay=1.5)
    with pytest.raises(ValueError, match='decay: expected a number with overflow="clip"'):
        buffer.future_ids(buffer.ids(), overflow="clip")


def test_the_last_step_of_an_episode_that_fills_the_buffer_can_be_drawn(runtime):
    buffer = runtime.SequenceBuffer(100, example=np.int32(0))
    buffer.extend(np.arange(100, dtype=np.int32))
    assert_drawn_evenly(buffer.future_ids(buffer.ids()[np.zeros(3000, int)])[1], range(100))

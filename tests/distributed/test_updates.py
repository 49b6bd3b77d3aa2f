"""Rewriting stored steps, counting them and reseeding, across shards."""

import numpy as np
import pytest
from support.services import chain, link
from support.statistics import assert_shares

import replaybank as rb
from replaybank.distributed import ReplayService


def make(sampler=None, **options):
    sampler = sampler or rb.Prioritized()
    return ReplayService(rb.ReplayBuffer, 8, example=link(0), writers=2, shards=2, sampler=sampler, **options)


def fill(service):
    """Put the steps 0 and 1 on one shard, and 10 and 11 on the other."""
    for number in range(2):
        with service.writer(number) as writer:
            writer.extend(chain(10 * number, 10 * number + 2))
    return service


@pytest.fixture
def service(local_ray):
    return fill(make())


def test_rewards_and_actions_can_be_rewritten(service):
    ids = service.ids()
    service.update(ids[[3, 0]], reward=[5.0, 6.0])
    service.update(ids[1:3], action=[-1, -2])
    assert service.contents().action.tolist() == [0, -1, -2, 11]
    assert service.get(ids, gamma=1, n_step=2).reward.tolist() == [7, 1, 6, 5]


def test_nothing_changes_where_the_mask_is_false_whatever_the_id(service):
    ids, mask = service.ids().reshape(2, 2, 3), np.array([[True, False], [False, True]])
    given = ids.copy()
    given[0, 1], given[1, 0] = 0, ids[1, 0] + np.int32([99, 0, 0])
    service.update(given, reward=np.full((2, 2), 5.0), mask=mask)
    service.update_priorities(given, np.where(mask, 3, np.nan), mask=mask)
    service.flush()
    assert service.contents().reward.tolist() == [5, 1, 1, 5]
    assert service.priorities(ids).tolist() == [[3, 1], [1, 3]]


@pytest.mark.parametrize(("mask", "expected"), [(False, 1), (np.True_, 4)])
def test_one_mask_covers_the_call(service, mask, expected):
    ids = service.ids()
    service.update(ids, reward=np.full(4, 4.0), mask=mask)
    service.update_priorities(ids, np.full(4, 4.0), mask=mask)
    assert service.contents().reward.tolist() == service.priorities(ids).tolist() == [expected] * 4


def test_bad_update_is_refused_and_changes_nothing(service):
    ids = service.ids()
    with pytest.raises(ValueError, match=r"mask: expected bool\[4\]"):
        service.update(ids, reward=np.zeros(4), mask=[True, False])
    with pytest.raises(ValueError, match="finite"):
        service.update_priorities(ids, [2, 2, 2, np.nan], mask=[True, False, False, True])
    with pytest.raises(TypeError, match="reward: expected only for a ReplayBuffer"):
        (uniform := ReplayService(rb.ItemBuffer, 8, example=0)).update(ids[:0], reward=[])
    with pytest.raises(ValueError, match=r"exclude: expected .*Weighted\(\), got Uniform"):
        uniform.exclude(ids[:0])
    assert service.contents().reward.tolist() == service.priorities(ids).tolist() == [1] * 4


def test_weights_and_exclusion_hold_across_shards_batches_drawn_ahead_and_a_resume(local_ray, tmp_path):
    service = fill(make(rb.Weighted(), seed=0))
    ids = service.ids()
    service.update_priorities(ids, [1, 2, 0, 5])
    for _ in range(3):
        assert_shares((batch := service.sample(2048, gamma=1)).obs, {0: 1, 1: 2, 11: 5})
    assert (batch.weight == 1).all()
    service.exclude(ids, mask=[True, False, False, True])
    assert_shares(service.sample(2048, gamma=1).obs, {1: 1})
    assert service.ids(margin=(0, 0)).tolist() == ids[1:3].tolist()
    service.exclude(ids[1])
    assert not service.can_sample()
    with pytest.raises(ValueError, match=r"beta: expected .*Prioritized"):
        service.sample(1, gamma=1, beta=0.5)

    service.save(tmp_path)
    resumed = make(rb.Weighted(), folder=tmp_path)
    with resumed.writer(1) as writer:
        writer.add(link(20))
    resumed.include(resumed.ids()[1:])
    assert_shares(resumed.sample(2048, gamma=1).obs, {1: 2, 11: 5, 20: 1})


def test_counts_cover_all_shards_and_outlast_eviction_and_a_resume(service, tmp_path):
    for number in range(2):
        with service.writer(number) as writer:  # Taking over the envs is a cut that was asked for.
            writer.extend(chain(20, 23))
            writer.extend(chain(30, 32))
    assert (len(service), service.num_added, service.noticed_cuts) == (8, 14, 2)
    service.save(tmp_path)
    resumed = make(folder=tmp_path)
    assert (resumed.num_added, resumed.noticed_cuts) == (14, 2)


def test_reseeding_repeats_the_draws_of_a_seed_even_with_batches_drawn_ahead(service):
    def draws(source):
        return [source.sample(16, gamma=1).obs.tolist() for _ in range(5)]

    expected = draws(fill(make(seed=7)))
    draws(service)
    service.reseed(7)
    assert draws(service) == expected
    service.reseed(8)
    assert draws(service) != expected

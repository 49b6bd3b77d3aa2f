"""`num_added`, `noticed_cuts`, new rewards and actions, and masked updates, in small worked cases."""

import numpy as np
import pytest
from support.checkpoints import load

import replaybank as rb

NAN = float("nan")
EXAMPLE = rb.Step(
    np.float32(0), {"move": np.int32(0), "aim": np.zeros(2, np.float32)}, 0.0, np.float32(0), False
)


def steps(obs, next_obs=None, terminated=False, truncated=False):
    """Steps from `obs` to `obs + 1`, whose reward and move are `obs` too."""
    obs = np.float32(obs)
    action = {"move": obs.astype(np.int32), "aim": np.zeros((*obs.shape, 2), np.float32)}
    flags = (np.broadcast_to(np.bool_(flag), obs.shape) for flag in (terminated, truncated))
    return rb.Step(obs, action, obs, obs + 1 if next_obs is None else np.float32(next_obs), *flags)


def four_steps(runtime, **options):
    buffer = runtime.ReplayBuffer(8, example=EXAMPLE, **options)
    buffer.extend(steps([0, 1, 2, 3]))
    return buffer


def mixture_of(runtime, members):
    if runtime.is_host:
        return rb.Mixture(members, [0.5, 0.5])
    if runtime.is_torch:
        return type(members[0])(runtime.module.Mixture([member.buffer for member in members], [0.5, 0.5]))
    from support.adapter import OnJax

    import replaybank.jax as rbx

    mixture = rbx.Mixture([member.buffer for member in members], [0.5, 0.5])
    return OnJax(mixture, tuple(member.state for member in members))


@pytest.mark.parametrize("kind", ["ItemBuffer", "SequenceBuffer"])
def test_num_added_counts_overwritten_and_cleared_rows_but_not_masked_ones(runtime, kind, tmp_path):
    buffer = runtime.make(kind, 4, 2, example=np.int32(0))
    assert buffer.num_added == 0
    buffer.extend(np.zeros((5, 2), np.int32))
    buffer.add(np.zeros(2, np.int32), np.array([False, True]))
    buffer.clear()
    buffer.save(tmp_path)
    for each in (buffer, load(runtime, tmp_path)):
        assert (each.num_added, each.noticed_cuts, len(each)) == (11, 0, 0)


def test_only_jumps_without_a_flag_or_a_cut_are_noticed(runtime):
    buffer = runtime.ReplayBuffer(8, example=EXAMPLE)
    buffer.extend(steps([5, 6, 20, 30], terminated=[0, 1, 0, 0], truncated=[0, 0, 1, 0]))
    buffer.cut()
    buffer.add(steps(40))
    buffer.add(steps(77), False)
    buffer.add(steps(41))
    assert buffer.noticed_cuts == 0
    buffer.add(steps(50))
    buffer.extend(steps([60, 61, 70, 80]))
    assert (buffer.num_added, buffer.noticed_cuts) == (11, 4)
    buffer.clear()
    buffer.add(steps(90))
    assert (buffer.num_added, buffer.noticed_cuts) == (12, 4)


def test_noticed_cuts_of_all_envs_survive_a_checkpoint_and_count_on(runtime, tmp_path):
    buffer = runtime.ReplayBuffer(4, 2, example=EXAMPLE)
    buffer.extend(steps([[0, 0], [1, 10], [20, 20], [21, 30]]))
    buffer.save(tmp_path)
    loaded = load(runtime, tmp_path)
    assert (loaded.num_added, loaded.noticed_cuts) == (8, 4)
    loaded.add(steps([22, 40]))
    assert (loaded.num_added, loaded.noticed_cuts) == (10, 5)


def test_steps_of_16_envs_given_flat_to_extend_show_in_noticed_cuts(runtime):
    buffer = runtime.ReplayBuffer(64, example=EXAMPLE)
    for time in range(3):
        buffer.extend(steps(100 * np.arange(16) + time))
    assert (buffer.num_added, buffer.noticed_cuts) == (48, 47)


def test_new_rewards_and_actions_are_read_back_and_summed(runtime):
    buffer = four_steps(runtime)
    ids = buffer.ids()
    buffer.update(ids[[1, 2, 1]], reward=np.float32([7, 20, 10]))
    buffer.update(ids[:1], action={"aim": np.float32([[4, 5]])})
    batch = buffer.get(ids, gamma=0.5, n_step=2)
    assert batch.reward.tolist() == [5, 20, 21.5, 3]
    assert batch.action["aim"].tolist() == [[4, 5], [0, 0], [0, 0], [0, 0]]
    assert batch.action["move"].tolist() == batch.obs.tolist() == [0, 1, 2, 3]


def test_one_update_rewrites_extras_reward_and_action_or_none_of_them(runtime):
    buffer = runtime.ReplayBuffer(8, example=EXAMPLE._replace(extras={"value": np.float32(0)}))
    buffer.extend(steps([0, 1])._replace(extras={"value": np.float32([0, 1])}))
    ids, new = buffer.ids()[:1], np.float32([9])
    with pytest.raises(ValueError, match="move"):
        buffer.update(ids, {"value": -new}, reward=-new, action={"move": np.int32([1, 2])})
    assert buffer.contents().reward.tolist() == buffer.contents().extras["value"].tolist() == [0, 1]
    buffer.update(ids, {"value": new}, reward=new, action={"move": np.int32([9])})
    stored = buffer.contents()
    assert (
        stored.reward.tolist() == stored.extras["value"].tolist() == stored.action["move"].tolist() == [9, 1]
    )


def test_reward_is_refused_by_a_buffer_of_items(runtime):
    buffer = runtime.ItemBuffer(4, example={"reward": np.float32(0)})
    buffer.add({"reward": np.float32(1)})
    with pytest.raises(TypeError, match=r"reward.*ReplayBuffer"):
        buffer.update(buffer.ids(), reward=np.float32([2]))


def test_masked_update_changes_nothing_even_where_it_repeats_an_id(runtime):
    buffer = four_steps(runtime)
    ids = buffer.ids()
    buffer.update(ids[[1, 2, 1]], reward=np.float32([10, 20, 30]), mask=np.array([True, False, False]))
    buffer.update(np.zeros_like(ids), reward=np.full(4, NAN, np.float32), mask=False)
    buffer.update(ids[3:], reward=np.float32([40]), mask=np.True_)
    assert buffer.contents().reward.tolist() == [0, 10, 2, 40]


def test_masked_priorities_are_not_stored_refused_counted_or_given_to_new_steps(runtime):
    buffer = four_steps(runtime, sampler=rb.Prioritized())
    ids = buffer.ids()
    mask = np.array([True, False, False, False])
    buffer.update_priorities(ids[[1, 1, 2, 3]], np.float32([2, 50, NAN, -1]), mask=mask)
    buffer.update_priorities(np.zeros_like(ids), np.float32([0, 0, 99, NAN]), mask=False)
    buffer.update_priorities(ids[3:], np.float32([0.5]), mask=True)
    buffer.add(steps(4))
    assert buffer.priorities(buffer.ids()).tolist() == [1, 2, 1, 0.5, 2]
    if not runtime.is_host:
        assert buffer.ignored_priorities() == 0


def test_mask_of_another_shape_than_the_ids_is_refused(runtime):
    buffer = four_steps(runtime, sampler=rb.Prioritized())
    ids, values, mask = buffer.ids(), np.ones(4, np.float32), np.ones(3, bool)
    with pytest.raises(ValueError, match="mask"):
        buffer.update(ids, reward=values, mask=mask)
    with pytest.raises(ValueError, match="mask"):
        buffer.update_priorities(ids, values, mask=mask)
    assert buffer.contents().reward.tolist() == [0, 1, 2, 3]


def test_mixture_sums_its_members_counts_and_passes_updates_on(runtime):
    members = [runtime.ReplayBuffer(8, example=EXAMPLE, sampler=rb.Prioritized()) for _ in range(2)]
    members[0].extend(steps([0, 1, 5]))
    members[1].extend(steps([10, 15, 20]))
    mixture = mixture_of(runtime, members)
    assert (mixture.num_added, mixture.noticed_cuts) == (6, 3)
    batch = mixture.sample(64, gamma=1.0)
    odd = batch.obs % 2 == 1
    mixture.update(batch.ids, reward=-batch.obs, action={"move": np.full(64, 7, np.int32)}, mask=odd)
    mixture.update_priorities(batch.ids, np.where(odd, 3, NAN).astype(np.float32), mask=odd)
    mixture.update_priorities(batch.ids, np.full(64, 9, np.float32), mask=False)
    again = mixture.get(batch.ids, gamma=1.0)
    assert again.reward.tolist() == np.where(odd, -batch.obs, batch.obs).tolist()
    assert again.action["move"].tolist() == np.where(odd, 7, batch.obs).tolist()
    assert mixture.priorities(batch.ids).tolist() == np.where(odd, 3, 1).tolist()

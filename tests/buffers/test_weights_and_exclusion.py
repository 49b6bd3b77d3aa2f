"""`Weighted`, `exclude` and `include`, in cases that are worked by hand. The state machines do the rest."""

import copy
import functools
import itertools
import pickle

import jax
import numpy as np
import pytest
from support.mixtures import mix
from support.runtimes import HOST, JAX, TORCH
from support.statistics import assert_shares
from support.streams import step
from support.torch_faults import out_of_memory

import replaybank as rb
from replaybank import Prioritized, Weighted, cli, datasets
from replaybank.integrations.torch import ReplayDataset

PROPORTIONAL = Prioritized(alpha=1.0, eps=0.0)
both_samplers = pytest.mark.parametrize(
    "sampler", [Weighted(), PROPORTIONAL], ids=["weighted", "prioritized"]
)


def add(buffer, n, **options):
    buffer.add(step(n, n + 1, reward=2**n), **options)


def steps_2_to_5(runtime, sampler):
    """A buffer of capacity 4 that was given steps 0..5, and their ids. Step n has `obs` n and reward 2**n."""
    buffer, ids = runtime.ReplayBuffer(4, example=step(0, 0), sampler=sampler), []
    for n in range(6):
        add(buffer, n)
        ids.append(buffer.ids(newest=1)[0])
    return buffer, np.stack(ids)


def draw(buffer):
    return buffer.sample(4096, gamma=1.0, n_step=2)


def listed(buffer, ids):
    """The numbers of the steps that an epoch would visit."""
    return [ids.tolist().index(each) for each in buffer.ids(margin=(0, 0)).tolist()]


def test_steps_are_drawn_by_their_weights_and_a_new_one_has_1(runtime):
    buffer, ids = steps_2_to_5(runtime, Weighted())
    buffer.update_priorities(ids[2:], np.float32([0, 1, 3, 0]))
    assert_shares((batch := draw(buffer)).obs, {3: 1, 4: 3})
    assert (batch.weight == 1).all()
    assert buffer.get(ids[2:], gamma=1.0).weight.tolist() == [1] * 4
    add(buffer, 6)
    assert_shares(draw(buffer).obs, {3: 1, 4: 3, 6: 1})
    add(buffer, 7, priority=np.float32(2))
    assert_shares(draw(buffer).obs, {4: 3, 6: 1, 7: 2})


@both_samplers
def test_an_excluded_step_is_read_but_not_drawn_until_it_is_included(runtime, sampler):
    buffer, ids = steps_2_to_5(runtime, sampler)
    buffer.exclude(ids[3:4])
    buffer.update_priorities(ids[[3, 3, 3, 2]], np.float32([7, 100, 0, 50]))
    assert_shares((batch := draw(buffer)).obs, {2: 50, 4: 1, 5: 1})
    assert (batch.reward[batch.obs == 2] == 4 + 8).all()
    assert buffer.priorities(ids[2:]).tolist() == [50, 100, 1, 1]
    assert listed(buffer, ids) == [2, 4, 5]
    assert buffer.ids(newest=4, margin=(0, 0))[:, 1].tolist() == [0, -1, 0, 0]
    assert buffer.ids().tolist() == buffer.ids(newest=4).tolist() == ids[2:].tolist()
    buffer.include(ids[3:4])
    assert_shares(draw(buffer).obs, {2: 50, 3: 100, 4: 1, 5: 1})


@both_samplers
def test_a_slots_next_step_is_not_excluded_even_by_the_stale_id(runtime, sampler):
    buffer, ids = steps_2_to_5(runtime, sampler)
    buffer.exclude(ids[2:3])
    add(buffer, 6)
    buffer.exclude(ids[2:3])
    assert_shares(draw(buffer).obs, {3: 1, 4: 1, 5: 1, 6: 1})
    buffer.exclude(ids[2:])
    buffer.clear()
    add(buffer, 7)
    assert_shares(draw(buffer).obs, {7: 1})


@both_samplers
def test_there_is_nothing_to_draw_when_every_step_is_excluded_or_has_weight_0(runtime, sampler):
    buffer, ids = steps_2_to_5(runtime, sampler)
    buffer.update_priorities(ids[2:], np.float32([0, 0, 1, 1]))
    buffer.exclude(ids[2:], mask=np.array([False, True, True, True]))
    assert not buffer.can_sample() and len(buffer) == 4
    with pytest.raises(rb.NotEnoughData):
        draw(buffer)
    assert listed(buffer, ids) == [2] and buffer.priorities(ids[2:]).tolist() == [0, 0, 1, 1]
    buffer.include(ids[2:], mask=np.array([True, True, True, False]))
    assert buffer.can_sample() and buffer.priorities(ids[2:]).tolist() == [0, 0, 1, 1]
    assert_shares(draw(buffer).obs, {4: 1})


def test_include_gives_no_mass_to_a_step_off_the_period(runtime):
    buffer, ids = steps_2_to_5(runtime, Weighted(period=2))
    buffer.exclude(ids[2:])
    buffer.include(ids[2:])
    assert_shares(draw(buffer).obs, {2: 1, 4: 1})


def test_the_hosts_tree_of_starts_follows_an_exclusion():
    buffer, rows = rb.SequenceBuffer(64, sampler=Weighted(), seed=0), np.arange(64)
    buffer.extend(rows, done=rows % 16 == 15)
    for change, starts in (buffer.exclude, [0, 32, 48]), (buffer.include, [0, 16, 32, 48]):
        buffer.sample(1, 1, "episode")
        change(buffer.ids()[16])
        assert_shares(buffer.sample(1024, 1, "episode").data[:, 0], dict.fromkeys(starts, 1))


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Recent(newest=4)], ids=repr)
@pytest.mark.parametrize("method", ["exclude", "include"])
def test_a_sampler_without_masses_refuses_exclusion(runtime, sampler, method):
    buffer = runtime.ReplayBuffer(4, example=step(0, 0), sampler=sampler)
    with pytest.raises(ValueError, match=rf"{method}: expected .*Prioritized\(\) or Weighted\(\), got "):
        getattr(buffer, method)(np.zeros((1, 2), np.int32))


def test_weighted_has_no_importance_weights_to_anneal(runtime):
    with pytest.raises(ValueError, match=r"beta: expected .*Prioritized\(\), got Weighted\(\)"):
        steps_2_to_5(runtime, Weighted())[0].sample(1, gamma=1.0, beta=0.5)


def test_a_bad_weight_changes_nothing(runtime):
    buffer, ids = steps_2_to_5(runtime, Weighted())
    bad = np.float32([-3, np.nan, np.inf, 1])
    if runtime.is_host:
        with pytest.raises(ValueError, match="expected finite numbers of 0 or more"):
            buffer.update_priorities(ids[2:], bad)
    else:
        buffer.update_priorities(ids[2:], bad)
        add(buffer, 6, priority=np.float32(-3))
        assert buffer.ignored_priorities() == 4
    assert buffer.priorities(buffer.ids()).tolist() == [1] * 4


def test_a_foreign_id_excludes_nothing():
    buffer, ids = steps_2_to_5(HOST, Weighted())
    with pytest.raises(ValueError, match="ids that this buffer gave out"):
        buffer.exclude(np.concatenate([ids, ids[-1:] + np.int32([9, 0])]))
    assert listed(buffer, ids) == [2, 3, 4, 5]


def with_3_and_4_excluded(runtime, sampler):
    buffer, ids = steps_2_to_5(runtime, sampler)
    buffer.update_priorities(ids[2:], np.float32([2, 9, 0, 1]))
    buffer.exclude(ids[3:5])
    return buffer, ids


def assert_3_and_4_excluded(buffer, ids):
    assert listed(buffer, ids) == [2, 5] and buffer.priorities(ids[2:]).tolist() == [2, 9, 0, 1]
    assert_shares(draw(buffer).obs, {2: 2, 5: 1})
    buffer.include(ids[2:])
    add(buffer, 6)
    assert_shares(draw(buffer).obs, {3: 9, 5: 1, 6: 1 if buffer.sampler == Weighted() else 9})


@both_samplers
@pytest.mark.parametrize(
    ("saver", "loader"), [(HOST, JAX), (JAX, TORCH), (TORCH, HOST)], ids=lambda r: r.name
)
def test_checkpoints_keep_exclusion_across_runtimes(saver, loader, sampler, tmp_path):
    buffer, ids = with_3_and_4_excluded(saver, sampler)
    buffer.save(tmp_path)
    assert_3_and_4_excluded(loader.adapted(loader.module.load, tmp_path), ids)


def test_a_background_save_keeps_the_exclusion_of_its_moment(tmp_path):
    buffer, ids = with_3_and_4_excluded(HOST, Weighted())
    saving = buffer.save(tmp_path, background=True)
    buffer.include(ids)
    saving.result()
    assert_3_and_4_excluded(rb.load(tmp_path), ids)


@pytest.mark.parametrize(
    "twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_copies_keep_exclusion(runtime, twin):
    buffer, ids = with_3_and_4_excluded(runtime, Weighted())
    if runtime.is_host:
        buffer = twin(buffer)
    else:
        vars(buffer).update(twin(vars(buffer)))
    assert_3_and_4_excluded(buffer, ids)


def test_a_failed_update_of_an_excluded_step_leaves_no_priority_above_the_default():
    saved, ids = with_3_and_4_excluded(TORCH, PROPORTIONAL)
    for point in itertools.count():
        buffer = copy.deepcopy(saved.buffer)
        if not out_of_memory(functools.partial(buffer.update_priorities, ids[3:4], [100.0]), point):
            break
        add(buffer, 6)
        assert buffer.priorities(buffer.ids_at([3, 0])).tolist() in ([9, 9], [100, 100])


def test_a_state_dict_keeps_exclusion():
    saved, ids = with_3_and_4_excluded(TORCH, Weighted())
    buffer = TORCH.ReplayBuffer(4, example=step(0, 0), sampler=Weighted())
    buffer.load_state_dict(saved.state_dict())
    assert_3_and_4_excluded(buffer, ids)


def test_flax_keeps_exclusion_and_tells_the_two_samplers_apart():
    serialization = pytest.importorskip("flax.serialization")
    saved, ids = with_3_and_4_excluded(JAX, Weighted())
    data = serialization.to_bytes(saved.state)
    with pytest.raises(ValueError, match="expected a saved state"):
        serialization.from_bytes(steps_2_to_5(JAX, PROPORTIONAL)[0].state, data)
    buffer = JAX.ReplayBuffer(4, example=step(0, 0), sampler=Weighted())
    buffer.state = serialization.from_bytes(buffer.state, data)
    assert_3_and_4_excluded(buffer, ids)


def test_a_priority_of_minus_zero_does_not_exclude(runtime, tmp_path):
    saved, ids = steps_2_to_5(HOST, Prioritized(alpha=1.0, eps=1.0))
    saved.update_priorities(ids[2:], np.float32([-0.0, 0, 1, 1]))
    saved.save(tmp_path)
    assert_shares(draw(runtime.adapted(runtime.module.load, tmp_path)).obs, {2: 1, 3: 1, 4: 2, 5: 2})


def three_episodes(runtime):
    """Episodes with `obs` 0..2, 10..11 and 20..21. The second is excluded, and so is step 1."""
    buffer = runtime.ReplayBuffer(8, example=step(0, 0), sampler=Weighted())
    for n in (0, 1, 2, 10, 11, 20, 21):
        buffer.add(step(n, n + 1, terminated=n in (2, 11)))
    buffer.exclude(buffer.ids()[[1, 3, 4]])
    return buffer


def as_source(runtime, buffer):
    return (buffer.buffer, buffer.state) if runtime.is_jax else buffer if runtime.is_host else buffer.buffer


def observations(dataset):
    return [episode.obs.tolist() for episode in dataset]


def test_a_dataset_of_a_buffer_leaves_out_an_episode_whose_steps_are_all_excluded(runtime):
    buffer = three_episodes(runtime)
    dataset = datasets.read(source := as_source(runtime, buffer))
    assert observations(dataset) == [[0, 1, 2], [20, 21]] and dataset.episode_numbers.tolist() == [0, 2]
    assert observations(datasets.read(source, episodes=[1, 2])) == [[20, 21]]
    assert observations(datasets.read(dataset, time_limit=2)) == [[0, 1], [2], [20, 21]]
    assert len(datasets.read([source, source])) == 4
    assert rb.ReplayBuffer.from_dataset(source).contents().obs.tolist() == [0, 1, 2, 20, 21]
    buffer.exclude(buffer.ids())
    with pytest.raises(ValueError, match="all 7 steps to read are excluded"):
        datasets.read(as_source(runtime, buffer))


@pytest.mark.parametrize("write", [datasets.write_d4rl, datasets.write_minari])
def test_exports_leave_out_an_episode_whose_steps_are_all_excluded(write, tmp_path):
    write(three_episodes(HOST), path := tmp_path / "export-v0")
    assert observations(datasets.read(path)) == [[0, 1, 2], [20, 21]]


def test_converting_a_checkpoint_keeps_exclusion(tmp_path, capsys):
    three_episodes(HOST).save(tmp_path / "saved")
    assert cli.main(["convert", str(tmp_path / "saved"), str(tmp_path / "out"), "--num-envs", "2"]) == 0
    assert "all excluded were left out" in capsys.readouterr().out
    buffer = rb.load(tmp_path / "out")
    assert len(buffer) == 5
    assert_shares(draw(buffer).obs, {0: 1, 2: 1, 20: 1, 21: 1})


def test_converting_keeps_exclusion_when_episodes_are_dealt_to_envs_in_turn(tmp_path):
    buffer = rb.ReplayBuffer(8, sampler=Weighted())
    for n in (0, 1, 10, 11, 20, 21, 30, 31):
        buffer.add(step(n, n + 1, terminated=n % 10 == 1))
    buffer.exclude(buffer.ids()[[2, 5]])
    buffer.save(tmp_path / "saved")
    assert cli.main(["convert", str(tmp_path / "saved"), str(tmp_path / "out"), "--num-envs", "2"]) == 0
    assert_shares(draw(rb.load(tmp_path / "out")).obs, dict.fromkeys([0, 1, 11, 20, 30, 31], 1))


def test_an_epoch_of_the_loader_skips_excluded_steps():
    epoch = ReplayDataset(three_episodes(HOST), 3, replacement=False, gamma=1.0)
    assert sorted(n for batch in epoch for n in batch.obs.tolist()) == [0, 2, 20, 21]


@pytest.mark.parametrize("boundaries", ["within", "episode"])
def test_windows_start_only_at_included_steps_and_read_excluded_ones(runtime, boundaries):
    buffer = three_episodes(runtime)
    starts = {"within": {0: 1, 20: 1}, "episode": {0: 1}}[boundaries]
    assert_shares((obs := buffer.sample_sequences(1024, 2, boundaries).data.obs)[:, 0], starts)
    assert (obs[:, 1] == obs[:, 0] + 1).all()
    buffer.include(buffer.ids()[3:4])
    assert_shares(buffer.sample_sequences(1024, 2, boundaries).data.obs[:, 0], {**starts, 10: 1})


def test_a_mixture_weighs_and_excludes_in_the_member_that_an_id_names(runtime):
    (one, ids), (other, _) = steps_2_to_5(runtime, Weighted()), steps_2_to_5(runtime, PROPORTIONAL)
    mixture = mix([one, other])
    ones, others = (np.insert(ids, 2, member, axis=1) for member in (0, 1))
    mixture.update_priorities(ones[2:4], np.float32([3, 2]))
    mixture.exclude(np.stack([ones[4], others[2], others[3]]), mask=np.array([True, True, False]))
    batch = mixture.sample(4096, gamma=1.0, beta=0.5)
    assert_shares(batch.obs[batch.source == 0], {2: 3, 3: 2, 5: 1})
    assert_shares(batch.obs[batch.source == 1], {3: 1, 4: 1, 5: 1})
    assert (batch.weight == 1).all()
    mixture.include(np.stack([ones[4], ones[2], others[3]]))
    assert (listed(one, ids), listed(other, ids)) == ([2, 3, 4, 5], [3, 4, 5])


def test_a_mixture_refuses_to_exclude_in_a_member_without_masses(runtime):
    (weighted, ids), (uniform, _) = steps_2_to_5(runtime, Weighted()), steps_2_to_5(runtime, rb.Uniform())
    mixture, both = mix([weighted, uniform]), np.insert(ids[2:4], 2, [0, 1], axis=1)
    refusal = r"exclude: expected .*Weighted\(\) in buffers\[1\], got Uniform"
    with pytest.raises(ValueError, match=refusal):
        mixture.exclude(both)
    assert listed(weighted, ids) == [2, 3, 4, 5]
    mixture.exclude(both, mask=np.array([True, False]))
    assert listed(weighted, ids) == [3, 4, 5]
    with pytest.raises(ValueError, match=r"beta: expected .*Prioritized\(\) in the mixture"):
        mixture.sample(2, gamma=1.0, beta=0.5)
    if runtime.is_jax:
        with pytest.raises(ValueError, match=refusal):
            jax.jit(mixture.buffer.exclude)(mixture.state, both)

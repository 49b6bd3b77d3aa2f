"""From a dataset into a buffer of either runtime, and from a buffer back to a dataset."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support.dataset_files import counting, everything, play, steps_of

import replaybank as rb
from replaybank import datasets
from replaybank.datasets.feed import Feed

EPISODES = play()


def load(runtime, source, *args, **options):
    return runtime.adapted(runtime.module.ReplayBuffer.from_dataset, source, *args, **options)


def as_source(runtime, buffer):
    return (buffer.buffer, buffer.state) if runtime.is_jax else getattr(buffer, "buffer", buffer)


def test_with_next_observations_every_row_is_a_step(runtime):
    steps = load(runtime, counting([0, 1, 100, 101], [3], [1], next_observations=[1, 2, 101, 102])).contents()
    assert steps.next_obs.tolist() == [1, 2, 101, 102]
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 0, 0, 1], [0, 1, 0, 0])


def test_without_next_observations_a_timeout_row_is_dropped(runtime):
    dataset = datasets.read(counting([0, 1, 100, 101], terminals=[3], timeouts=[1]))
    steps = load(runtime, dataset).contents()
    assert (steps.obs.tolist(), steps.next_obs.tolist(), dataset.dropped) == ([0, 100, 101], [1, 101, 101], 1)
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 0, 1], [1, 0, 0])


def test_writing_goes_on_after_a_dataset(runtime):
    buffer = load(runtime, counting([0, 1], next_observations=[1, 2]), 4)
    for obs in (10.0, 11.0, 12.0):
        buffer.add(rb.Step(obs, 0, 1.0, obs + 1, False))
    assert buffer.contents().obs.tolist() == [1, 10, 11, 12]


WITH_INFOS = counting([0, 1], next_observations=[1, 2], infos=[5, 6])


def rewarded_by_infos(episode):
    return episode._replace(reward=episode.extras["infos"])


@pytest.mark.parametrize(("transform", "rewards"), [(None, [1, 2, 9]), (rewarded_by_infos, [5, 6, 9])])
def test_room_to_spare_takes_steps_without_the_files_other_arrays(runtime, transform, rewards):
    for source in (WITH_INFOS, datasets.read(WITH_INFOS)):
        buffer = load(runtime, source, 4, transform)
        buffer.add(rb.Step(10.0, 0, 9.0, 11.0, False))
        assert (buffer.contents().reward.tolist(), buffer.contents().extras) == (rewards, None)


@pytest.mark.parametrize(("transform", "rewards"), [(None, [1, 2]), (rewarded_by_infos, [5, 6])])
def test_an_example_without_extras_leaves_out_the_files_other_arrays(runtime, transform, rewards):
    steps = load(runtime, WITH_INFOS, None, transform, example=rb.Step(0.0, 0, 0.0, 0.0, False)).contents()
    assert (steps.reward.tolist(), steps.extras) == (rewards, None)


def test_a_checkpoint_given_as_a_dataset_is_refused_with_the_way_out(tmp_path):
    rb.ReplayBuffer.from_dataset(WITH_INFOS).save(tmp_path)
    with pytest.raises(ValueError, match=r"holds no dataset.*'replaybank.json'.*checkpoint.*load"):
        rb.ReplayBuffer.from_dataset(tmp_path)
    assert rb.ReplayBuffer.from_dataset(rb.load(tmp_path)).contents().obs.tolist() == [0, 1]


def test_other_arrays_are_stored_without_room_to_spare_or_when_asked_for():
    make = rb.ReplayBuffer.from_dataset
    for buffer in (
        make(WITH_INFOS),
        make(WITH_INFOS, 4, extras=True),
        make(datasets.read(WITH_INFOS, extras=["infos"]), 4),
        make(WITH_INFOS, 4, example=rb.Step(0.0, 0, 0.0, 0.0, False, extras={"infos": 0.0})),
        make(WITH_INFOS, 4, lambda episode: episode._replace(extras=dict(episode.extras))),
        make(make(WITH_INFOS), 4),
    ):
        assert buffer.contents().extras["infos"].tolist() == [5, 6]


def test_an_extra_too_wide_for_jax_is_refused_with_the_way_out():
    import replaybank.jax as rbx

    make = rbx.ReplayBuffer.from_dataset
    arrays = counting([0, 1], next_observations=[1, 2]) | {"clock": np.array([2**40, 2**40 + 1])}
    with pytest.raises(ValueError, match=r"step.extras\['clock'\]: expected int32.*extras=False"):
        make(arrays)
    buffer, state = make(arrays, extras=False)
    assert buffer.size(state) == 2


def test_a_capacity_that_is_too_small_is_refused(runtime):
    with pytest.raises(ValueError, match=r"capacity: expected at least the 40 steps .* got 39"):
        load(runtime, files.d4rl_arrays(EPISODES), 39)


def test_a_file_is_stored_whole_and_each_option_finds_its_owner(runtime, tmp_path):
    path = files.d4rl(tmp_path / "a", EPISODES)
    buffer = load(runtime, path, format="d4rl", terminals="truncate", min_size=7)
    assert_same(buffer.contents(), steps_of([episode._replace(terminated=False) for episode in EPISODES]))
    assert (buffer.capacity, buffer.min_size) == (40, 7)


@pytest.mark.parametrize("layout", files.WRITERS)
def test_every_layout_fills_a_buffer(layout, tmp_path, chunking):
    _, write, final = files.WRITERS[layout]
    calls = []
    buffer = rb.ReplayBuffer.from_dataset(
        write(tmp_path / "a", EPISODES), progress=lambda *at: calls.append(at)
    )
    assert_same(buffer.contents(), steps_of(EPISODES, final))
    assert calls[-1] == (len(buffer), len(buffer))


def test_a_transform_sees_whole_episodes(runtime):
    def with_returns_to_go(episode):
        episode.obs[:] *= 2
        episode.next_obs[:] *= 2
        return episode._replace(extras={"to_go": episode.reward[::-1].cumsum()[::-1]})

    steps = load(runtime, counting([0, 1, 2, 10, 11], [2, 4]), transform=with_returns_to_go).contents()
    assert (steps.next_obs.tolist(), steps.extras["to_go"].tolist()) == ([2, 4, 4, 22, 22], [6, 5, 3, 9, 5])


def test_envs_lose_no_step_and_join_no_episodes(runtime):
    buffer = load(runtime, files.d4rl_arrays(EPISODES), num_envs=3)
    got = buffer.get(buffer.ids(), gamma=1.0, n_step=2)
    expected = steps_of(EPISODES)
    order = [expected.obs[:, 0].tolist().index(value) for value in got.obs[:, 0]]
    assert sorted(order) == list(range(40))
    assert_same(got.next_obs, expected.next_obs[order + got.steps - 1])
    assert (got.steps[(expected.terminated | expected.truncated)[order]] == 1).all()


class Memory(NamedTuple):
    hidden: np.ndarray


def test_a_buffer_is_a_source_whose_cuts_and_newest_steps_are_truncations(runtime, chunking):
    def steps(obs, terminated=False):
        obs = np.float32(obs)
        return rb.Step(obs, obs, obs, obs + 1, np.full(obs.shape, terminated), extras=Memory(-obs))

    buffer = runtime.ReplayBuffer(8, 2, example=steps(0))
    for step in (
        steps([0, 50]),
        steps([1, 51]),
        steps([2, 52], [True, False]),
        steps([7, 53]),
        steps([9, 54]),
    ):
        buffer.add(step)
    dataset = datasets.read(as_source(runtime, buffer))
    assert [episode.obs.tolist() for episode in dataset] == [[1, 2], [7], [9], [51, 52, 53, 54]]
    assert dataset.terminated.tolist() == [True, False, False, False]
    assert_same(everything(dataset)._replace(truncated=None), buffer.contents()._replace(truncated=None))


@pytest.mark.parametrize("write", [datasets.write_d4rl, datasets.write_minari])
def test_a_buffer_exports(write, runtime, tmp_path):
    write(as_source(runtime, load(runtime, files.d4rl_arrays(EPISODES))), tmp_path / "a")
    assert_same(everything(datasets.read(tmp_path / "a")), steps_of(EPISODES))


def test_a_buffers_step_with_both_flags_keeps_both(runtime):
    buffer = load(runtime, counting([0, 1], [0, 1], [0], next_observations=[5, 6]), 4)
    steps = everything(datasets.read(as_source(runtime, buffer)))
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([True, True], [True, False])


def test_buffers_that_hold_no_episodes_are_refused(runtime):
    with pytest.raises(ValueError, match="holds no steps"):
        datasets.read(as_source(runtime, runtime.ReplayBuffer(4, example=rb.Step(0.0, 0, 0.0, 0.0, False))))
    with pytest.raises(TypeError, match="expected a ReplayBuffer"):
        datasets.read(as_source(runtime, runtime.ItemBuffer(4, example=0.0)))


def test_steps_that_were_overwritten_since_the_read_are_not_passed_off_as_zeros():
    buffer = rb.ReplayBuffer.from_dataset(counting([0, 1], [1]))
    dataset = datasets.read(buffer)
    buffer.add(rb.Step(5.0, 0, 0.0, 6.0, False))
    with pytest.raises(ValueError, match="overwritten"):
        dataset[0]


@pytest.mark.parametrize("rows", [None, 7])
@pytest.mark.parametrize(
    "transform", [None, lambda episode: episode._replace(truncated=list(episode.truncated))]
)
def test_writes_give_every_step_in_order_each_time(rows, transform, chunking):
    feed = Feed(files.d4rl_arrays(EPISODES), None, transform, None, {"seed": 1, "extras": False})
    assert (feed.steps, feed.episodes, feed.capacity, feed.buffer_options) == (40, 12, 40, {"seed": 1})
    for _ in range(2):
        writes = list(feed.writes(rows))
        real = [steps if mask is None else files.rows(steps, mask) for steps, mask in writes]
        assert_same(files.join(real), steps_of(EPISODES))
        assert rows is None or {len(steps.reward) for steps, _ in writes} == {rows}


@pytest.mark.parametrize("rows", [None, 2])
def test_episodes_go_to_the_emptiest_env(rows, chunking):
    feed = Feed(counting(range(12), terminals=[3, 4, 6, 11]), None, None, 2, {})
    writes = list(feed.writes(rows))
    obs, mask = files.join([(steps.obs, mask) for steps, mask in writes])
    assert [obs[mask[:, env], env].tolist() for env in range(2)] == [[0, 1, 2, 3], list(range(4, 12))]
    assert rows is None or {mask.shape for _, mask in writes} == {(rows, 2)}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda episode: None, "expected it to return a Step"),
        (lambda episode: files.rows(episode, np.s_[:1]), "as long as the episode"),
        (lambda episode: episode._replace(extras=np.zeros((len(episode.reward),) * 2)), r"step\.extras"),
    ],
)
def test_a_transform_that_breaks_the_layout_is_refused(transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(Feed(files.d4rl_arrays(EPISODES), None, transform, None, {}).writes())


@pytest.mark.parametrize("save", [files.save_hdf5, files.save_npz])
def test_reading_holds_a_few_chunks_and_never_the_file(save, tmp_path):
    arrays = counting(range(4000), timeouts=range(99, 4000, 100))
    path = save(tmp_path / "a", arrays | {"observations": np.zeros((4000, 128, 128), np.uint8)})
    tracemalloc.start()
    try:
        assert sum(mask.sum() for _, mask in Feed(path, None, None, None, {}).writes()) == 3960
        assert tracemalloc.get_traced_memory()[1] < 4000 * 128 * 128 / 3
    finally:
        tracemalloc.stop()


def test_a_transform_is_not_given_shuffled_transitions_as_episodes():
    obs = np.float32(np.random.default_rng(0).permutation(40))
    rows = {"obs": obs, "next_obs": obs + 1, "actions": obs, "rewards": obs, "terminals": obs == 39}

    def doubled(episode):
        return episode._replace(reward=2 * episode.reward)

    for source in (rows, datasets.read(rows), datasets.read(rows, episodes=[0]), [rows, rows]):
        with pytest.raises(ValueError, match=r"not in time order.*resets='keep'"):
            rb.ReplayBuffer.from_dataset(source, transform=doubled)
    for source in (rows, datasets.read(rows)):
        buffer = rb.ReplayBuffer.from_dataset(source, transform=doubled, resets="keep")
        assert buffer.contents().reward.tolist() == (2 * obs).tolist()
    assert len(rb.ReplayBuffer.from_dataset(rows)) == 40


def test_a_flag_before_a_proven_reset_terminates_also_inside_a_marked_episode():
    obs = np.float32([0, 1, 10, 11, 20, 21])
    rows = {"obs": obs, "next_obs": obs + 1, "actions": obs, "terminated": obs == 1, "episode": obs // 20}
    assert rb.ReplayBuffer.from_dataset(rows).contents().terminated.tolist() == (obs == 1).tolist()

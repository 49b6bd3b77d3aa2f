"""Cases at the very edge of a comparison or a condition, which random streams seldom reach."""

import numpy as np
import pytest
from support import HOST, JAX, NStep, Pair, Steps, assert_drawn_evenly, assert_same, stack, step, take
from support import dataset_files as files
from support.checkpoints import read_manifest, write_array, write_manifest
from support.streams import with_goals

import replaybank as rb
import replaybank.jax as rbx
from replaybank import datasets
from replaybank.checkpoint import CheckpointError, blocks

EXACT = rb.Prioritized(alpha=1.0, beta=1.0, eps=0.0)
INT = np.int32(0)


@pytest.mark.parametrize("byte", range(6))
def test_one_byte_anywhere_makes_a_stack_no_shift_of_the_one_before(runtime, byte):
    before, after = np.arange(3, 12, dtype=np.uint8), np.arange(6, 15, dtype=np.uint8)
    after[byte] += 100
    steps = [step(0, 0)._replace(obs=a, next_obs=b) for a, b in [(before - 3, before), (before, after)]]
    buffer = runtime.ReplayBuffer(4, frame_stack=3, example=steps[0])
    for each in steps:
        buffer.add(each)
    assert_same(buffer.contents(), stack(steps))


@pytest.mark.parametrize("episode", ["T", ".T", "x", "x.", "xx.T", "j.x", "....U"])
def test_host_gives_back_the_room_of_whole_observations_that_have_left(episode):
    steps = Steps(None, np.float32, depth=3)
    buffer = HOST.ReplayBuffer(7, frame_stack=3, example=steps.example)
    steps.play(buffer, episode * 20)
    nbytes = buffer.nbytes
    steps.play(buffer, episode * 100)
    assert buffer.nbytes == nbytes


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("length", [3, 4, 5, 40])
def test_host_extend_with_long_gaps_is_right_while_the_room_for_whole_observations_grows(depth, length):
    steps, rng = Steps(5, np.int16, depth), np.random.default_rng(0)
    pair = Pair.make(HOST, "ReplayBuffer", 200, 5, depth, example=steps.example)
    for _ in range(120 // length):
        steps.extend(pair, map("".join, rng.choice(list("-------....Txj"), (length, 5))))
        pair.check_get(NStep(2, 0.5), pair.buffer.ids(newest=length + 1))
    pair.check_contents()


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Recent(half_life=1e9), EXACT], ids=repr)
@pytest.mark.parametrize("second_env", [True, False])
def test_host_batches_in_a_row_share_no_random_numbers(sampler, second_env):
    buffer = rb.ItemBuffer(2**17, 2, sampler=sampler, seed=0)
    buffer.extend(np.arange(2**17).reshape(-1, 2), np.tile([True, second_env], (2**16, 1)))
    # By chance, 64 draws among 65,536 or more hold a pair about once in 30 times.
    assert len(set(np.concatenate([buffer.sample(16).data for _ in range(4)]))) >= 62


def test_a_tree_of_several_levels_follows_long_writes_and_forgets_all_on_a_clear(runtime):
    buffer = runtime.ItemBuffer(300, example=INT, sampler=EXACT)
    for items in np.arange(210, dtype=np.int32).reshape(3, 70):
        buffer.clear()
        assert not buffer.can_sample()
        buffer.extend(items)
        assert_drawn_evenly(buffer.sample(4096).data, items.tolist())


@pytest.mark.parametrize("slot", [0, 7, 8, 299])
def test_an_update_of_one_slot_reaches_the_root(runtime, slot):
    buffer = runtime.ItemBuffer(300, example=INT, sampler=EXACT)
    buffer.extend(np.arange(300, dtype=np.int32), priority=np.float32(np.arange(300) == 150))
    buffer.update_priorities(buffer.ids()[[slot]], np.float32([1]))
    assert_drawn_evenly(buffer.sample(4096).data, [slot, 150])


def test_jax_steps_that_leave_two_at_a_time_for_want_of_frames_take_their_mass_along():
    steps = Steps()
    buffer = JAX.ReplayBuffer(16, example=steps.example, sampler=EXACT, episode_length=100)
    steps.play(buffer, "." * 16)
    for _ in range(12):
        steps.add(buffer, "j")
        assert_drawn_evenly(buffer.sample(1024, gamma=0.5).action, buffer.contents().action.tolist())
    assert len(buffer) < 12


def test_vtrace_may_bound_its_trace_above_its_errors(runtime):
    vtrace = rbx.vtrace if runtime.is_jax else rb.vtrace
    ones, zeros, never = np.ones(2, np.float32), np.zeros(2, np.float32), np.zeros(2, bool)
    _, returns = vtrace(ones, zeros, zeros, ones * 9, never, gamma=1.0, clip_rho=2.0, clip_c=3.0)
    assert returns.tolist() == [2 + 3 * 2, 2]


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_stale_id_is_not_relabelled_though_its_zero_goals_match(n_step):
    def reached(achieved, desired):
        return (achieved == desired).all(-1)

    steps = Steps(None, with_goals)
    pair = Pair.make(HOST, "ReplayBuffer", 4, example=steps.example)
    steps.play(pair, "....")
    ids = pair.slot_ids()
    steps.play(pair, "..")
    pair.check_get(NStep(n_step, hindsight=rb.Hindsight(reached, ratio=1.0, terminated_fn=reached)), ids)


def test_an_infinite_reward_stays_infinite_in_a_relabelled_sum_that_stops_early():
    steps = Steps(None, with_goals)
    buffer = HOST.ReplayBuffer(4, example=steps.example)
    steps.play(buffer, ".T")
    hindsight = rb.Hindsight(lambda achieved, desired: np.full(len(achieved), -np.inf), ratio=1.0)
    assert NStep(3, hindsight=hindsight).get(buffer, buffer.ids()).reward.tolist() == [-np.inf] * 2


class TestForgedCheckpoints:
    @pytest.fixture
    def document(self, tmp_path):
        buffer = rb.ItemBuffer(4, 2, sampler=EXACT)
        buffer.extend(np.int32([[1, 2], [3, 4]]))
        buffer.save(tmp_path)
        return read_manifest(tmp_path)

    def check_refused(self, folder, document, entry, array):
        write_array(folder, entry, array)
        write_manifest(folder, document)
        with pytest.raises(CheckpointError, match=entry["name"]):
            rb.load(folder)

    def test_blocks_may_not_share_a_byte(self, document, tmp_path):
        index = np.load(tmp_path / document["index"]["name"]).reshape(2, blocks.COLUMNS)
        index[index[:, blocks.OFFSET].argmax(), blocks.OFFSET] -= 1
        self.check_refused(tmp_path, document, document["index"], index)

    @pytest.mark.parametrize("priority", [-1.001, 1.001, np.nan])
    def test_no_priority_is_past_the_largest_even_if_its_step_is_excluded(self, priority, document, tmp_path):
        self.check_refused(tmp_path, document, document["priorities"][0], np.float32([1, 1, 1, priority]))


class TestDatasetEpisodes:
    def test_a_time_limit_does_not_count_a_row_that_only_holds_a_final_observation(self):
        arrays = files.counting([0, 1, 2, 10, 11, 12, 13, 14], [1, 2, 6, 7], valids=[1, 1, 0, 1, 1, 1, 1, 0])
        del arrays["timeouts"]
        dataset = datasets.read(arrays, format="ogbench", time_limit=4)
        assert [episode.next_obs.tolist() for episode in dataset] == [[1, 2], [11, 12, 13, 14]]

    @pytest.mark.parametrize("flag_runs", ["first", "last"])
    def test_a_run_of_flags_stops_where_the_file_ends_an_episode(self, flag_runs, tmp_path):
        demo = {"obs": np.float32([0, 1]), "actions": np.int32([0, 0]), "dones": np.int32([0, 1])}
        path = files.save_hdf5(tmp_path / "a", {"data": {"demo_0": demo, "demo_1": take(demo, slice(1, 2))}})
        dataset = datasets.read(path, flag_runs=flag_runs)
        assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == ([2, 1], [True, True])

    def test_a_first_row_ends_the_episode_before_it_even_if_that_has_no_last_row(self, tmp_path):
        members = {
            "observation": np.float32([0, 1, 2, 10, 11, 20, 21]),
            "action": np.zeros(7, np.float32),
            "step_type": np.int32([0, 1, 2, 0, 1, 0, 2]),
        }
        dataset = datasets.read(files.save_npz(tmp_path / "a", members), format="npz")
        assert [episode.next_obs.tolist() for episode in dataset] == [[1, 2], [11], [21]]

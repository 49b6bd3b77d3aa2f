"""Each family's files give back the episodes that were written to them."""

import h5py
import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support.dataset_files import counting, everything, play, steps_of

from replaybank import datasets

EPISODES = play()


def kinds(dataset):
    return {finding.kind: finding for finding in dataset.report(deep=False)}


@pytest.mark.parametrize("layout", files.WRITERS)
def test_a_layout_is_known_by_its_content_and_gives_its_steps(layout, tmp_path, chunking):
    format, write, final = files.WRITERS[layout]
    dataset = datasets.read(write(tmp_path / "misleading.txt", EPISODES))
    expected = [steps_of([episode], final) for episode in EPISODES]
    expected = [episode for episode in expected if len(episode.reward)]
    assert dataset.format == format
    assert_same(list(dataset), expected)
    assert_same([dataset[i] for i in range(len(dataset))], expected)
    assert_same(files.join(list(dataset.chunks(5))), files.join(expected))
    assert dataset.lengths.tolist() == [len(episode.reward) for episode in expected]
    assert dataset.terminated.tolist() == [episode.terminated[-1] for episode in expected]
    assert dataset.dropped == (0 if final else sum(not episode.terminated for episode in EPISODES))
    np.testing.assert_allclose(dataset.returns, [episode.reward.sum() for episode in expected], rtol=1e-6)


class TestD4rl:
    @pytest.mark.parametrize("limit", [None, 3])
    def test_any_flags_give_what_a_plain_loop_gives(self, limit, chunking):
        rng = np.random.default_rng(0)
        for _ in range(30):
            terminals, timeouts = (np.flatnonzero(flags) for flags in rng.random((2, 25)) < 0.2)
            expected, age = [], 0
            for row in range(25):
                age += 1
                terminated = row in terminals and age != limit
                truncated = row in timeouts or age == limit or (row == 24 and not terminated)
                if terminated or not truncated:
                    expected.append([row, row + (not terminated), terminated, truncated])
                elif age > 1:
                    expected[-1][3] = True
                age *= not (terminated or truncated)
            steps = everything(datasets.read(counting(range(25), terminals, timeouts), time_limit=limit))
            assert (
                np.stack([steps.obs, steps.next_obs, steps.terminated, steps.truncated], 1).tolist()
                == expected
            )

    def test_columns_float_flags_and_big_endian_numbers(self, tmp_path):
        arrays = files.d4rl_arrays(EPISODES)
        arrays |= {key: arrays[key].astype(">f4")[:, None] for key in ("rewards", "terminals", "timeouts")}
        arrays["observations"] = arrays["observations"].astype(">f4")
        assert_same(everything(datasets.read(files.save_hdf5(tmp_path / "a", arrays))), steps_of(EPISODES))

    def test_infos_are_extras_and_metadata_is_not_even_with_one_row_a_step(self, tmp_path):
        weights = np.arange(6.0).reshape(3, 2)
        more = {"infos/qpos": weights, "metadata/policy/weight": weights, "metadata/algorithm": b"SAC"}
        arrays = counting([0, 1, 2], terminals=[2]) | more
        for source in (arrays, files.save_hdf5(tmp_path / "a", arrays)):
            assert_same(datasets.read(source)[0].extras, {"infos/qpos": weights})

    def test_infos_may_be_a_plain_array(self):
        assert datasets.read(counting([0, 1], [1], infos=[5, 6]))[0].extras["infos"].tolist() == [5, 6]

    def test_a_row_that_is_terminal_and_timeout_is_kept(self):
        steps = datasets.read(counting([0, 1], terminals=[1], timeouts=[1]))[0]
        assert (steps.next_obs.tolist(), steps.terminated[-1], steps.truncated[-1]) == ([1, 1], True, True)

    def test_a_file_that_stops_mid_episode_ends_with_a_truncation(self):
        dataset = datasets.read(counting([0, 1, 2]))
        assert (dataset[0].next_obs.tolist(), dataset[0].truncated.tolist()) == ([1, 2], [False, True])
        assert kinds(dataset)["unflagged_end"].row == 2

    def test_a_dropped_episode_of_one_row_leaves_the_one_before_terminated(self):
        steps = everything(datasets.read(counting([0, 1, 50], terminals=[1], timeouts=[2])))
        assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([False, True], [False, False])

    def test_chunked_storage_is_read_across_its_bands(self, tmp_path, chunking):
        arrays = files.d4rl_arrays(EPISODES, final=False)
        with h5py.File(tmp_path / "a", "w", userblock_size=1024) as file:
            for key, array in arrays.items():
                file.create_dataset(key, data=array, chunks=(7, 1)[: array.ndim], compression="gzip")
        assert_same(everything(datasets.read(tmp_path / "a")), steps_of(EPISODES, final=False))

    def test_an_open_file_and_a_dict_of_its_arrays_are_sources(self, tmp_path):
        with h5py.File(files.d4rl(tmp_path / "a", EPISODES)) as file:
            for source in (file, dict(file)):
                assert_same(everything(datasets.read(source)), steps_of(EPISODES))

    def test_a_mapping_may_hold_trees_and_lists(self):
        obs = {"arm": (np.arange(3), np.arange(3.0)), "goal": [[1, 2], [3, 4], [5, 6]]}
        arrays = {"observations": obs, "actions": [0, 1, 0], "rewards": [1, 0, 2], "terminals": [0, 0, 1]}
        steps = datasets.read(arrays | {"infos": [{}, {}, {}]})[0]
        assert steps.next_obs["arm"][1].tolist() == [1, 2, 2]
        assert steps.next_obs["goal"].tolist() == [[3, 4], [5, 6], [5, 6]]
        assert (steps.reward.dtype, steps.extras) == (np.float32, None)

    @pytest.mark.parametrize("save", [files.save_npz, files.save_hdf5])
    @pytest.mark.parametrize("key", ["rewards", "timeouts", "next_observations"])
    def test_a_key_in_the_singular_means_the_same(self, tmp_path, save, key):
        arrays = files.d4rl_arrays(EPISODES)
        arrays[key[:-1]] = arrays.pop(key)
        assert_same(everything(datasets.read(save(tmp_path / "a", arrays))), steps_of(EPISODES))

    def test_a_reward_tells_an_npz_from_ogbench(self, tmp_path):
        episodes = [e._replace(terminated=True) for e in EPISODES]
        arrays = files.d4rl_arrays(episodes, final=False)
        arrays = {key: arrays[key] for key in ("observations", "actions", "terminals")} | {
            "reward": arrays["rewards"]
        }
        dataset = datasets.read(files.save_npz(tmp_path / "a", arrays))
        assert dataset.format == "d4rl"
        assert_same(everything(dataset), steps_of(episodes, final=False))

    @pytest.mark.parametrize("save", [files.save_npz, files.save_hdf5])
    @pytest.mark.parametrize("final", [False, True])
    def test_a_folder_with_a_file_for_each_episode_is_one_dataset(self, tmp_path, save, final):
        for i, episode in enumerate(EPISODES):
            arrays = files.d4rl_arrays([episode], final)
            del arrays["timeouts"]
            save(tmp_path / f"{i}.hdf5", arrays)
        dataset = datasets.read(tmp_path)
        assert dataset.format == "d4rl"
        assert_same(everything(dataset), steps_of(EPISODES, final))

    def test_files_of_several_episodes_are_joined_only_when_asked(self, tmp_path):
        files.d4rl(tmp_path / "expert.hdf5", EPISODES[:5])
        files.d4rl(tmp_path / "random.hdf5", EPISODES[5:], final=False)
        with pytest.raises(ValueError, match=r"whole d4rl dataset.*format='d4rl' to join"):
            datasets.read(tmp_path)
        expected = files.join([steps_of(EPISODES[:5]), steps_of(EPISODES[5:], final=False)])
        assert_same(everything(datasets.read(tmp_path, "d4rl")), expected)

    def test_a_file_of_another_format_in_such_a_folder_is_named(self, tmp_path):
        files.d4rl(tmp_path / "0.hdf5", EPISODES[:1])
        files.d3rlpy_v1(tmp_path / "1.hdf5", EPISODES[1:2])
        with pytest.raises(ValueError, match=r"'1.hdf5': is laid out as d3rlpy"):
            datasets.read(tmp_path)


class TestOgbench:
    episodes = tuple(e._replace(reward=e.reward * 0, terminated=False) for e in play([4] * 5))

    def test_terminals_are_boundaries_and_rewards_are_zero(self, tmp_path, chunking):
        dataset = datasets.read(files.ogbench(tmp_path / "maze.npz", self.episodes))
        assert dataset.format == "ogbench"
        assert_same(everything(dataset), steps_of(self.episodes))
        assert "missing_rewards" in kinds(dataset)

    def test_arrays_of_the_regular_load(self):
        arrays = files.d4rl_arrays(self.episodes)
        arrays["terminals"] = arrays.pop("timeouts").astype(np.float32)
        del arrays["rewards"]
        assert_same(everything(datasets.read(arrays)), steps_of(self.episodes))

    def test_arrays_of_the_compact_load(self, chunking):
        obs, action, last = files.with_final_rows(self.episodes)
        flags = {"terminals": last | np.roll(last, -1), "valids": 1.0 - last}
        dataset = datasets.read({"observations": obs, "actions": action, **flags})
        assert_same(everything(dataset), steps_of(self.episodes))

    def test_a_single_task_bootstraps_by_masks_and_never_by_terminals(self):
        arrays = counting([0, 1, 2, 10], [2, 3], masks=[1, 0, 1, 1], next_observations=[1, 2, 3, 11])
        del arrays["timeouts"]
        steps = everything(datasets.read(arrays))
        assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0, 0], [0, 0, 1, 1])

    def test_a_success_inside_a_trajectory_keeps_its_next_observation(self, chunking):
        arrays = counting([0, 1, 2, 3, 10, 11], [3, 5], masks=[1, 0, 0, 1, 1, 1])
        del arrays["timeouts"]
        steps = everything(datasets.read(arrays))
        assert (steps.next_obs.tolist(), steps.terminated.tolist()) == ([1, 2, 3, 11], [0, 1, 1, 0])

    def test_episodes_of_unequal_length_are_not_taken_for_it(self, tmp_path):
        path = files.ogbench(tmp_path / "maze.npz", EPISODES)
        with pytest.raises(ValueError, match=r"format='d4rl'.*format='ogbench'"):
            datasets.read(path)
        assert not datasets.read(path, "ogbench").terminated.any()

    def test_trajectories_of_one_length_raise_no_doubt_even_if_the_last_is_cut_short(self):
        obs, action, last = files.with_final_rows(play([4, 4, 4]))
        arrays = {"observations": obs, "actions": action, "terminals": last}
        assert datasets.read(files.rows(arrays, np.s_[:-2])).format == "ogbench"

    def test_format_overrides_the_guess(self, tmp_path):
        path = files.ogbench(tmp_path / "maze.npz", EPISODES)
        assert datasets.read(path, "d4rl").terminated.all()

    @pytest.mark.parametrize("compress", [False, True])
    def test_members_in_fortran_order(self, tmp_path, compress, chunking):
        arrays = {key: np.asfortranarray(array) for key, array in files.d4rl_arrays(EPISODES).items()}
        dataset = datasets.read(files.save_npz(tmp_path / "a", arrays, compress))
        assert_same(everything(dataset), steps_of(EPISODES))
        assert_same(dataset[-1], steps_of(EPISODES[-1:]))


class TestNpzEpisodes:
    in_dict = tuple(e._replace(obs={"vector": e.obs}) for e in EPISODES)

    def test_dreamer_observations_are_a_dict_without_the_logs(self, tmp_path):
        def arrays(episode):
            return files.dreamer_arrays(episode) | {"log_wood": files.after_dummy(episode.reward)}

        steps = everything(datasets.read(files.npz_folder(tmp_path / "a", EPISODES, arrays)))
        expected = steps_of(self.in_dict)
        assert_same(steps, expected._replace(extras={"log_wood": expected.reward}))

    def test_is_terminal_outranks_discount(self, tmp_path):
        arrays = files.dreamer_arrays(EPISODES[0]) | {"discount": np.array([1, 1, 1, 1, 0.0])}
        assert not datasets.read(files.save_npz(tmp_path / "a", arrays)).terminated[0]

    def test_older_dreamer_files_have_only_a_discount(self, tmp_path):
        arrays = files.drq_arrays(EPISODES[1])
        arrays["vector"] = arrays.pop("observation")
        assert_same(datasets.read(files.save_npz(tmp_path / "a", arrays))[0], steps_of(self.in_dict[1:2]))

    def test_physics_comes_from_the_row_of_the_reward(self, tmp_path):
        arrays = files.drq_arrays(EPISODES[0]) | {"physics": np.arange(5.0)}
        assert datasets.read(files.save_npz(tmp_path / "a", arrays))[0].extras["physics"].tolist() == [
            1,
            2,
            3,
            4,
        ]

    def test_an_episode_one_observation_short_has_no_final_observation(self, tmp_path):
        def arrays(episode):
            return files.drq_arrays(episode) | {"observation": episode.obs[:-1]}

        dataset = datasets.read(files.npz_folder(tmp_path / "a", EPISODES, arrays))
        assert_same(everything(dataset), steps_of(EPISODES, final=False))

    def test_v_d4rl_shards_join_episodes_with_their_dummy_rows(self, tmp_path, chunking):
        for shard, episodes in enumerate((EPISODES[:5], EPISODES[5:])):
            arrays = files.join([files.drq_arrays(episode) for episode in episodes])
            arrays["step_type"] = np.concatenate([np.append(0, 1 + episode.last) for episode in episodes])
            files.save_hdf5(tmp_path / f"shard_{shard}.hdf5", arrays)
        (tmp_path / "README.md").write_text("notes")
        dataset = datasets.read(tmp_path)
        assert_same(everything(dataset), steps_of(EPISODES))
        assert dataset.dropped == 0

    def test_dtypes_widen_to_hold_every_episode(self, tmp_path):
        episodes = [EPISODES[0]._replace(action=np.ones((4, 2), np.int8)), EPISODES[2]]
        steps = everything(datasets.read(files.npz_folder(tmp_path / "a", episodes)))
        assert_same(steps.action, np.concatenate([np.ones((4, 2), np.float32), EPISODES[2].action]))

    def test_a_file_with_only_its_reset_row_is_no_episode(self, tmp_path):
        folder = files.npz_folder(tmp_path / "a", EPISODES[:2])
        files.save_npz(folder / "episode_0_0.npz", files.rows(files.drq_arrays(EPISODES[0]), np.s_[:1]))
        assert_same(everything(datasets.read(folder)), steps_of(EPISODES[:2]))


class TestRobomimic:
    def test_dones_never_split_a_demonstration(self, tmp_path):
        path = files.robomimic(
            tmp_path / "a", EPISODES[:1], edit=lambda d: d | {"dones": np.array([0, 1, 1, 1])}
        )
        dataset = datasets.read(path)
        assert dataset[0].terminated.tolist() == [0, 0, 0, 1]
        found = kinds(dataset)["inner_flags"]
        assert (found.count, found.part, found.row) == (2, "demo_0", 1)
        assert (found.suspicious, found.options) == (False, {})
        assert datasets.read(path, inner_flags="split").lengths.tolist() == [2, 1, 1]

    def test_a_split_selects_demonstrations(self, tmp_path):
        dataset = datasets.read(files.robomimic(tmp_path / "a", EPISODES), split="valid")
        assert_same(everything(dataset), steps_of([EPISODES[2], EPISODES[10]]))
        assert dataset.metadata == {"splits": ["valid"], "env_args": {"env_name": "Lift"}}
        with pytest.raises(ValueError, match="split: expected one of 'valid', got 'test'"):
            datasets.read(dataset, split="test")

    def test_isaac_lab_nests_groups_and_stores_no_rewards_or_flags(self, tmp_path):
        def isaac(demo):
            state = {"robot": {"joints": demo["actions"]}}
            start = files.rows(state, np.s_[:1])
            return {"obs": demo["obs"], "actions": demo["actions"], "states": state, "initial_state": start}

        episodes = [
            e._replace(obs={"policy": {"eef": e.obs}}, reward=e.reward * 0, terminated=False)
            for e in EPISODES
        ]
        expected = steps_of(episodes, final=False)
        steps = everything(datasets.read(files.robomimic(tmp_path / "a", episodes, edit=isaac)))
        assert_same(steps, expected._replace(extras={"states/robot/joints": expected.action}))

    @staticmethod
    def isaac_lab(path, resets=1):
        """The scene's state is recorded after each action, and after each reset as `initial_state`."""

        def scene(values):
            return {"articulation": {"robot": {"joint_position": values}}}

        demos = {
            f"demo_{i}": {"obs": -e.obs[:-1], "actions": e.action, "states": scene(e.obs[1:])}
            | ({"initial_state": scene(e.obs[resets - 1 :: -1])} if resets else {})
            for i, e in enumerate(EPISODES)
        }
        with h5py.File(files.save_hdf5(path, {"data": demos}), "a") as file:
            for i, episode in enumerate(EPISODES):
                file[f"data/demo_{i}"].attrs["success"] = episode.terminated
        return path, [e._replace(obs=scene(e.obs), reward=0 * e.reward, terminated=False) for e in EPISODES]

    @pytest.mark.parametrize("resets", [1, 2])
    def test_isaac_lab_pairs_an_action_with_the_state_before_it(self, tmp_path, resets, chunking):
        path, episodes = self.isaac_lab(tmp_path / "a", resets)
        assert_same(everything(datasets.read(path, obs_key="states", extras=False)), steps_of(episodes))

    def test_isaac_lab_keeps_each_demonstrations_success(self, tmp_path):
        dataset = datasets.read(self.isaac_lab(tmp_path / "a")[0], obs_key="states")
        expected = [[e.terminated] * len(e.reward) for e in EPISODES]
        assert [episode.extras["success"].tolist() for episode in dataset] == expected
        assert dataset.metadata["success"] == {f"demo_{i}": e.terminated for i, e in enumerate(EPISODES)}

    def test_isaac_lab_states_without_the_initial_one_are_refused(self, tmp_path):
        with pytest.raises(ValueError, match=r"demo_0.*lacks 'initial_state/articulation"):
            datasets.read(self.isaac_lab(tmp_path / "a", resets=0)[0], obs_key="states")

    def test_a_demonstration_with_no_samples_is_no_episode(self, tmp_path):
        path = files.robomimic(tmp_path / "a", EPISODES[:2])
        with h5py.File(path, "a") as file:
            file["data/demo_2/initial_state/robot"] = np.zeros((1, 3))
            file["data/demo_2"].attrs["num_samples"] = 0
        assert_same(everything(datasets.read(path)), steps_of(EPISODES[:2]))
        with h5py.File(path, "a") as file:
            file["data/demo_2"].attrs["num_samples"] = 3
        with pytest.raises(ValueError, match=r"demo_2.*needs 'obs', 'actions'"):
            datasets.read(path)

    def test_raw_demonstrations_are_refused_unless_states_are_asked_for(self, tmp_path):
        def raw(demo):
            return {"states": demo.pop("obs")} | {key: demo[key] for key in ("actions", "rewards", "dones")}

        path = files.robomimic(tmp_path / "a", EPISODES, edit=raw)
        with pytest.raises(ValueError, match=r"has no 'obs'.*obs_key='states'"):
            datasets.read(path)
        assert_same(everything(datasets.read(path, obs_key="states")), steps_of(EPISODES, final=False))

    def test_next_obs_that_lacks_a_key_needs_that_key_omitted(self, tmp_path):
        episodes = [e._replace(obs={"eef": e.obs}) for e in EPISODES]
        path = files.robomimic(
            tmp_path / "a",
            episodes,
            edit=lambda demo: demo | {"obs": demo["obs"] | {"image": demo["actions"]}},
        )
        with pytest.raises(ValueError, match=r"'obs/image'.*omit="):
            datasets.read(path)
        assert_same(everything(datasets.read(path, omit="obs/image")), steps_of(episodes))


class TestD3rlpy:
    def test_tuple_observations(self, tmp_path):
        episodes = [e._replace(obs=(e.obs, e.obs[:, :1] > 0.5)) for e in EPISODES]
        assert_same(
            everything(datasets.read(files.d3rlpy_v2(tmp_path / "a", episodes))), steps_of(episodes, False)
        )

    def test_terminals_on_the_last_two_rows_invent_no_episode(self, tmp_path):
        arrays = files.d3rlpy_v1_arrays([e._replace(terminated=True) for e in play([4, 3])])
        arrays["terminals"][[2, 5]] = 1
        dataset = datasets.read(files.save_hdf5(tmp_path / "a", arrays))
        assert (dataset.lengths.tolist(), kinds(dataset)["inner_flags"].count) == ([4, 3], 2)

    def test_a_terminal_on_the_last_row_of_a_file_that_stops_mid_episode_does_not_count(self):
        arrays = counting([0, 1, 10, 11, 12], [1, 4], episode_terminals=[0, 1, 0, 0, 0]) | {"version": "1.0"}
        dataset = datasets.read(arrays)
        assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == ([2, 2], [True, False])
        assert kinds(dataset)["inner_flags"].row == 4

    def test_version_2_0_is_refused(self, tmp_path):
        with pytest.raises(ValueError, match=r"got '2\.0'"):
            datasets.read(files.d3rlpy_v2(tmp_path / "a", EPISODES, "2.0"))

"""Whatever `audit` prints is applied to a file whose right reading is known."""

import json

import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support.dataset_files import Episode, everything, steps_of

from replaybank import Step, datasets
from replaybank.cli import main


def walks(lengths, terminated=True):
    """Episodes that move in small steps from starts far apart, so that a reset shows as a jump."""
    rng = np.random.default_rng(0)
    return [
        Episode(
            np.float32(1000 * i + rng.uniform(0.5, 1, (n + 1, 3)).cumsum(axis=0)),
            rng.random((n, 2), np.float32),
            rng.random(n, np.float32),
            bool(ends),
        )
        for i, (n, ends) in enumerate(zip(lengths, np.broadcast_to(terminated, len(lengths)), strict=True))
    ]


def flagged(arrays, *rows, key="terminals", value=True):
    arrays[key] = arrays[key].copy()
    arrays[key][list(rows)] = value
    return arrays


def camera(obs):
    return np.tile((obs[:, :1, None] % 251).astype(np.uint8), (1, 16, 16))


def without(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


UNEVEN, EVEN, LIMITED = walks([6, 9, 7]), walks([5, 5, 5]), walks([5, 3, 5, 5], [False, True, False, False])
CASES = {}
"""By name, a function that gives a file's arrays, the suspicious kinds, and the steps after the remedies."""


def case(function):
    CASES[function.__name__] = function


@case
def time_limits_stored_as_terminals():
    arrays = files.d4rl_arrays([e._replace(terminated=True) for e in LIMITED])
    return arrays, ["time_limit_terminals"], steps_of(LIMITED)


@case
def time_limits_whose_next_observation_is_already_the_reset():
    arrays = files.d4rl_arrays(EVEN)
    arrays["next_observations"][[4, 9]] = arrays["observations"][[5, 10]]
    return arrays, ["time_limit_terminals"], steps_of(EVEN)._replace(next_obs=arrays["next_observations"])


@case
def terminations_whose_next_observation_is_already_the_reset():
    arrays = files.d4rl_arrays(UNEVEN)
    arrays["next_observations"][[5, 14]] = arrays["observations"][[6, 15]]
    return arrays, [], steps_of(UNEVEN)._replace(next_obs=arrays["next_observations"])


@case
def d3rlpy_with_terminals_on_the_last_two_rows():
    return flagged(files.d3rlpy_v1_arrays(UNEVEN), 4, 13, 20), [], steps_of(UNEVEN, final=False)


@case
def d3rlpy_with_time_limits_on_the_last_two_rows():
    expected = steps_of([episode._replace(terminated=False) for episode in EVEN], final=False)
    return flagged(files.d3rlpy_v1_arrays(EVEN), 3, 8, 13), ["time_limit_terminals"], expected


@case
def a_task_of_one_length_whose_success_flags_run_to_the_end():
    arrays = flagged(files.d3rlpy_v1_arrays(EVEN), 2, 3, 8, 11, 12, 13)
    return arrays, [], steps_of(EVEN, final=False)


@case
def d4rl_with_terminals_on_the_last_two_rows():
    return flagged(files.d4rl_arrays(EVEN, False), 3, 8, 13), ["flag_runs"], steps_of(EVEN, final=False)


@case
def runs_in_episodes_so_short_that_chance_would_give_as_many():
    episodes = walks([5] * 6)
    arrays = flagged(files.d4rl_arrays(episodes, False), *range(3, 30, 5))
    return arrays, ["flag_runs"], steps_of(episodes, final=False)


@case
def shuffled_transitions_without_next_observations():
    arrays = files.rows(
        files.d4rl_arrays(walks([3, 5, 4] * 20), False), np.random.default_rng(0).permutation(240)
    )
    arrays["terminals"][-1] = True
    ends, obs = arrays["terminals"], arrays["observations"]
    following = np.where(ends[:, None], obs, np.roll(obs, -1, axis=0))
    return arrays, [], Step(obs, arrays["actions"], arrays["rewards"], following, ends, arrays["timeouts"])


@case
def two_one_step_episodes_with_next_observations():
    episodes = walks([6, 1, 1, 9])
    return files.d4rl_arrays(episodes), [], steps_of(episodes)


@case
def two_one_step_episodes_that_only_jumps_show():
    episodes = walks([6, 1, 1, 9])
    return files.d4rl_arrays(episodes, False), [], steps_of(episodes, final=False)


@case
def a_bandit_whose_every_episode_has_one_step():
    episodes = walks([1] * 8)
    return files.d4rl_arrays(episodes, False), [], steps_of(episodes, final=False)


@case
def a_run_of_flags_beside_one_step_episodes():
    episodes = walks([6, 1, 1, 9])
    return flagged(files.d4rl_arrays(episodes), 14, 15), ["flag_runs"], steps_of(episodes)


@case
def ogbench_masks_that_are_zero_while_the_goal_is_held():
    arrays = without(files.d4rl_arrays(walks([6, 6])), "timeouts")
    masks = 1.0 - np.isin(np.arange(12), [1, 2, 3, 8])
    return arrays | {"masks": masks}, ["flag_runs"], steps_of(walks([6, 6], False))


@case
def an_inner_flag_that_a_reset_follows():
    arrays = flagged(files.d3rlpy_v1_arrays(UNEVEN), 5, key="episode_terminals", value=False)
    return arrays, ["inner_flags", "unflagged_resets"], steps_of(UNEVEN, final=False)


@case
def an_inner_flag_that_no_reset_follows():
    return flagged(files.d3rlpy_v1_arrays(UNEVEN), 2), ["inner_flags"], steps_of(UNEVEN, final=False)


@case
def flags_that_mark_a_new_target():
    (episode,) = walks([20], False)
    expected = steps_of([episode])
    expected.truncated[[3, 9, 11]] = True
    return flagged(files.d4rl_arrays([episode]), 3, 9, 11), ["flags_without_reset"], expected


@case
def one_flag_without_a_reset_among_true_terminations():
    episodes = walks([6, 9, 7, 4])
    expected = steps_of(episodes)
    expected.terminated[2] = True
    return flagged(files.d4rl_arrays(episodes), 2), ["flags_without_reset"], expected


@case
def a_gridworld_episode_that_ends_by_chance_on_the_start():
    paths = [[0, 1, 2, 9], [0, 1, 0, 9], [0, 3, 4, 5, 9], [0, 3, 9], [0, 1, 2, 3, 4, 9]]
    episodes = [e._replace(obs=np.array(p)) for e, p in zip(walks([3, 3, 4, 2, 5]), paths, strict=True)]
    return files.d4rl_arrays(episodes, False), [], steps_of(episodes, final=False)


def blackjack():
    """Most episodes have one step, and a reset moves the observation no further than a step does."""
    rng = np.random.default_rng(0)
    return [e._replace(obs=rng.integers(10, size=len(e.obs))) for e in walks(rng.geometric(0.6, 60))]


@case
def short_episodes_of_few_states():
    return files.d4rl_arrays(blackjack()), [], steps_of(blackjack())


@case
def short_episodes_of_few_states_whose_next_observation_is_already_the_reset():
    arrays = files.d4rl_arrays(blackjack())
    arrays["next_observations"] = np.roll(arrays["observations"], -1)
    return (
        arrays,
        ["flags_without_reset"],
        steps_of(blackjack())._replace(next_obs=arrays["next_observations"]),
    )


@case
def resets_that_next_observations_prove():
    episodes = walks([6, 9, 7], [False, True, False])
    return without(files.d4rl_arrays(episodes), "timeouts"), [], steps_of(episodes)


@case
def a_reset_that_only_the_camera_proves():
    episodes = [
        e._replace(obs={"wall": np.ones(len(e.obs)), "camera": camera(e.obs)}) for e in walks([6, 9], False)
    ]
    for episode in episodes:
        episode.obs["wall"][2] = 2
    return without(files.d4rl_arrays(episodes), "timeouts"), ["unflagged_resets"], steps_of(episodes)


@case
def resets_that_only_jumps_show():
    episodes = walks([60, 90, 70], False)
    arrays = without(files.d4rl_arrays(episodes, False), "timeouts")
    return arrays, ["unflagged_resets"], steps_of(episodes, final=False)


@case
def shuffled_transitions():
    episodes = walks([300, 200, 400])
    order = np.random.default_rng(0).permutation(900)
    expected = files.rows(steps_of(episodes), order)
    expected.truncated[-1] = not expected.terminated[-1]
    return files.rows(files.d4rl_arrays(episodes), order), ["unordered_rows"], expected


@case
def a_nan_in_an_action_and_in_every_row_of_an_extra():
    arrays = flagged(files.d4rl_arrays(UNEVEN), 2, key="actions", value=np.nan)
    expected = steps_of(UNEVEN)
    expected.truncated[1] = True
    return (
        arrays | {"unused": np.full(22, np.nan)},
        ["nonfinite"] * 2,
        files.rows(expected, np.arange(22) != 2),
    )


@case
def a_sensor_that_always_reads_infinity():
    episodes = [e._replace(obs=e.obs + np.float32([0, 0, np.inf])) for e in UNEVEN]
    return files.d4rl_arrays(episodes), ["nonfinite", "constant_field"], steps_of(episodes)


@case
def a_nan_for_the_observation_after_a_termination():
    arrays = flagged(files.d4rl_arrays(UNEVEN), 5, key="next_observations", value=np.nan)
    return arrays, ["nonfinite"], steps_of(UNEVEN)._replace(next_obs=arrays["next_observations"])


@case
def a_dead_camera():
    episodes = [e._replace(obs={"arm": e.obs, "camera": np.zeros_like(e.obs)}) for e in UNEVEN]
    expected = steps_of([e._replace(obs={"arm": e.obs}) for e in UNEVEN])
    return files.d4rl_arrays(episodes), ["constant_field"], expected


@case
def observations_that_are_all_constant():
    episodes = [e._replace(obs={"a": 0 * e.obs, "b": 0 * e.obs}) for e in walks([6])]
    return files.d4rl_arrays(episodes), ["constant_field"] * 2, steps_of(episodes)


def save(path, arrays):
    is_flat = not any(isinstance(value, dict) for value in arrays.values())
    return (files.save_npz if is_flat else files.save_hdf5)(path, arrays)


@pytest.mark.parametrize("name", CASES)
def test_the_printed_command_gives_the_known_steps(name, tmp_path, capsys):
    arrays, kinds, expected = CASES[name]()
    path, output = str(save(tmp_path / "data", arrays)), str(tmp_path / "mended.hdf5")
    assert main(["audit", path, "--json"]) == bool(kinds)
    facts = json.loads(capsys.readouterr().out)
    assert [finding["kind"] for finding in facts["findings"] if finding["suspicious"]] == kinds
    assert main(["convert", path, output, *facts["convert_arguments"]]) == 0
    assert_same(everything(datasets.read(output, extras="masks" not in arrays)), expected)


@pytest.mark.parametrize("name", CASES)
def test_no_single_findings_options_do_more_than_the_mending(name, chunking):
    arrays, kinds, expected = CASES[name]()
    dataset = datasets.read(arrays, extras=False)
    for finding in dataset.report():
        if finding.options:
            assert_same(everything(datasets.read(dataset, **finding.options)), expected)
    assert {finding.kind for finding in dataset.report() if finding.suspicious} == set(kinds)


@pytest.mark.parametrize(
    "name",
    [
        "d3rlpy_with_terminals_on_the_last_two_rows",
        "d3rlpy_with_time_limits_on_the_last_two_rows",
        "d4rl_with_terminals_on_the_last_two_rows",
        "two_one_step_episodes_with_next_observations",
        "a_bandit_whose_every_episode_has_one_step",
        "a_run_of_flags_beside_one_step_episodes",
        "an_inner_flag_that_no_reset_follows",
    ],
)
def test_the_quick_audit_prints_no_harmful_remedy_either(name):
    arrays, _, expected = CASES[name]()
    options = {key: v for f in datasets.read(arrays).report(deep=False) for key, v in f.options.items()}
    assert_same(everything(datasets.read(arrays, **options)), expected)


@pytest.mark.parametrize("has_next", [False, True])
def test_whole_ogbench_trajectories_keep_their_masks_as_an_extra(has_next):
    arrays = without(files.d4rl_arrays(walks([50] * 60), has_next), "timeouts")
    arrays["masks"] = np.tile(1.0 - np.isin(np.arange(50), range(10, 40)), 60)
    dataset = datasets.read(arrays)
    (finding,) = (finding for finding in dataset.report() if finding.suspicious)
    assert (finding.kind, finding.count) == ("flag_runs", 60 * 29)
    mended = datasets.read(dataset, **finding.options)
    assert mended.lengths.tolist() == [49 + has_next] * 60
    assert mended[59].extras["masks"][:49].tolist() == arrays["masks"][:49].tolist()


def test_keeping_a_runs_first_flag_drops_no_episode_of_one_step():
    arrays, _, _ = CASES["a_run_of_flags_beside_one_step_episodes"]()
    assert datasets.read(arrays, flag_runs="first").lengths.tolist() == [6, 1, 1, 7]


def test_a_remedy_keeps_what_was_already_omitted():
    arrays = files.d4rl_arrays(UNEVEN) | {"a": np.arange(22), "b": np.zeros(22)}
    dataset = datasets.read(arrays, omit=["extras/a"])
    (finding,) = dataset.report()
    assert datasets.read(dataset, **finding.options)[0].extras is None

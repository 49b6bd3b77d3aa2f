"""No array of rewards or of ends is passed over, and every `keys=` or `format=` that a refusal shows can be read."""

import ast
import json
import re
import shlex

import numpy as np
import pytest
from support import dataset_files as files
from support.dataset_files import save_hdf5, save_npz
from support.limits import run_limited
from support.refusals import refusal

from replaybank import datasets
from replaybank.cli import main

ROWS = np.arange(12)
OBS, ACTIONS, REWARDS = np.float32(ROWS[:, None] * [1, 1, 1]), np.ones((12, 1), np.float32), np.float32(ROWS)
FELL, STOPPED, ENDS = ROWS == 8, np.isin(ROWS, [3, 11]), np.isin(ROWS, [3, 8, 11])
"""Episodes of 4, 5 and 3 rows. The second terminates."""
IDS = np.cumsum(ENDS) - ENDS
D4RL = {"observations": OBS, "actions": ACTIONS, "rewards": REWARDS, "terminals": FELL}
PLAIN = {"states": OBS, "actions": ACTIONS}
RIGHT = ([4, 5, 3], [False, True, False], [6, 30, 30])
CUT = ([4, 5, 3], [False] * 3, [0] * 3)


def reading(source, **options):
    dataset = datasets.read(source, **{"last_row": "keep"} | options)
    assert sum(len(episode.reward) for episode in dataset) == dataset.num_steps
    return dataset.lengths.tolist(), dataset.terminated.tolist(), dataset.returns.tolist()


def remedies(error):
    """The options of each reading that a refusal shows."""
    text = str(error)
    keys = [{"keys": ast.literal_eval(found)} for found in re.findall(r"keys=(\{.*?\})", text)]
    if "format='flat' and" in text:
        return [each | {"format": "flat"} for each in keys]
    return keys + [{"format": found} for found in re.findall(r"format='(\w+)'", text)]


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


@pytest.mark.parametrize("format", [None, "d4rl"])
@pytest.mark.parametrize("name", ["truncations", "time_outs", "truncated", "Timeouts", "TimeLimit.truncated"])
def test_d4rls_names_with_another_for_time_limits(name, format):
    assert reading(D4RL | {name: STOPPED}, format=format) == RIGHT


def test_d4rls_names_with_others_for_rewards_and_next_observations():
    source = without(D4RL, "rewards") | {"rews": REWARDS, "next_obs": -OBS, "time_outs": STOPPED}
    assert reading(source) == RIGHT
    np.testing.assert_array_equal(files.everything(datasets.read(source)).next_obs, -OBS)


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_starts": np.array([0, 4, 9])},
        {"episode_starts": np.array([0, 4, 9]), "episode_lengths": np.array([4, 5, 3])},
        {"traj_offsets": np.array([0.0, 4, 9, 12])},
    ],
)
def test_episodes_may_be_marked_by_their_first_rows_numbers(marks):
    assert reading(PLAIN | marks) == CUT


def test_first_rows_that_also_add_up_to_the_rows_are_not_taken_for_lengths():
    assert reading(PLAIN | {"episode_starts": np.array([0, 5, 7])})[0] == [5, 2, 5]
    refusal(PLAIN | {"episode_starts": np.array([4, 9])}, "first rows rising from 0")


REFUSED = {
    **{
        f"D4RL with {name}": (D4RL | {name: ENDS}, RIGHT)
        for name in ("dones", "is_last", "resets", "episode_end")
    },
    "D4RL with first rows": (D4RL | {"episode_starts": np.roll(ENDS, 1)}, RIGHT),
    "D4RL with ids": (D4RL | {"episode_ids": IDS}, RIGHT),
    "D4RL with lengths": (D4RL | {"traj_lengths": np.array([4, 5, 3])}, RIGHT),
    "D4RL with logged time limits": (D4RL | {"infos/timeout": STOPPED}, RIGHT),
    "D4RL with empty timeouts": (D4RL | {"timeouts": ROWS < 0, "truncations": STOPPED}, RIGHT),
    **{
        f"D4RL with {name}": (without(D4RL, "rewards") | {name: REWARDS, "timeouts": STOPPED}, RIGHT)
        for name in ("r", "reward_dense", "env_rewards", "infos/reward")
    },
    "like OGBench, but for r": (without(D4RL, "rewards") | {"r": REWARDS}, ([9, 3], [True, False], [36, 30])),
    "two rewards": (PLAIN | {"reward_dense": REWARDS, "reward_sparse": FELL * 1.0}, ([12], [False], [66])),
    "a reward and a flag": (PLAIN | {"r": REWARDS, "finished": FELL, "time_outs": STOPPED}, RIGHT),
    "terminals and dones": (PLAIN | {"rews": REWARDS, "terminals": FELL, "dones": ENDS}, RIGHT),
    "masks": (PLAIN | {"rews": REWARDS, "masks": 1.0 - FELL, "timeouts": STOPPED}, RIGHT),
    "lengths against first rows": (
        PLAIN | {"episode_starts": np.array([0, 4]), "ep_lens": np.array([4, 5, 3])},
        CUT,
    ),
    "a scalar and a position": (
        {"start_time": 0.5, "end_position": OBS[:, :2], "goal_state": np.zeros(2), "u": ACTIONS, "run": IDS},
        CUT,
    ),
    "no hints": ({"dt": 0.1, "name": "walk", "cmd": ACTIONS, "xy": OBS[:, :2], "trial_no": IDS}, CUT),
    "odd names": ({"pos, in m": OBS, "it's a=ctrl": ACTIONS, "game": IDS}, CUT),
    "a group": (
        {"data/s": OBS, "data/a": ACTIONS, "data/r": REWARDS, "data/d": FELL, "data/trunc": STOPPED},
        RIGHT,
    ),
    "two observations": (PLAIN | {"obs": OBS, "first": np.roll(ENDS, 1)}, CUT),
    "RLDS": (
        {"observation": OBS, "action": ACTIONS, "reward": REWARDS, "is_first": np.roll(ENDS, 1)}
        | {"is_last": ENDS, "is_terminal": FELL, "discount": 1.0 - FELL},
        RIGHT,
    ),
    "OGBench's names, but episodes of several lengths": (
        without(D4RL, "rewards") | {"terminals": ENDS},
        ([4, 5, 3], [True] * 3, [0] * 3),
    ),
}
"""Arrays that are refused, and what the first reading that the refusal shows gives."""


@pytest.mark.parametrize("save", [save_npz, save_hdf5])
@pytest.mark.parametrize("case", REFUSED)
def test_every_reading_that_a_refusal_shows_can_be_read(case, save, tmp_path):
    arrays, expected = REFUSED[case]
    path = save(tmp_path / "a", arrays)
    readings = [reading(path, **options) for options in remedies(refusal(path, "keys=|format="))]
    assert readings[0] == expected


@pytest.mark.parametrize("case", REFUSED)
def test_the_command_takes_every_reading_that_it_shows(case, tmp_path, capsys):
    arrays = REFUSED[case][0]
    command = ["verify", str(save_npz(tmp_path / "a", arrays)), "--json"]
    assert main(command) == 3
    error = json.loads(capsys.readouterr().out)["error"]
    listed = re.search(r"Read with (--keys .*)\. The roles", error)
    shown = (listed[1].split(" or ") if listed else []) + re.findall(r"--format \w+", error)
    assert len(shown) == len(remedies(refusal(arrays, "keys=|format=")))
    for flags in shown:
        assert main([*command, *shlex.split(flags)]) == 0


def test_a_refusal_shows_the_keys_for_each_reading():
    shown = remedies(refusal(REFUSED["two rewards"][0], "'reward_dense', 'reward_sparse'"))
    assert [each["keys"] for each in shown] == [
        {"reward": name} for name in ("reward_dense", "reward_sparse", None)
    ]


@pytest.mark.parametrize("options", [{"format": "d4rl"}, {"keys": {"obs": "observations"}}])
def test_options_that_leave_a_role_open_do_not_settle_it(options):
    arrays, expected = REFUSED["D4RL with r"]
    assert reading(arrays, **remedies(refusal(arrays, "'r'", **options))[0]) == expected


@pytest.mark.parametrize("unfit", [{"terminated": True}, {"finished": np.ones(13, bool)}, {"reward": 1.0}])
def test_a_flag_or_a_reward_that_does_not_fit_the_rows_is_not_passed_over(unfit):
    (options,) = remedies(refusal(PLAIN | unfit, repr(*unfit)))
    assert reading(PLAIN | unfit, **options) == ([12], [False], [0])


def test_rewards_that_only_later_files_have_are_not_passed_over(tmp_path):
    save_npz(tmp_path / "0.npz", PLAIN | {"episode_id": 0})
    save_npz(tmp_path / "1.npz", PLAIN | {"episode_id": 1, "rewards": REWARDS})
    refusal(tmp_path, "'1.npz': has 'rewards', which the first episode lacks")


def test_the_keys_that_the_command_shows_may_follow_those_already_given(tmp_path):
    path = save_npz(tmp_path / "a", REFUSED["two rewards"][0])
    assert main(["verify", str(path), "--keys=obs=actions", "--keys=obs=states", "--keys=reward="]) == 0


def test_arrays_that_agree_with_the_flags_or_are_no_flags_stay_extras():
    more = {"dones": ENDS, "episode": IDS, "start_height": REWARDS, "screw": REWARDS, "infos/done": ROWS == 1}
    assert reading(D4RL | {"timeouts": STOPPED} | more) == RIGHT


def test_arrays_of_steps_and_envs_are_not_taken_for_episodes_and_steps():
    by_env = np.float32(np.arange(4)[:, None] * 100 + np.arange(6))[..., None]
    source = {"obs": by_env, "actions": by_env}
    assert reading(source)[0] == [6] * 4
    swapped = {name: array.swapaxes(0, 1) for name, array in source.items()}
    (options,) = remedies(refusal(swapped, r"\[episodes, steps\] or \[steps, envs\]"))
    assert reading(swapped, **options)[0] == [4] * 6


NAMES = (
    "obs observations states s x next_obs s2 actions action u r rewards reward_dense terminals dones d "
    "timeouts masks first episode_starts episode run lengths is_first discount pos infos/done log/x"
)


def fuzz_names(trials):
    """Give arrays of any shapes under any names. Count the readings that refusals showed."""
    rng = np.random.default_rng(0)
    values = [OBS, OBS, ACTIONS, REWARDS, FELL, ENDS, IDS, 3.0, "text", np.array([0, 4, 9]), OBS[:0]]
    values += [np.zeros((13, 2)), np.ones((3, 4, 2)), np.ones((3, 4), bool), np.full(12, np.nan)]
    shown = 0
    for _ in range(trials):
        names = rng.choice(NAMES.split(), rng.integers(1, 8), replace=False).tolist()
        source = {name: values[rng.integers(len(values))] for name in names}
        try:
            reading(source)
        except ValueError as error:
            for options in (each for each in remedies(error) if "keys" in each):
                reading(source, **options)
                shown += 1
    return shown


def test_any_names_are_read_or_refused_with_keys_that_read_them():
    assert run_limited(fuzz_names, 500, cpu_seconds=60) > 50


def test_verify_tells_options_that_are_wrong_or_lacking_from_damage(tmp_path):
    path = save_npz(tmp_path / "a", REFUSED["two rewards"][0])
    command = ["verify", str(path)]
    assert main(command) == main([*command, "--keys=reward=typo"]) == 3
    short = REFUSED["two rewards"][0] | {"reward_dense": REWARDS[:-2]}
    assert main(["verify", str(save_npz(tmp_path / "b", short)), "--keys=reward=reward_dense"]) == 1
    path.write_bytes(path.read_bytes()[:-30])
    assert main(command) == main([*command, "--keys=reward=reward_dense"]) == 1

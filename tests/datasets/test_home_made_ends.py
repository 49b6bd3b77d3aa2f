"""Home-made files that mark their episodes by lengths, by ends, or by a flag that is 0 at the end."""

import numpy as np
import pytest

from replaybank import datasets

ROWS = {"states": np.arange(6.0)[:, None], "actions": np.zeros((6, 1))}
PADDED = {"states": np.arange(6.0).reshape(2, 3, 1), "actions": np.zeros((2, 3, 1))}


def states(source, **options):
    return [episode.obs[:, 0].tolist() for episode in datasets.read(source, last_row="keep", **options)]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("traj_lengths", [2, 4]),
        ("lengths", [2.0, 0.0, 4.0]),
        ("episode_ends", [2, 6]),
        ("ep_lens", [[2], [4]]),
    ],
)
def test_lengths_or_ends_that_fit_the_rows_divide_them(name, values):
    assert states(ROWS | {name: np.array(values)}) == [[0, 1], [2, 3, 4, 5]]
    assert states(ROWS | {"n": np.array(values)}, keys={"episode": "n"}) == [[0, 1], [2, 3, 4, 5]]


def test_lengths_end_the_episodes_that_terminations_do_not():
    source = ROWS | {"traj_lengths": np.array([2, 4]), "terminals": np.arange(6) == 5}
    assert datasets.read(source).terminated.tolist() == [False, True]


def test_lengths_that_do_not_fit_are_not_used():
    source = ROWS | {"episode_lengths": np.array([2, 3])}
    assert states(source | {"dones": np.arange(6) == 2}) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ValueError, match="episode_lengths"):
        datasets.read(source)
    with pytest.raises(ValueError, match="lengths or ends of episodes that come to 6"):
        datasets.read(source, keys={"episode": "episode_lengths"})


@pytest.mark.parametrize("name", ["lengths", "traj_lengths"])
def test_padding_past_an_episodes_length_is_not_read(name):
    source = PADDED | {name: np.array([2, 3])}
    assert states(source) == [[0, 1], [3, 4, 5]]
    flagged = datasets.read(source | {"dones": np.array([[0, 1, 1], [0, 0, 0]])}, last_row="keep")
    assert (flagged.lengths.tolist(), flagged.terminated.tolist()) == ([2, 3], [True, False])


def test_a_padded_episode_keeps_its_final_observation():
    source = PADDED | {"states": np.arange(8.0).reshape(2, 4, 1), "lengths": np.array([2, 3])}
    assert [episode.next_obs[:, 0].tolist() for episode in datasets.read(source)] == [[1, 2], [5, 6, 7]]


@pytest.mark.parametrize("keys", [None, {"terminated": "not_done"}])
@pytest.mark.parametrize(("source", "shape"), [(ROWS, (6, 1)), (PADDED, (2, 3))])
def test_not_done_terminates_where_it_is_zero(source, shape, keys):
    dataset = datasets.read(source | {"not_done": np.reshape([1.0, 1, 0, 1, 1, 0], shape)}, keys=keys)
    assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == ([3, 3], [True, True])
    assert any("A 0 in 'not_done'" in finding.message for finding in dataset.report(deep=False))


@pytest.mark.parametrize("name", ["Done", "expert_dones"])
def test_done_at_a_time_limit_is_no_termination_in_any_spelling(name):
    source = ROWS | {name: np.arange(6) % 3 == 2, "timeouts": np.arange(6) == 2}
    assert datasets.read(source).terminated.tolist() == [False, True]


def test_a_refusal_proposes_terminated_before_done():
    with pytest.raises(ValueError, match="'terminated': 'terminated'"):
        datasets.read(ROWS | {"done": np.zeros(6), "terminated": np.zeros(6)})


def test_episodes_that_take_turns_are_refused_unless_next_observations_are_stored():
    source = ROWS | {"episode": np.arange(6) % 2}
    with pytest.raises(ValueError, match="Sort the rows by episode"):
        datasets.read(source, last_row="keep")
    assert datasets.read(source | {"next_states": ROWS["states"] + 2}).num_steps == 6


def test_an_id_may_come_back_in_joined_logs():
    assert states(ROWS | {"episode": np.array([0, 0, 1, 1, 0, 0])}) == [[0, 1], [2, 3], [4, 5]]

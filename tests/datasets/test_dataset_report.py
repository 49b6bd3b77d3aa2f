"""A dataset's statistics, its findings, and the options that answer them."""

import collections
import dataclasses
import json

import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support.dataset_files import counting, everything, play

import replaybank as rb
from replaybank import datasets

pytestmark = pytest.mark.usefixtures("chunking")


def found(source, kind, **options):
    return [finding for finding in datasets.read(source, **options).report() if finding.kind == kind]


def mended(source, kind):
    """Read again with a finding's own remedy, which must silence it."""
    dataset = datasets.read(source, **found(source, kind)[0].options)
    assert not found(dataset, kind)
    return dataset


@pytest.mark.parametrize("final", [False, True])
def test_sound_data_raises_no_suspicion(final):
    assert not [f for f in datasets.read(files.d4rl_arrays(play(), final)).report() if f.suspicious]


def test_mean_and_deviation_survive_a_large_offset():
    rng = np.random.default_rng(0)
    obs = {
        "far": 1e9 + rng.normal(size=(50, 2)),
        "pixels": rng.integers(256, size=(50, 2, 2), dtype=np.uint8),
    }
    obs["fixed"] = np.full(50, 0.1)
    dataset = datasets.read(counting(range(50), terminals=[49]) | {"observations": obs})
    for key in ("far", "pixels"):
        np.testing.assert_allclose(dataset.obs_mean[key], obs[key].mean(axis=0), rtol=1e-6)
        np.testing.assert_allclose(dataset.obs_std[key], obs[key].std(axis=0), rtol=1e-6)
    assert (dataset.obs_std["fixed"], dataset.obs_mean["pixels"].dtype) == (0, np.float32)


def test_returns_of_vector_rewards():
    arrays = counting([0, 1, 2], terminals=[1, 2], rewards=[[1, 10], [2, 20], [4, 40]])
    assert datasets.read(arrays).returns.tolist() == [[3, 30], [4, 40]]


def test_fields_and_size():
    dataset = datasets.read(counting([0, 1], [1], skill=[[1, 2], [3, 4]]))
    assert str(dataset.fields["extras/skill"]) == "float32[2]"
    assert list(dataset.fields) == ["obs", "action", "reward", "terminated", "truncated", "extras/skill"]
    assert dataset.nbytes == 2 * (4 + 4 + 4 + 1 + 1 + 8)


def test_extras_can_be_chosen():
    arrays = counting([0, 1], [1], **{"infos/a": [1, 2], "infos/b": [3, 4], "skill": [5, 6]})
    assert datasets.read(arrays, extras=False)[0].extras is None
    assert set(datasets.read(arrays, extras=["infos"])[0].extras) == {"infos/a", "infos/b"}
    assert set(datasets.read(arrays, omit=["extras/infos"])[0].extras) == {"skill"}
    for options in ({"extras": ["info"]}, {"omit": ["skill"]}):
        with pytest.raises(ValueError, match=r"expected .* among .*skill"):
            datasets.read(arrays, **options)


def test_changing_an_episode_changes_neither_the_source_nor_its_other_fields():
    arrays = counting([0, 1, 2])
    dataset = datasets.read(arrays)
    for steps in (dataset[0], next(iter(dataset)), next(dataset.chunks())):
        steps.obs[:], steps.truncated[:] = -1, False
        assert steps.next_obs.tolist() == [1, 2]
    assert (arrays["observations"].tolist(), dataset[0].truncated[-1]) == ([0, 1, 2], True)


def test_time_limits_stored_as_terminals():
    arrays = counting(range(16), terminals=[3, 5, 9, 13], next_observations=range(1, 17))
    (finding,) = found(arrays, "time_limit_terminals")
    assert (finding.count, finding.row, finding.options) == (3, 3, {"time_limit": 4})
    assert datasets.read(arrays).terminated.tolist() == [1, 1, 1, 1, 0]
    assert mended(arrays, "time_limit_terminals").terminated.tolist() == [0, 1, 0, 0, 0]


def test_terminals_at_a_limit_that_the_file_records_are_believed():
    assert not found(counting(range(16), terminals=[3, 7, 11], timeouts=[15]), "time_limit_terminals")


def test_a_time_limit_counts_afresh_after_a_termination():
    steps = everything(datasets.read(counting([0, 1, 10, 11, 12, 20, 21, 22, 30, 31], [1]), time_limit=3))
    assert steps.obs.tolist() == [0, 1, 10, 11, 20, 21, 30]
    assert steps.next_obs.tolist() == [1, 1, 11, 12, 21, 22, 31]


def test_runs_of_flags():
    arrays = counting(range(8), terminals=[2, 3, 4, 7])
    (finding,) = found(arrays, "flag_runs")
    assert (finding.count, finding.row) == (2, 3)
    assert datasets.read(arrays).lengths.tolist() == [3, 1, 1, 3]
    assert mended(arrays, "flag_runs").lengths.tolist() == [5, 3]
    first = datasets.read(arrays, flag_runs="first")
    assert (everything(first).obs.tolist(), first.dropped) == ([0, 1, 2, 5, 6, 7], 2)
    assert datasets.read(arrays, terminals="ignore").lengths.tolist() == [7]


def test_a_reset_that_next_observations_prove_ends_the_episode():
    arrays = counting([0, 1, 100, 101], terminals=[3], next_observations=[1, 2, 101, 102])
    assert [episode.next_obs.tolist() for episode in datasets.read(arrays)] == [[1, 2], [101, 102]]
    (note,) = found(arrays, "ended_at_resets")
    assert (note.count, note.row, note.suspicious) == (1, 1, False)
    (finding,) = found(arrays, "unflagged_resets", resets="keep")
    assert (finding.count, finding.row, len(datasets.read(arrays, resets="keep"))) == (1, 1, 1)


@pytest.mark.parametrize("flags", [None, "terminals", "timeouts"])
@pytest.mark.parametrize("as_pixels", [False, True])
def test_a_return_to_go_stops_at_a_reset_that_next_observations_prove(flags, as_pixels):
    obs = np.arange(200) % 50
    arrays = {"observations": obs, "next_observations": obs + 1}
    if as_pixels:
        arrays = {name: np.tile(np.uint8(x)[:, None, None], (1, 16, 16)) for name, x in arrays.items()}
    arrays |= {"actions": obs, "rewards": np.ones(200)} | ({flags: np.arange(200) == 99} if flags else {})

    def summed(episode):
        return episode._replace(extras=episode.reward[::-1].cumsum()[::-1])

    assert rb.ReplayBuffer.from_dataset(arrays, transform=summed).contents().extras.tolist() == list(50 - obs)
    buffer = rb.ReplayBuffer.from_dataset(arrays)
    assert buffer.get(buffer.ids(), gamma=1.0, n_step=60).reward.tolist() == list(50 - obs)


def test_a_reset_that_only_a_jump_shows():
    walk = np.random.default_rng(0).normal(size=(3, 80, 4)).cumsum(axis=1) + 300 * np.arange(3)[:, None, None]
    arrays = counting(walk.reshape(240, 4))
    (finding,) = found(arrays, "unflagged_resets")
    assert (finding.count, finding.row) == (2, 79)
    assert_same(
        [episode.next_obs for episode in mended(arrays, "unflagged_resets")], list(np.float32(walk[:, 1:]))
    )


def test_a_collision_that_throws_one_element_is_no_reset():
    walk = np.random.default_rng(0).normal(size=(240, 4)).cumsum(axis=0)
    walk[100:, 0] += 1000
    assert not found(counting(walk), "unflagged_resets")


def test_flags_with_no_reset_behind_them():
    arrays = counting([0, 1, 1, 2, 3, 50, 51], terminals=[1, 4])
    (finding,) = found(arrays, "flags_without_reset")
    assert (finding.count, finding.row) == (1, 1)
    assert not mended(arrays, "flags_without_reset").terminated.any()


def test_nan_and_infinite_values():
    arrays = counting([0, 1, np.nan, 3, 4, 5, 6], terminals=[6], rewards=[1, 1, 1, 1, 1, np.inf, 1])
    assert [(f.field, f.count, f.row) for f in found(arrays, "nonfinite")] == [
        ("obs", 1, 2),
        ("reward", 1, 5),
    ]
    dataset = mended(arrays, "nonfinite")
    assert [episode.obs.tolist() for episode in dataset] == [[0], [3, 4], [6]]
    assert (everything(dataset).truncated.tolist(), dataset.dropped) == ([1, 0, 1, 0], 3)


def test_a_nan_in_a_final_observation():
    (finding,) = found(counting([0, 1], [1], next_observations=[1, np.nan]), "nonfinite")
    assert (finding.field, finding.row) == ("next_obs", 1)


def test_constant_fields_and_elements():
    obs = {"dead": np.ones((4, 2, 2)), "arm": np.array([[7.0, i, 7] for i in range(4)])}
    arrays = counting(range(4), [3], rewards=[0, 0, 0, 0]) | {"observations": obs}
    findings = {finding.field: finding for finding in found(arrays, "constant_field")}
    assert {field: f.count for field, f in findings.items()} == {"obs/dead": 4, "obs/arm": 2, "reward": 1}
    assert list(datasets.read(arrays, **findings["obs/dead"].options)[0].obs) == ["arm"]


def test_a_report_is_json_and_names_the_episode_of_its_example(tmp_path):
    episodes = play([3, 4, 2])
    episodes[1].action[2] = np.nan
    calls = []
    report = datasets.read(files.robomimic(tmp_path / "a", episodes)).report(
        progress=lambda *at: calls.append(at)
    )
    first = json.loads(json.dumps([dataclasses.asdict(finding) for finding in report]))[0]
    assert (first["kind"], first["part"], first["row"]) == ("nonfinite", "demo_1", 2)
    assert calls == sorted(calls) and calls[-1] == (9, 9)


def test_omitting_a_group_leaves_out_the_keys_that_spell_it_with_a_slash():
    obs = {"arm/left": np.zeros(3), "base": np.arange(3.0)}
    episode = rb.Step(obs, np.zeros(3), np.zeros(3), obs, np.arange(3) == 2, False)
    assert list(datasets.read([episode], omit=["obs/arm"])[0].obs) == ["base"]
    with pytest.raises(ValueError, match="omit: expected a field or group among 'obs/1', got 'obs/0'"):
        datasets.read([episode._replace(obs=(obs["base"],) * 2, next_obs=(obs["base"],) * 2)], omit=["obs/0"])


def test_a_field_may_be_called_dtype():
    obs = collections.namedtuple("Obs", "x dtype")(np.zeros(3), np.arange(3.0))
    episode = rb.Step(obs, np.zeros(3), np.zeros(3), obs, np.arange(3) == 2, False)
    assert datasets.read([episode], resets="keep")[0].obs.dtype.tolist() == [0, 1, 2]


def test_two_fields_with_one_path_are_refused():
    obs = {"arm/left": np.zeros(3), "arm": {"left": np.ones(3)}}
    with pytest.raises(ValueError, match="a path of its own for each field"):
        datasets.read([rb.Step(obs, np.zeros(3), np.zeros(3), obs, np.arange(3) == 2, False)])


def test_hundreds_of_tables_keep_their_own_flags_also_among_empty_ones():
    lengths = np.arange(600) % 7
    episodes = [
        rb.Step(np.arange(n), np.zeros(n), np.zeros(n), np.arange(n) + 1, np.arange(n) == 2 * n - 6, False)
        for n in lengths
    ]
    dataset, stored = datasets.read(episodes), lengths[lengths > 0]
    # Row 2n - 6 is the last of 5 rows, and lies inside an episode of 3 or 4, which it splits.
    parts = {3: [(1, True), (2, False)], 4: [(3, True), (1, False)], 5: [(5, True)]}
    expected = [part for n in stored for part in parts.get(n, [(n, False)])]
    assert list(zip(dataset.lengths, dataset.terminated, strict=True)) == expected

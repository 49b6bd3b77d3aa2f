"""DreamerV3's replay folder: chunks of each worker's stream, with the action in its observation's row."""

import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support.dataset_files import everything, play, steps_of
from support.limits import run_limited
from support.refusals import fuzz

import replaybank as rb
from replaybank import datasets

EPISODES = play()
NOBODY = "0" * 22
layouts = pytest.mark.parametrize("layout", ["current", "2024", "2023"])


def stream(episodes, layout="current"):
    """One worker's rows. An episode's last row has its final observation and a zero action."""

    def rows(episode):
        last = files.after_dummy(episode.last)
        return {
            "vector": episode.obs,
            "action": np.concatenate([episode.action, 0 * episode.action[:1]]),
            "reward": files.after_dummy(episode.reward),
            "is_first": last[::-1],
            "is_last": last,
            "is_terminal": last & episode.terminated,
        }

    arrays = files.join([rows(episode) for episode in episodes])
    ids = np.ones((len(arrays["reward"]), 20), np.uint8)
    own = {
        "current": {"stepid": ids, "dyn/deter": arrays["vector"] * 2, "log/score": arrays["reward"]},
        "2024": {"stepid": ids, "reset": arrays["is_last"], "deter": arrays["vector"] * 2},
        "2023": {"id": ids[:, :16], "reset": arrays["is_last"]},
    }
    return arrays | own[layout]


def save_chunks(folder, arrays, size, worker=0):
    """Save a stream in chunks, whose ids sort against their order. Those of 2023 are filled up with junk."""
    folder.mkdir(exist_ok=True)
    total, paths = len(arrays["reward"]), []
    for number, start in enumerate(range(0, total, size)):
        chunk, length = files.rows(arrays, np.s_[start : start + size]), min(size, total - start)
        own, successor = (f"w{worker}x{9999 - n:019}" for n in (number, number + 1))
        if "id" in arrays and length < size:
            successor = NOBODY
            for key, values in chunk.items():
                junk = np.full((size - length, *values.shape[1:], values.itemsize), 0xFF, np.uint8)
                chunk[key] = np.concatenate([values, junk.view(values.dtype)[..., 0]])
        name = f"20230301T1200{number:02}F00000{worker}-{own}-{successor}-{length}.npz"
        paths.append(files.save_npz(folder / name, chunk))
    return paths


def steps(source, **options):
    return everything(datasets.read(source, extras=False, obs_key="vector", **options))


def cut(episode, start, stop):
    """An episode's steps `start:stop`, truncated unless they reach its end."""
    terminated = episode.terminated and stop == len(episode.reward)
    return files.Episode(
        episode.obs[start : stop + 1], *files.rows(episode[1:3], np.s_[start:stop]), terminated
    )


@layouts
@pytest.mark.parametrize("size", [1, 5, 1024])
def test_each_observation_gets_the_action_chosen_on_it_across_chunks(tmp_path, layout, size, chunking):
    save_chunks(tmp_path, stream(EPISODES[:6], layout), size)
    dataset = datasets.read(tmp_path, extras=False)
    expected = [steps_of([e._replace(obs={"vector": e.obs})]) for e in EPISODES[:6]]
    assert_same(list(dataset), expected)
    assert_same(dataset[2], expected[2])
    assert (dataset.dropped, dataset.report()) == (0, [])


@layouts
def test_workers_whose_files_alternate_in_time_stay_apart(tmp_path, layout):
    for worker, episodes in enumerate((EPISODES[:5], EPISODES[5:])):
        save_chunks(tmp_path, stream(episodes, layout), 7, worker)
    assert_same(steps(tmp_path), steps_of(EPISODES))
    buffer = rb.ReplayBuffer.from_dataset(tmp_path, obs_key="vector", extras=False)
    assert_same(buffer.contents(), steps_of(EPISODES))


def test_no_step_spans_a_missing_chunk(tmp_path):
    (episode,) = play([14])
    save_chunks(tmp_path, stream([episode]), 5)[1].unlink()
    with pytest.raises(ValueError, match=r"chunk before '.*120002.*' is lost.*missing='skip'"):
        datasets.read(tmp_path)
    assert_same(steps(tmp_path, missing="skip"), steps_of([cut(episode, 0, 4), cut(episode, 10, 14)]))
    report = {finding.kind: finding for finding in datasets.read(tmp_path, missing="skip").report()}
    assert (report["unflagged_end"].row, report["dropped_no_next_obs"].count) == (4, 1)


@pytest.mark.parametrize("size", [3, 4, 64])
def test_an_abandoned_episode_is_not_joined_to_the_next(tmp_path, size):
    first, second = play([6, 3])
    save_chunks(tmp_path, files.join([files.rows(stream([first]), np.s_[:4]), stream([second])]), size)
    assert_same(steps(tmp_path), steps_of([cut(first, 0, 3), second]))


def test_earlier_saves_of_an_unfinished_chunk_are_not_read_twice(tmp_path):
    arrays = stream(EPISODES, "2023")
    for rows in (3, 10, 20, len(arrays["reward"])):
        save_chunks(tmp_path, files.rows(arrays, np.s_[:rows]), 16)
    assert_same(steps(tmp_path), steps_of(EPISODES))


@layouts
def test_a_chunk_reads_by_itself_and_under_another_name(tmp_path, layout):
    (path,) = save_chunks(tmp_path, stream(EPISODES, layout), 64)
    assert_same(steps(path, format="npz"), steps_of(EPISODES))
    assert_same(steps(path.rename(tmp_path / "renamed.npz")), steps_of(EPISODES))


def test_the_models_state_goes_with_the_observation_and_logs_with_the_reward(tmp_path):
    save_chunks(tmp_path, stream(EPISODES), 5)
    extras, expected = everything(datasets.read(tmp_path)).extras, steps_of(EPISODES)
    assert_same((extras["dyn/deter"], extras["log/score"]), (expected.obs * 2, expected.reward))


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_damaged_chunk_is_named_and_the_others_can_be_read(tmp_path, lost):
    episodes = play([3, 3, 3])
    path = save_chunks(tmp_path, stream(episodes), 4)[lost]
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"{path.name}.*damaged.*missing='skip'"):
        datasets.read(tmp_path)
    assert_same(steps(tmp_path, missing="skip"), steps_of(episodes[:lost] + episodes[lost + 1 :]))


def test_damaged_chunks_are_read_or_refused_by_name(tmp_path):
    save_chunks(tmp_path, stream(EPISODES[:3]), 5)
    assert run_limited(fuzz, tmp_path, cpu_seconds=30) >= 10

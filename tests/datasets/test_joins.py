"""Reading a Dataset again, and joining a list of sources or episodes."""

import json

import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support import robot_files as robots
from support.dataset_files import counting, everything, play, steps_of

import replaybank as rb
from replaybank import datasets

pytestmark = pytest.mark.usefixtures("chunking")


def recording(folder, tasks=None, lengths=(4, 3, 5), **more):
    """Without a camera. Episode n has the task n % 2."""
    robots.lerobot(folder, robots.demos(lengths), version=2, camera=None, **more)
    if tasks is not None:
        lines = [json.dumps({"task_index": index, "task": text}) for index, text in tasks.items()]
        (folder / "meta/tasks.jsonl").write_text("\n".join(lines))
    return folder


def task_texts(dataset):
    return [dataset.tasks.get(int(episode.extras["task_index"][0])) for episode in dataset]


@pytest.mark.parametrize("write", [files.d4rl, files.robomimic, files.minari])
def test_episodes_of_a_dataset_are_positions_and_those_of_a_path_its_own_numbers(tmp_path, write):
    episodes = play()
    train = datasets.read(write(tmp_path / "set", episodes), episodes=range(4, 12))
    some = datasets.read(train, episodes=[0, 3, 7])
    assert_same(everything(some)[:6], steps_of([episodes[n] for n in (4, 7, 11)])[:6])
    assert some.episode_numbers.tolist() == [4, 7, 11]
    assert datasets.read(some, episodes=[1]).episode_numbers.tolist() == [7]
    assert_same(everything(train)[:6], steps_of(episodes[4:])[:6])
    assert len(datasets.read(train, episodes=None)) == 8
    assert len(rb.ReplayBuffer.from_dataset(train, episodes=[0])) == len(episodes[4].reward)
    with pytest.raises(ValueError, match="its 8 episodes, from 0 to 7, got 8"):
        datasets.read(train, episodes=[8])


def test_positions_in_a_recording_stay_chosen_under_more_options(tmp_path):
    train = datasets.read(recording(tmp_path / "set", lengths=(4, 3, 5, 6)), episodes=[1, 2, 3])
    some = datasets.read(datasets.read(train, episodes=[0, 2]), last_row="drop")
    assert (some.episode_numbers.tolist(), some.lengths.tolist()) == ([1, 3], [2, 5])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"time_limit": 2}, [[4, 5], [6, 7], [8, 9], [10]]),
        ({"terminals": "ignore"}, [[4, 5, 6, 7, 8, 9, 10]]),
    ],
)
def test_an_option_that_moves_the_ends_brings_no_held_out_row_back(options, expected):
    arrays = counting(range(14), terminals=[3, 7, 10, 13], next_observations=range(1, 15))
    again = datasets.read(datasets.read(arrays, episodes=[1, 2]), **options)
    assert [episode.obs.tolist() for episode in again] == expected


def test_an_option_that_changes_the_rows_of_chosen_episodes_is_refused(tmp_path):
    train = datasets.read(files.robomimic(tmp_path / "set", play()), episodes=[1])
    with pytest.raises(ValueError, match="has other rows under these options"):
        datasets.read(train, split="valid")


def test_omit_and_keys_add_to_a_datasets_own():
    log = {name: np.arange(4.0) + n for n, name in enumerate(["x", "u", "r", "a", "b", "c"])}
    first = datasets.read(log, keys={"obs": "x", "action": "u", "reward": None}, omit=["extras/a"])
    again = datasets.read(first, keys={"reward": "r"}, omit=["extras/b"])
    assert (list(again[0].extras), again[0].reward.tolist()) == (["c"], [2, 3, 4])


def run(obs, rewards):
    buffer = rb.ReplayBuffer(8)
    for before, after, reward in zip(obs, obs[1:], rewards, strict=False):
        buffer.add(rb.Step(np.float32(before), 0, reward, np.float32(after), False))
    return buffer


@pytest.mark.parametrize("listed", [list, tuple])
def test_no_sum_runs_from_one_joined_buffer_into_the_next(listed):
    buffer = rb.ReplayBuffer.from_dataset(listed([run([7, 0], [1]), run([0, 3], [50])]))
    assert buffer.get(buffer.ids(), gamma=1.0, n_step=3).reward.tolist() == [1, 50]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_devices_buffers_are_joined_too(framework):
    made = pytest.importorskip(f"replaybank.{framework}").ReplayBuffer.from_dataset(
        [run([7, 0], [1]), run([0, 3], [50])]
    )
    assert datasets.read([made, made]).returns.tolist() == [1, 50, 1, 50]


def test_sources_of_different_formats_join_each_with_its_own_reading(tmp_path):
    one, two, three = play([3, 4]), play([2, 5, 3], seed=1), play([4, 4], seed=2)
    sources = [
        files.d4rl(tmp_path / "a", one, final=False),
        datasets.read(files.minari(tmp_path / "b", two), episodes=[1, 2]),
        files.d4rl_arrays(three),
    ]
    expected = files.join([steps_of(one, final=False), steps_of(two[1:]), steps_of(three)])
    joined = datasets.read(sources, extras=False)
    assert_same(everything(joined), expected)
    assert_same(files.join([joined[n] for n in range(6)]), expected)
    assert_same(everything(datasets.read([joined, joined])), files.join([expected] * 2))
    assert_same(everything(datasets.read(joined, episodes=[3, 4])), steps_of([two[2], three[0]]))
    assert_same(everything(datasets.read(sources, extras=False, episodes=[2])), steps_of([two[1]]))
    assert_same(rb.ReplayBuffer.from_dataset(sources, extras=False).contents(), expected)
    datasets.write_d4rl(joined, tmp_path / "out.h5")
    assert_same(everything(datasets.read(tmp_path / "out.h5")), expected)
    assert not datasets.read(joined, terminals="truncate").terminated.any()


def test_a_list_of_episodes_is_a_dataset():
    episodes = play()
    dataset = datasets.read(files.d4rl_arrays(episodes))
    long = [episode for episode in dataset if len(episode.reward) > 3][::-1]
    expected = steps_of([episode for episode in episodes if len(episode.reward) > 3][::-1])
    assert_same(rb.ReplayBuffer.from_dataset(long).contents(), expected)
    assert_same(everything(datasets.read([*long, dataset])), files.join([expected, steps_of(episodes)]))


def test_an_episode_made_by_hand_needs_no_flag_at_its_end():
    x = np.float32([0, 1, 2, 3])
    dataset = datasets.read([rb.Step(x[:-1], x[:-1], [1.0, 1.0, 1.0], x[1:], False)] * 2)
    assert (dataset.lengths.tolist(), everything(dataset).truncated.tolist()) == ([3, 3], [0, 0, 1] * 2)
    with pytest.raises(ValueError, match="got a single step"):
        datasets.read([rb.Step(x, x, 1.0, x, False)])


def test_tasks_are_renumbered_so_that_each_step_keeps_its_text(tmp_path):
    sources = [
        recording(tmp_path / "a", {0: "pick", 1: "place"}),
        recording(tmp_path / "b", {0: "wipe", 1: "pick"}),
        recording(tmp_path / "c", {1: "pour"}),
    ]
    joined = datasets.read(sources)
    texts = ["pick", "place", "pick", "wipe", "pick", "wipe", None, "pour", None]
    assert (task_texts(joined), joined.fps) == (texts, 10)
    assert sorted(joined.tasks.values()) == ["pick", "place", "pour", "wipe"]
    held_out = datasets.read(joined, episodes=[3, 7], last_row="drop")
    assert (task_texts(held_out), held_out.tasks) == (["wipe", "pour"], joined.tasks)
    assert task_texts(datasets.read(rb.ReplayBuffer.from_dataset(sources))) == texts


def test_floats_of_two_widths_join_without_loss():
    wide = counting([0, 0], [1]) | {"observations": np.array([0.1, 0.2])}
    assert everything(datasets.read([counting([1, 2], [1]), wide])).obs.tolist() == [1, 2, 0.1, 0.2]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            {"observations": np.zeros((2, 3), np.float32)},
            r"'obs' to be float32\[\] as in source 0.*float32\[3\]",
        ),
        ({"actions": np.zeros(2, np.float32)}, r"'action' to be int\d+\[\] as in source 0.*float32\[\]"),
        ({"observations": {"x": np.zeros(2)}}, "only one has 'obs', 'obs/x'"),
    ],
)
def test_sources_of_different_layouts_are_refused(changed, message):
    with pytest.raises(ValueError, match=f"^source 1 .*{message}"):
        datasets.read([counting([1, 2], [1]), counting([1, 2], [1]) | changed])


def test_the_refusal_of_different_extras_names_an_option_that_works():
    sources = [counting([1, 2], [1], a=[1, 2], b=[3, 4]), counting([1, 2], [1], a=[5, 6])]
    with pytest.raises(ValueError, match=r"only one has 'extras/b'. Read with extras=\['a'\]"):
        datasets.read(sources)
    assert everything(datasets.read(sources, extras=["a"])).extras["a"].tolist() == [1, 2, 5, 6]


def test_different_frame_rates_and_an_empty_list_are_refused(tmp_path):
    robots.edit_info(fast := recording(tmp_path / "b"), fps=50)
    with pytest.raises(ValueError, match=r"expected 10 frames a second as in source 0.*got 50"):
        datasets.read([recording(tmp_path / "a"), fast])
    with pytest.raises(ValueError, match="empty list"):
        datasets.read([])


@pytest.mark.parametrize("as_episodes", [False, True])
def test_doubt_about_one_sources_ends_is_doubt_in_the_join(tmp_path, as_episodes):
    def rewarded(columns):
        return columns | {"next.reward": np.float32(columns["frame_index"] + 1)}

    doubtful = datasets.read(recording(tmp_path / "a", edit=rewarded))
    sources = [datasets.read(doubtful, last_row="drop"), *(doubtful if as_episodes else [doubtful])]
    with pytest.raises(ValueError, match="last_row="):
        rb.ReplayBuffer.from_dataset(sources).sample(1, gamma=0.9)
    rb.ReplayBuffer.from_dataset(sources, episodes=[0, 1]).sample(1, gamma=0.9)
    settled = rb.ReplayBuffer.from_dataset([sources[0], datasets.read(sources[1:], last_row="terminate")])
    assert settled.contents().terminated.sum() == 3
    settled.sample(1, gamma=0.9)


def test_the_report_of_a_join_names_the_source_and_spares_the_others():
    limited, sound = counting(range(9), [2, 5, 8]), counting(range(10, 17), [6])
    sound["rewards"][4] = np.nan
    found = {finding.kind: finding for finding in datasets.read([limited, sound]).report()}
    assert (found["nonfinite"].part, found["nonfinite"].row) == ("source 1 (arrays)", 4)
    assert "source 0" in found["time_limit_terminals"].message and not found["time_limit_terminals"].options

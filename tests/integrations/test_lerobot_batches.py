"""`integrations.lerobot.Batches` on known episodes. tests/lerobot compares it with LeRobot's own loader."""

import itertools
import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.dataset_files import join
from support.robot_files import FPS, SIZE, TASKS, TOP, demos, edit_info, encoded, lerobot, same_frames
from torch.utils.data import DataLoader

from replaybank import datasets
from replaybank.integrations.lerobot import Batches

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")

EPISODES = demos((4, 1, 6, 3))
ROWS = join(EPISODES)
STARTS = np.repeat([0, 4, 5, 11], [4, 1, 6, 3])
LASTS = np.repeat([3, 4, 10, 13], [4, 1, 6, 3])
INDICES = {"timestamp", "frame_index", "index", "episode_index", "task_index"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lerobot(tmp_path_factory.mktemp("robot"), EPISODES)


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def as_bytes(frames):
    return (frames * 255).round().byte().movedim(-3, -1).numpy()


@pytest.mark.parametrize(("version", "camera"), [(3, "video"), (2, "image")])
def test_an_epoch_has_each_row_with_its_neighbours_padding_and_task(tmp_path, version, camera):
    steps = {TOP: [-1, 0], "action": [0, 1, 3]}
    seconds = {key: [step / FPS for step in each] for key, each in steps.items()}
    batches = list(Batches(lerobot(tmp_path, EPISODES, version, camera), 4, seconds))
    assert sorted(itertools.chain(*indices(batches))) == list(range(14))
    for batch in batches:
        assert batch.keys() == {
            *INDICES,
            *steps,
            "observation.state",
            "task",
            "action_is_pad",
            f"{TOP}_is_pad",
        }
        rows = batch["index"].numpy()
        wanted = {key: rows[:, None] + each for key, each in steps.items()}
        read = {key: np.clip(each, STARTS[rows, None], LASTS[rows, None]) for key, each in wanted.items()}
        assert all(batch[f"{key}_is_pad"].tolist() == (wanted[key] != read[key]).tolist() for key in steps)
        assert np.array_equal(batch["action"], ROWS.action[read["action"]])
        assert np.array_equal(batch["observation.state"], ROWS.state[rows])
        assert batch[TOP].dtype == torch.float32 and batch[TOP].is_contiguous()
        same_frames(as_bytes(batch[TOP]), ROWS.frames[read[TOP]])
        assert batch["task"] == [TASKS[number % 2] for number in batch["episode_index"]]


def test_columns_keep_their_names_and_values_in_the_dtypes_that_policies_take(tmp_path):
    def edit(columns):
        rows, state, action = columns["frame_index"], columns.pop("observation.state"), columns.pop("action")
        more = {"next.reward": rows / 2, "next.truncated": rows == 1, "grip": np.int16(rows)}
        return columns | more | {"state": state, "actions": action}

    (batch,) = Batches(lerobot(tmp_path, EPISODES, camera=None, edit=edit), 14, {"actions": [0, 0.1]})
    assert batch.keys() - INDICES == {
        *("state", "actions", "actions_is_pad", "next.reward", "next.truncated", "grip", "task")
    }
    rows = batch["frame_index"]
    for key, expected in (("next.reward", rows / 2), ("next.truncated", rows == 1), ("grip", rows)):
        torch.testing.assert_close(batch[key], expected)
    assert torch.equal(batch["actions_is_pad"][:, 1], batch["index"] == torch.tensor(LASTS)[batch["index"]])


def test_depths_and_their_statistics_are_in_millimetres(tmp_path):
    def edit(columns):
        image = {"bytes": encoded(np.full(SIZE, 0.5, np.float32), "TIFF"), "path": "depth.tiff"}
        return columns | {"observation.depth": [image] * len(columns["index"])}

    folder = lerobot(tmp_path, EPISODES, camera=None, edit=edit)
    depth = {"dtype": "image", "shape": [*SIZE, 1], "info": {"is_depth_map": True, "depth_unit": "m"}}
    features = json.loads((folder / "meta/info.json").read_text())["features"]
    edit_info(folder, features=features | {"observation.depth": depth})
    (batch,) = batches = Batches(folder, 14, image_transforms=torch.zeros_like)
    torch.testing.assert_close(batch["observation.depth"], torch.full((14, 1, *SIZE), 500.0))
    stats = batches.stats["observation.depth"]
    assert (stats["mean"].tolist(), stats["count"].tolist()) == ([[[500]]], [14])
    other = shutil.copytree(folder, tmp_path / "other")
    edit_info(other, features=features | {"observation.depth": depth | {"names": None}})
    (batch,) = Batches([folder, other], 28, rename={"obs/depth": "obs/range"})
    torch.testing.assert_close(batch["observation.range"], torch.full((28, 1, *SIZE), 500.0))


def test_a_policys_config_gives_the_offsets_and_the_frames_to_drop(folder):
    config = SimpleNamespace(
        observation_delta_indices=[-1, 0],
        image_observation_delta_indices=[0],
        action_delta_indices=range(3),
        reward_delta_indices=None,
        drop_n_last_frames=2,
    )
    (batch,) = Batches(folder, 14, config=config, return_uint8=True)
    assert sorted(batch["index"].tolist()) == [0, 1, 5, 6, 7, 8, 11] and not batch["action_is_pad"].any()
    assert (batch["observation.state"].shape[1], batch["action"].shape[1]) == (2, 3)
    assert batch[f"{TOP}_is_pad"].shape == (7, 1)
    same_frames(batch[TOP].movedim(1, -1).numpy(), ROWS.frames[batch["index"]])

    config.drop_n_first_frames = 1
    assert sorted(*indices(Batches(folder, 14, config=config))) == [1, 6, 7, 8]
    config.image_observation_delta_indices = [-1, 0]
    with pytest.raises(ValueError, match=r"history of 2 frames.*rename="):
        Batches(folder, 14, config=config, rename={"obs/images.top": "obs/top"})


def test_stats_and_meta_are_those_of_what_is_read(folder):
    chosen = datasets.read(folder, episodes=[0, 2])
    batches = Batches(chosen, 4, image_size=(16, 24), rename={"obs/images.top": "obs/images.head"})
    actions, head = np.concatenate([EPISODES[0].action, EPISODES[2].action]), "observation.images.head"
    np.testing.assert_allclose(batches.stats["action"]["std"], actions.std(0, dtype=float))
    np.testing.assert_allclose(
        batches.stats["action"]["q99"], np.quantile(actions.astype(float), 0.99, axis=0)
    )
    np.testing.assert_allclose(batches.stats[head]["mean"][2], [[220 / 255]], atol=0.03)
    assert (batches.meta.fps, batches.meta.camera_keys) == (FPS, [head])
    assert batches.meta.features[head]["shape"] == (16, 24, 3)
    assert next(iter(batches))[head].shape == (4, 3, 16, 24)


def test_stats_and_meta_follow_a_transform(folder):
    def change(step):
        return step._replace(action=10 * step.action[..., :1], extras=step.extras | {"wide": step.action})

    (batch,) = batches = Batches(folder, 14, transform=change)
    assert np.array_equal(batch["action"], 10 * ROWS.action[batch["index"], :1])
    assert np.array_equal(batch["wide"], ROWS.action[batch["index"]])
    assert batches.stats["action"]["max"].tolist() == [(10 * ROWS.action[:, 0]).max()]
    assert batches.meta.features["action"]["shape"] == (1,)
    np.testing.assert_allclose(batches.stats[TOP]["mean"][2], [[220 / 255]], atol=0.03)


@pytest.mark.parametrize("extras", [True, ["index"]])
def test_a_column_that_is_given_a_role_keeps_its_own_name(tmp_path, extras):
    def edit(columns):
        return columns | {"action.grip": columns["index"] * 2, "observation.force": columns["index"] * 3}

    keys = {"action": "action.grip", "obs": "force"}
    (batch,) = Batches(lerobot(tmp_path, EPISODES, camera=None, edit=edit), 14, keys=keys, extras=extras)
    rows = batch["index"]
    assert torch.equal(batch["action.grip"], rows * 2) and torch.equal(batch["observation.force"], rows * 3)
    if extras is True:
        assert np.array_equal(batch["action"], ROWS.action[rows])
        assert np.array_equal(batch["observation.state"], ROWS.state[rows])


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [((4, 16, 16), np.uint8, (0, 2, 3)), ((16, 16, 3), np.float32, (0, 1, 2)), ((16, 16), np.uint8, None)],
)
def test_stats_normalise_a_column_that_is_shaped_like_frames(tmp_path, shape, dtype, axes):
    touch = np.random.default_rng(0).integers(0, 200, (9, *shape)).astype(dtype)
    arrays = {"obs": {"touch": touch}, "action": np.zeros(9)}
    folder = datasets.write_lerobot(arrays, tmp_path / "set", fps=FPS, format="flat", last_row="keep")
    (batch,) = batches = Batches(folder, 9)
    centred = batch["observation.touch"].numpy() - batches.stats["observation.touch"]["mean"]
    assert centred.shape == touch.shape
    np.testing.assert_allclose(centred.mean(axes), 0, atol=1e-9)


def test_each_row_is_transformed_by_itself(folder):
    (batch,) = Batches(folder, 14, image_transforms=lambda frame: frame[:, :2, :2] * 0 + torch.rand(()))
    assert batch[TOP].shape == (14, 3, 2, 2) and len(batch[TOP].unique()) == 14


def test_it_resumes_after_the_last_batch_taken_though_it_reads_ahead(folder):
    source, resumed = Batches(folder, 3), Batches(folder, 3)
    running = iter(source)
    next(running), next(running)
    resumed.load_state_dict(source.state_dict())
    assert [indices(resumed), indices(resumed)] == [indices(running), indices(source)]


def test_workers_and_copies_give_the_same_batches(folder):
    expected = list(Batches(folder, 4, seed=1))
    loader = DataLoader(Batches(folder, 4, seed=1), None, num_workers=2, multiprocessing_context="fork")
    for batches in (pickle.loads(pickle.dumps(loader.dataset)), loader):
        for got, batch in zip(batches, expected, strict=True):
            assert torch.equal(got[TOP], batch[TOP]) and got["task"] == batch["task"]


def test_batches_of_a_dataset_can_be_sent_to_another_process(folder):
    batches = Batches(datasets.read(folder).select([0, 2]), 4, seed=1)
    copy = pickle.loads(pickle.dumps(batches))
    assert indices(copy) == indices(batches) and copy.meta.fps == FPS
    np.testing.assert_equal(copy.stats, batches.stats)


def test_ranks_share_the_rows_and_one_that_runs_out_gets_a_real_one(folder):
    ranks = [list(Batches(folder, 1, margin=(1, 0), rank=rank, world_size=4)) for rank in range(4)]
    assert list(map(len, ranks)) == [3] * 4
    assert set(np.ravel(list(map(indices, ranks)))) == set(range(14)) - set(STARTS)
    last = ranks[3][-1]
    same_frames(as_bytes(last[TOP]), ROWS.frames[last["index"].numpy()])


def test_seconds_go_to_the_nearest_frame_and_lossless_frames_are_exact(tmp_path):
    (batch,) = Batches(lerobot(tmp_path, EPISODES, camera="image"), 14, {"index": [0, 0.09999, -0.10001]})
    rows = batch["index"][:, 0].numpy()
    assert np.array_equal(
        batch["index"], np.clip(rows[:, None] + [0, 1, -1], STARTS[rows, None], LASTS[rows, None])
    )
    assert torch.equal(batch[TOP], torch.tensor(ROWS.frames[rows]).movedim(-1, 1) / 255)


def test_a_video_that_is_gone_is_named_by_the_batch_that_needs_it(tmp_path):
    batches = Batches(lerobot(tmp_path, EPISODES), 14)
    next(tmp_path.glob("videos/**/file-001.mp4")).unlink()
    with pytest.raises(ValueError, match=r"episode 3.*file-001\.mp4"):
        list(batches)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"delta_timestamps": {"actions": [0]}}, ValueError, "keys among .*'action'.*got 'actions'"),
        ({"delta_timestamps": {"action": [0, 0.15]}}, ValueError, "multiples of 1/10 s.*got 0.15"),
        ({"delta_timestamps": {"action": 0}}, TypeError, "a list of seconds"),
        ({"delta_timestamps": {"action": [np.nan]}}, TypeError, "a list of seconds"),
        ({"delta_timestamps": [0]}, TypeError, "expected a dict"),
        ({"config": "act"}, TypeError, "a policy's config"),
        ({"margin": (3, 3)}, ValueError, "the longest episode has 6"),
        ({"image_transforms": []}, TypeError, "expected a function"),
        ({"num_workers": 2}, TypeError, "num_workers"),
    ],
)
def test_bad_options_are_refused(folder, options, error, message):
    with pytest.raises(error, match=message):
        Batches(folder, 4, **options)


def test_frames_that_are_columns_of_numbers_need_no_option(tmp_path):
    grey = ROWS.frames[..., 0]
    source = {"observations": grey, "actions": ROWS.action, "terminals": np.arange(14) == 13}
    datasets.write_lerobot(source, tmp_path / "set", fps=FPS, tasks="look")
    (batch,) = Batches(tmp_path / "set", 14)
    (frames,) = (value for key, value in batch.items() if key.startswith("observation."))
    assert np.array_equal(frames, grey[batch["index"]])

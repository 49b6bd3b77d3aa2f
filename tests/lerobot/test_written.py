"""LeRobot's own loader and tools on what `write_lerobot` writes."""

import numpy as np
import pytest
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import replaybank as rb
from replaybank import datasets
from replaybank.datasets.export import lerobot_files

LENGTHS, TASKS = [9, 1, 14, 6], ["push", "lift", "push", "dréh"]
EPISODES = np.repeat(np.arange(4), LENGTHS)
NUMBERS = np.arange(30) + EPISODES
"""Each step's observation. They count up through all episodes, final ones included."""


def colour(number):
    return np.uint8([30 + number % 8 * 27, 30 + number // 8 * 27, 220])


def observed(number):
    cameras = {"top": np.tile(colour(number), (64, 96, 1)), "small": np.tile(colour(number), (17, 24, 1))}
    return {"state": np.float32([number, -number]), "images": cameras}


def written(folder, fps=10, extras=lambda number: None):
    """Even episodes terminate, and odd ones are truncated."""
    buffer = rb.ReplayBuffer(30)
    for row, (number, episode) in enumerate(zip(NUMBERS, EPISODES, strict=True)):
        last = row + 1 in np.cumsum(LENGTHS)
        flags = last and episode % 2 == 0, last and episode % 2 == 1
        action, reward = np.float32([number / 2, 1]), np.float32(row)
        buffer.add(rb.Step(observed(number), action, reward, observed(number + 1), *flags, extras(number)))
    return datasets.write_lerobot(buffer, folder, fps=fps, tasks=TASKS)


def check_frames(item, number):
    for camera in ("top", "small"):
        pixels = item[f"observation.images.{camera}"].numpy().reshape(3, -1).T * 255
        np.testing.assert_allclose(pixels, np.broadcast_to(colour(number), pixels.shape), atol=8)


@pytest.mark.parametrize(
    ("fps", "backend"), [(10, "torchcodec"), (29.97, "torchcodec"), (500, "torchcodec"), (10, "pyav")]
)
def test_its_loader_gives_every_step(tmp_path, monkeypatch, fps, backend):
    monkeypatch.setattr(lerobot_files, "_MOST_SECONDS", 11.5 / fps)
    folder = written(tmp_path / "set", fps, lambda number: {"depth": np.full((16, 16, 1), number, np.uint16)})
    loaded = LeRobotDataset(
        "test/set", folder, delta_timestamps={"action": [0, 1 / fps]}, video_backend=backend
    )
    assert (len(loaded), loaded.num_episodes, len(list(folder.rglob("*.mp4")))) == (30, 4, 6)
    for row, (number, episode) in enumerate(zip(NUMBERS, EPISODES, strict=True)):
        item, last = loaded[row], row + 1 in np.cumsum(LENGTHS)
        check_frames(item, number)
        assert item["observation.state"].tolist() == [number, -number]
        assert item["action"][:, 0].tolist() == [number / 2, (number + (not last)) / 2]
        assert item["action_is_pad"].tolist() == [False, last]
        assert item["depth"].shape == (16, 16, 1) and (item["depth"] == number).all()
        assert (item["next.reward"], item["task"], item["next.done"]) == (row, TASKS[episode], last)
        assert (item["next.terminated"], item["next.truncated"]) == (row in (8, 23), row in (9, 29))
    stats = loaded.meta.stats
    assert stats["action"]["q99"].tolist() == [np.quantile(NUMBERS / 2, 0.99), 1]
    colours = np.mean([colour(number) for number in NUMBERS], axis=0).reshape(3, 1, 1) / 255
    np.testing.assert_allclose(stats["observation.images.top"]["mean"], colours, atol=0.02, strict=True)


def test_its_tools_delete_and_merge_episodes(tmp_path):
    loaded = LeRobotDataset("test/set", written(tmp_path / "set"))
    fewer = delete_episodes(loaded, [0], output_dir=tmp_path / "fewer", repo_id="test/fewer")
    assert fewer.meta.stats["observation.state"]["mean"][0] == pytest.approx(NUMBERS[9:].mean())
    merged = merge_datasets([loaded, fewer], "test/merged", output_dir=tmp_path / "merged")
    numbers = [*NUMBERS, *NUMBERS[9:]]
    ours = np.concatenate(
        [episode.obs["images.top"][:, 0, 0] for episode in datasets.read(tmp_path / "merged")]
    )
    np.testing.assert_allclose(ours.astype(int), [colour(number) for number in numbers], atol=8)
    for row, number in enumerate(numbers):
        check_frames(merged[row], number)

"""`Batches` against LeRobot's own loader, and under its policies. `LEROBOT_FOLDER` adds a dataset of your own."""

import itertools
import os

import numpy as np
import pytest
import torch
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.factory import make_policy, make_policy_config, make_pre_post_processors
from torch.utils.data import default_collate

import replaybank as rb
from replaybank import datasets
from replaybank.integrations.lerobot import Batches

MOST_BATCHES = 60
SMALL = {
    "act": {"dim_model": 64, "dim_feedforward": 128, "n_encoder_layers": 1, "n_vae_encoder_layers": 1},
    "diffusion": {"down_dims": (32, 64)},
}


@pytest.fixture(scope="module", params=["made", "given"])
def folder(request, tmp_path_factory):
    if request.param == "given":
        return os.environ.get("LEROBOT_FOLDER") or pytest.skip("LEROBOT_FOLDER is not set.")
    ramp = np.linspace(0, 127, 64 * 64 * 3).reshape(64, 64, 3)
    seen = [
        {"state": np.float32([np.sin(t / 9), np.cos(t / 9)]), "images": {"top": np.uint8(ramp + t)}}
        for t in range(91)
    ]
    buffer = rb.ReplayBuffer(90)
    for t in range(90):
        buffer.add(rb.Step(seen[t], 3 * seen[t + 1]["state"], t / 4, seen[t + 1], t == 29, t in (49, 89)))
    return datasets.write_lerobot(
        buffer, tmp_path_factory.mktemp("made") / "set", fps=10, tasks=["a", "b", "c"]
    )


def config_of(name):
    return make_policy_config(name, device="cpu", pretrained_backbone_weights=None, **SMALL[name])


def check_equal(batches, theirs):
    for batch in itertools.islice(batches, MOST_BATCHES):
        rows = [(theirs.absolute_to_relative_idx or range(len(theirs)))[i] for i in batch["index"].tolist()]
        expected = default_collate([theirs[row] for row in rows])
        assert batch.pop("task") == expected.pop("task")
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


@pytest.mark.parametrize("policy", SMALL)
def test_batches_equal_those_of_its_loader_for_a_policy(folder, policy):
    config = config_of(policy)
    seconds = resolve_delta_timestamps(config, LeRobotDataset("local/set", folder).meta)
    theirs = LeRobotDataset("local/set", folder, delta_timestamps=seconds)
    check_equal(Batches(folder, 32, config=config, seed=0), theirs)


def test_batches_equal_those_of_its_loader_for_some_episodes_in_bytes(folder):
    meta = LeRobotDataset("local/set", folder).meta
    seconds = {key: [-1 / meta.fps] for key in meta.camera_keys} | {"action": [0, 3 / meta.fps]}
    options = {"delta_timestamps": seconds, "episodes": [1], "return_uint8": True}
    theirs, ours = LeRobotDataset("local/set", folder, **options), Batches(folder, 32, seed=0, **options)
    assert len(ours.buffer) == len(theirs)
    check_equal(ours, theirs)


def test_stats_have_the_names_and_shapes_of_its_own(folder):
    ours, theirs = Batches(folder, 1).stats, LeRobotDataset("local/set", folder).meta.stats
    for key, entry in theirs.items():
        assert {name: ours[key][name].shape for name in entry} == {
            name: each.shape for name, each in entry.items()
        }
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(ours["action"][name], theirs["action"][name], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", SMALL)
def test_its_policy_learns_from_them(folder, name):
    torch.manual_seed(0)
    config = config_of(name)
    batches = Batches(folder, 8, config=config, image_size=(64, 64), seed=0)
    policy = make_policy(config, ds_meta=batches.meta).train()
    preprocess, _ = make_pre_post_processors(config, dataset_stats=batches.stats)
    optimizer, losses = torch.optim.Adam(policy.parameters(), 1e-3), []
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(batches)), 40):
        loss, _ = policy(preprocess(batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    first, last = np.mean(losses[:10]), np.mean(losses[-10:])
    print(f"{name}: the loss went from {first:.3f} to {last:.3f}")
    assert last < 0.9 * first

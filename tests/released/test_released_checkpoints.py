"""Checkpoints that each release wrote."""

import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from released.checks import check_whole, saved_ids
from released.recipes import BEFORE_0_3, KEPT, RECIPES, RELEASES, SHARDS, SINCE_0_2
from support import assert_same
from support.checkpoints import load

import replaybank as rb
from replaybank import checkpoint

STACKS = "steps-stacks-prioritized"


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    ("release", "writer"),
    [("0.1.0", "host"), ("0.1.0", "jax"), *product(SINCE_0_2, ["host", "torch"])],
)
def test_a_released_checkpoint_opens_whole_and_goes_on(release, runtime, writer, name):
    recipe, path = RECIPES[name], KEPT / release / writer / name
    checkpoint.verify(path)
    buffer = load(runtime, path, example=recipe.source().example, cut=False)
    if writer != "host" and runtime.is_host and recipe.evicts(release):
        assert len(buffer) < buffer.capacity, "the recipe should have evicted steps"
    # On a device, a host's checkpoint of version 1 or 2 gets only as much room for first observations as it needs.
    evicts = recipe.kind == "ReplayBuffer" and recipe.text != "" and release in BEFORE_0_3
    evicts &= not runtime.is_host if writer == "host" else recipe.episode_length is None
    views = not runtime.is_jax or name == STACKS
    if writer == "host":
        assert len(buffer) == len(recipe.model()[0])
    check_whole(buffer, recipe, saved_ids(release, writer, name), evicts=evicts, views=views)


@pytest.mark.parametrize("release", SINCE_0_2)
def test_a_released_compressed_checkpoint_opens_whole_and_goes_on(release, runtime):
    recipe, path = RECIPES[STACKS], KEPT / release / "host/compressed"
    checkpoint.verify(path)
    buffer = load(runtime, path, example=recipe.source().example)
    assert len(buffer) == len(recipe.model()[0])
    evicts = not runtime.is_host and release in BEFORE_0_3
    check_whole(buffer, recipe, saved_ids(release, "host", STACKS), evicts=evicts, views=False)


def test_a_released_checkpoint_opens_without_an_example(release):
    contents = rb.load(KEPT / release / "host/items").contents()
    expected = RECIPES["items"].model()[0].contents()
    assert contents["memory"]._fields == ("hidden", "cell")
    assert_same((*contents["memory"], contents["odd"]), (*expected["memory"], expected["odd"]))


@pytest.mark.parametrize("writer", ["host", "jax"])
def test_a_resumed_run_saves_over_its_released_checkpoint(release, writer, tmp_path):
    name = STACKS
    path = shutil.copytree(KEPT / release / writer / name, tmp_path / name)
    rb.load(path).save(path)
    check_whole(rb.load(path, folder=tmp_path / "mapped"), RECIPES[name], saved_ids(release, writer, name))


def test_each_shard_of_a_released_sharded_save_opens_alone(release):
    from replaybank.jax import sharding

    for folder, recipe in zip(sharding.folders(KEPT / release / "sharded"), SHARDS, strict=True):
        check_whole(rb.load(folder), recipe)


def check_on_two_devices(release):
    import jax
    from support.adapter import OnJax

    from replaybank.jax import sharding

    buffer, state = sharding.load(KEPT / release / "sharded", jax.sharding.Mesh(jax.devices(), ("device",)))
    for number, recipe in enumerate(SHARDS):
        shard = jax.tree.map(lambda leaf, number=number: jax.numpy.array(jax.device_get(leaf)[number]), state)
        check_whole(OnJax(buffer, shard), recipe, views=False)


def test_a_released_sharded_save_opens_on_two_jax_devices():
    search = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(search)}
    result = subprocess.run(
        [sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    for kept in RELEASES:
        check_on_two_devices(kept)

"""JAX states of each release, as Orbax and Flax saved them."""

from dataclasses import replace

import jax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from released.checks import check_whole, saved_ids, unpickle
from released.device_recipes import ROOMS, check_opened, notes
from released.recipes import KEPT, MIXTURE, RECIPES, SHARDS, SINCE_0_2
from support import JAX, Steps, assert_same
from support.adapter import OnJax

import replaybank.jax as rbx


def restore(release, name, target):
    """The manual's call, with the changelog's migration around it for 0.1.0."""
    path = KEPT / release / "orbax" / name
    with ocp.StandardCheckpointer() as checkpointer:
        if release == "0.1.0":
            return rbx.restore_from_0_1(lambda tree: checkpointer.restore(path, tree), target)
        return checkpointer.restore(path, target)


def buffer_of(release, recipe):
    """As the changelog says: the default that `episode_length` had until 0.2.0 is spelled out."""
    options = recipe.arguments("jax")
    if recipe.evicts(release):
        options["episode_length"] = 16 * options.get("frame_stack", 1)
    return getattr(rbx, recipe.kind)(**options)


@pytest.mark.parametrize("name", RECIPES)
def test_an_orbax_state_of_0_1_opens_whole_and_goes_on(name):
    recipe = RECIPES[name]
    buffer = buffer_of("0.1.0", recipe)
    state = restore("0.1.0", name, buffer.init(recipe.source().example))
    check_whole(
        OnJax(buffer, state), recipe, saved_ids("0.1.0", "jax", name), evicts=recipe.episode_length is None
    )


@pytest.mark.parametrize("name", ROOMS)
@pytest.mark.parametrize("release", SINCE_0_2)
def test_orbax_flax_and_pickle_open_a_released_state_whole_whatever_its_room(release, name):
    recipe = ROOMS[name]
    if name.startswith("dataset"):
        recipe = replace(recipe, episode_length=notes(release, JAX, name)["episode_length"])
    buffer = buffer_of(release, recipe)
    target = buffer.init(recipe.source().example)
    by_orbax = restore(release, name, target)
    by_flax = serialization.from_bytes(target, (KEPT / release / f"flax/{name}.msgpack").read_bytes())
    assert_same(*(jax.tree.leaves(jax.device_get(state)) for state in (by_flax, by_orbax)))
    check_opened(release, JAX, name, OnJax(buffer, by_orbax), views=False)

    buffer, state = unpickle(release, f"jax-{name}.5")
    assert jax.tree.structure(state) == jax.tree.structure(buffer.init(recipe.source().example))
    check_opened(release, JAX, name, OnJax(buffer, jax.device_put(state)), views=False)


def test_a_released_training_state_opens_with_its_mixture_and_its_vmapped_buffers(release):
    example, buffer = Steps().example, buffer_of(release, SHARDS[0])
    mixture = rbx.Mixture([buffer_of(release, RECIPES[name]) for name in MIXTURE], list(MIXTURE.values()))
    seeds = jax.vmap(lambda _: buffer.init(example))(jax.numpy.arange(len(SHARDS)))
    state = restore(
        release, "training", {"weights": jax.numpy.zeros(3), "mixture": mixture.init(example), "seeds": seeds}
    )

    assert state["weights"].tolist() == [0, 1, 2]
    for name, member in zip(MIXTURE, state["mixture"], strict=True):
        check_whole(OnJax(buffer_of(release, RECIPES[name]), member), RECIPES[name], views=False)
    for number, recipe in enumerate(SHARDS):
        seed = jax.tree.map(lambda leaf, number=number: leaf[number], state["seeds"])
        check_whole(OnJax(buffer, seed), recipe, views=False)

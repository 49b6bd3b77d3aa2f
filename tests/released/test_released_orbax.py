"""JAX states of release 0.1.0, as Orbax saved them."""

import jax
import orbax.checkpoint as ocp
import pytest
from released.checks import check_whole, saved_ids
from released.recipes import KEPT, MIXTURE, RECIPES, SHARDS
from support import Steps
from support.adapter import OnJax

import replaybank.jax as rbx


def restore(name, target):
    """The manual's migration, around the call that 0.1.0's manual gave."""
    with ocp.StandardCheckpointer() as checkpointer:
        return rbx.restore_from_0_1(lambda tree: checkpointer.restore(KEPT / "orbax" / name, tree), target)


def buffer_of(recipe):
    return getattr(rbx, recipe.kind)(**recipe.arguments("jax"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_released_orbax_state_opens_whole_and_goes_on(name):
    recipe = RECIPES[name]
    buffer = buffer_of(recipe)
    state = restore(name, buffer.init(recipe.source().example))
    check_whole(OnJax(buffer, state), recipe, saved_ids("jax", name), evicts=recipe.episode_length is None)


def test_a_released_training_state_opens_with_its_mixture_and_its_vmapped_buffers():
    example, buffer = Steps().example, buffer_of(SHARDS[0])
    mixture = rbx.Mixture([buffer_of(RECIPES[name]) for name in MIXTURE], list(MIXTURE.values()))
    seeds = jax.vmap(lambda _: buffer.init(example))(jax.numpy.arange(len(SHARDS)))
    state = restore(
        "training", {"weights": jax.numpy.zeros(3), "mixture": mixture.init(example), "seeds": seeds}
    )

    assert state["weights"].tolist() == [0, 1, 2]
    for name, member in zip(MIXTURE, state["mixture"], strict=True):
        check_whole(OnJax(buffer_of(RECIPES[name]), member), RECIPES[name], views=False)
    for number, recipe in enumerate(SHARDS):
        seed = jax.tree.map(lambda leaf, number=number: leaf[number], state["seeds"])
        check_whole(OnJax(buffer, seed), recipe, views=False)

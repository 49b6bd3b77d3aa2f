"""JAX buffers and their states, as each release pickled them."""

import jax
import pytest
from released.checks import check_whole, saved_ids, unpickle
from released.recipes import PICKLED_ON_JAX, RECIPES
from support.adapter import OnJax

import replaybank.jax as rbx


@pytest.mark.parametrize("name", PICKLED_ON_JAX)
def test_a_released_pickle_of_a_jax_buffer_and_its_state_opens_whole_and_goes_on(release, name):
    recipe = RECIPES[name]
    buffer, state = unpickle(release, f"jax-{name}.5")
    assert buffer == getattr(rbx, recipe.kind)(**recipe.arguments("jax"))
    # A compiled loop takes the state only if its structure is that of a new one.
    assert jax.tree.structure(state) == jax.tree.structure(buffer.init(recipe.source().example))
    held = OnJax(buffer, jax.device_put(state))
    check_whole(held, recipe, saved_ids(release, "jax", name), evicts=recipe.evicts(release))

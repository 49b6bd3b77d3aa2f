"""rlax. Its functions take one env, and its docs say to `vmap` and `jit` them."""

import jax
import rlax

from benchmarks import data
from benchmarks.harness import Contender
from benchmarks.libraries import jax_loop


def gae(rollout: data.Rollout) -> Contender:
    def one_env(reward: jax.Array, values: jax.Array, terminated: jax.Array) -> tuple[jax.Array, jax.Array]:
        discount = data.GAMMA * (1.0 - terminated)
        advantage = rlax.truncated_generalized_advantage_estimation(reward, discount, data.GAE_LAMBDA, values)
        return advantage, advantage + values[:-1]

    # Time stays first, as for ours: the scan then reads whole rows.
    return jax_loop.gae("rlax", "peer", jax.vmap(one_env, in_axes=1, out_axes=1), rollout, rollout)

"""Compiling JAX programs to look at them: for the default device, or under `make test-xla-gpu` for an H100.

That needs JAX's CUDA plugin and `ptxas`, but no GPU. Such a program cannot be run.
"""

import functools
import os
from pathlib import Path

import jax
from jax.experimental import topologies

FOR_H100 = bool(os.environ.get("REPLAYBANK_TEST_H100"))


@functools.cache
def _h100():
    jax.devices()  # This loads the plugin.
    target = Path(__file__).with_name("h100.txt").read_text()
    devices = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    return jax.NamedSharding(jax.sharding.Mesh(devices, "gpu"), jax.sharding.PartitionSpec())


def compiled(function, *arguments):
    """Compile a function whose first argument is donated."""
    if not FOR_H100:
        return jax.jit(function, donate_argnums=0).lower(*arguments).compile()
    jitted = jax.jit(function, donate_argnums=0, in_shardings=_h100(), out_shardings=_h100())
    shapes = jax.eval_shape(lambda: arguments)  # The arrays themselves lie on the CPU.
    return jitted.lower(*shapes).compile({"xla_gpu_autotune_level": 0})  # Autotuning would run kernels.

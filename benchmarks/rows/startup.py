"""From starting Python to the first sample, each time in a new process."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import Contender, Row, Run

FIRST_SAMPLE = """
import sys
import numpy as np
import replaybank as rb

buffer = rb.ReplayBuffer(1000)
obs = np.ones(17, np.float32)
buffer.add(rb.Step(obs, np.ones(6, np.float32), 1.0, obs + 1, False))
assert buffer.sample(256, gamma=0.99).obs.shape == (256, 17)
assert not {"jax", "torch", "ray"} & set(sys.modules), "A heavy library was loaded."
"""

TRIVIAL_KERNEL = """
import numba

assert numba.njit(lambda x: x + 1)(1) == 2
"""


def _python(script: str, cache: Path) -> None:
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": str(cache)}, check=True
    )


def cached(run: Run) -> list[Contender]:
    # The first call, which is not timed, fills the cache.
    cache = run.folder()
    return [
        Contender("replaybank", partial(_python, FIRST_SAMPLE, cache), "ours"),
        Contender("Numba, one trivial function", partial(_python, TRIVIAL_KERNEL, cache)),
    ]


def uncached(run: Run) -> list[Contender]:
    caches: list[Path] = []
    return [
        Contender(
            "replaybank",
            lambda: _python(FIRST_SAMPLE, caches[-1]),
            "ours",
            before=lambda: caches.append(run.folder()),
        )
    ]


ROWS = [
    Row("Start-up: first sample, kernels cached", cached, group="extra", speedup=1 / 1.5),
    Row("Start-up: first sample, nothing cached", uncached, group="extra", at_most=10, min_rounds=2),
]

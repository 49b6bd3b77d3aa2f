"""How long a PyTorch buffer takes to compile an add and a draw, each time in a new process."""

import os
import subprocess
import sys
from functools import partial

from benchmarks.harness import Figure, Row, Run

SCRIPT = """
import sys, time, warnings
import torch
import replaybank.torch as rbt

warnings.filterwarnings("error", "A repeated call")
obs = torch.ones(64, 17, device=sys.argv[1])
step = rbt.Step(obs, obs[:, :6], obs[:, 0], obs + 1, obs[:, 0] < 0)
buffer = rbt.ReplayBuffer(2**16, 64, example=rbt.Step(*(leaf[0] for leaf in step[:5])), compiled=True)
start = time.perf_counter()
for _ in range(2):
    buffer.add(step)
    assert buffer.sample(256, gamma=0.99).mask.all()
print(time.perf_counter() - start)
"""


def compiling(run: Run, warm: bool) -> list[Figure]:
    """All of Inductor's caches lie in the temporary folder, its precompiled headers too."""
    folder = str(run.folder())
    variables = os.environ | {"TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
    command = [sys.executable, "-c", SCRIPT, "cuda" if run.device == "gpu" else "cpu"]
    seconds = [float(subprocess.check_output(command, env=variables)) for _ in range(1 + warm)]
    return [Figure("replaybank", seconds[-1:], "ours")]


ROWS = [
    Row(
        f"PyTorch: compile an add and a draw, {cache} cache",
        partial(compiling, warm=cache == "warm"),
        group="extra",
        at_most=seconds,
        framework="torch",
    )
    for cache, seconds in (("empty", 20), ("warm", 6))
]

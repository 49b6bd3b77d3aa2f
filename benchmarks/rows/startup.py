"""From starting Python to the first sample, each time in a new process."""

import compileall
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import replaybank
from benchmarks.harness import Contender, Row, Run

OURS = """
import sys
import numpy as np
import replaybank as rb

buffer = rb.ReplayBuffer(1000)
obs = np.ones(17, np.float32)
buffer.add(rb.Step(obs, np.ones(6, np.float32), 1.0, obs + 1, False))
assert buffer.sample(256, gamma=0.99).obs.shape == (256, 17)
assert not {"jax", "torch", "ray"} & set(sys.modules), "A heavy library was loaded."
"""

CPPRB = """
import numpy as np
import cpprb

layout = {"obs": {"shape": 17}, "action": {"shape": 6}, "reward": {}, "next_obs": {"shape": 17}, "done": {}}
buffer = cpprb.ReplayBuffer(1000, layout)
obs = np.ones(17, np.float32)
buffer.add(obs=obs, action=np.ones(6, np.float32), reward=1.0, next_obs=obs + 1, done=False)
assert buffer.sample(256)["obs"].shape == (256, 17)
"""

# cpprb imports Gymnasium if that is installed, as it is here, but does not need it. It is timed both ways.
WITHOUT_GYMNASIUM = "import sys; sys.modules.update(gymnasium=None, gym=None)"


def _python(script: str, **variables: str) -> None:
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)


def _install(folder: Path) -> None:
    """Make a fresh copy of the package with its bytecode, as pip does. A checkout may have none, unlike cpprb."""
    shutil.rmtree(folder)
    shutil.copytree(
        replaybank.__path__[0], folder / "replaybank", ignore=shutil.ignore_patterns("__pycache__")
    )
    compileall.compile_dir(folder, quiet=1)


def first_sample(run: Run, first_run: bool) -> list[Contender]:
    install = partial(_install, folder := run.folder())
    install()
    ours = partial(_python, OURS, PYTHONPATH=str(folder))
    return [
        Contender("replaybank", ours, "ours", before=install if first_run else None),
        Contender("cpprb", partial(_python, CPPRB)),
        Contender("cpprb, without Gymnasium", partial(_python, WITHOUT_GYMNASIUM + CPPRB)),
        Contender("importing NumPy", partial(_python, "import numpy"), "shown"),
    ]


ROWS = [
    Row(f"Start-up: {name}", partial(first_sample, first_run=first_run), group="extra", speedup=1 / 1.25)
    for name, first_run in (("import to first sample", False), ("the first run after an install", True))
]

"""The manual's code and the example, each in a process that has not joined a cluster."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.image import imread

ROOT = Path(__file__).parents[2]


def run(folder, *arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command, env = [sys.executable, *arguments], inherited | variables
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


def test_manual_runs_on_a_cluster_that_it_joins(cluster, tmp_path):
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/distributed.md").read_text("utf-8"), re.DOTALL)
    script = "\n".join([*blocks, "print('nodes:', len(ray.nodes()))"])

    assert "nodes: 2" in run(tmp_path, "-c", script, RAY_ADDRESS=cluster.address).stdout


def test_example_runs_briefly_on_a_ray_of_its_own(tmp_path):
    # Ray finds a running cluster through its temporary folder, whose path must be short enough for sockets.
    with tempfile.TemporaryDirectory() as own:
        result = run(
            tmp_path, ROOT / "examples/apex_cartpole.py", "--brief", "--out", "plots", RAY_TMPDIR=own
        )

    assert "Started a local Ray" in result.stderr
    assert imread(tmp_path / "plots/apex_cartpole.png").std() > 0


def test_wrapper_makes_a_namespace_and_passes_the_exit_status_on():
    script = "readlink /proc/self/ns/net; echo $RAY_USAGE_STATS_ENABLED; exit 7"
    result = subprocess.run(
        [ROOT / "scripts/loopback-only", "sh", "-c", script], capture_output=True, text=True
    )

    namespace, statistics = result.stdout.split()
    assert (result.returncode, statistics) == (7, "0")
    assert namespace != os.readlink("/proc/self/ns/net")

"""The programs of docs/processes.md, each run as a script."""

import os
import subprocess
import sys

from support import dataset_files, manual

ACTORS, RANKS = manual.BLOCK.findall((manual.DOCS / "processes.md").read_text(encoding="utf-8"))

AS_A_RANK = f"""
import sys
import torch.distributed
import replaybank as rb

path, meeting, rank = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{{meeting}}", rank=int(rank), world_size=2)
{RANKS}
print(buffer.name, len(buffer))
torch.distributed.destroy_process_group()
"""


def test_actors_and_a_learner(tmp_path):
    (script := tmp_path / "actors.py").write_text(ACTORS)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def test_ranks_share_one_copy_of_a_dataset(tmp_path):
    dataset_files.d4rl(tmp_path / "data.hdf5", dataset_files.play(lengths=(4, 6, 3)))
    command = [sys.executable, "-c", AS_A_RANK, tmp_path / "data.hdf5", tmp_path / "meeting"]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=settings) for rank in "01"
    ]
    try:
        first, second = (rank.communicate(timeout=200)[0].split() for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert first == second and first[1] == "13"

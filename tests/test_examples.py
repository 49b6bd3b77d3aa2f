"""Every example runs briefly here. `make examples` runs them to their scores."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from support.robot_files import demos, lerobot

FOLDER = Path(__file__).parents[1] / "examples"
# The Ape-X examples start a cluster, and have tests of their own.
NAMES = sorted(path.stem for path in FOLDER.glob("*.py") if not path.name.startswith("apex"))


def run(folder, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize("name", NAMES)
def test_example_runs_briefly_and_plots(name, tmp_path):
    result = run(tmp_path, FOLDER / f"{name}.py", "--brief", "--seed", "1", "--out", "new/plots")

    assert result.returncode == 0, result.stderr
    plots = list((tmp_path / "new" / "plots").glob("*.png"))
    assert plots
    assert all(imread(plot).std() > 0 for plot in plots)
    if name == "dqn_jax":
        # Even a copy of one of the buffer's arrays would take more scratch memory than this.
        stored, scratch = map(float, re.findall(r"([\d.]+) MB", result.stdout))
        assert scratch < stored / 4 or "on cpu" not in result.stdout


def test_action_chunks_runs_on_a_given_dataset_with_frames(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(61, 20, 20, 3), dtype=np.uint8)
    actions = rng.random((60, 2), np.float32)
    columns = {"observations": frames[:-1], "next_observations": frames[1:], "actions": actions}
    np.savez(tmp_path / "demos.npz", **columns, rewards=np.zeros(60), terminals=np.arange(60) % 20 == 19)
    monkeypatch.setattr(sys, "argv", ["action_chunks.py", "--brief", "--dataset", "demos.npz"])
    monkeypatch.chdir(tmp_path)

    runpy.run_path(str(FOLDER / "action_chunks.py"), run_name="__main__")
    assert re.match(r"Held-out error: \d", capsys.readouterr().out)
    assert sorted(path.suffix for path in (tmp_path / "out").glob("*.*")) == [".png", ".pt"]


def test_action_chunks_resumes_on_a_lerobot_folder_as_if_it_had_not_stopped(tmp_path, monkeypatch):
    folder = lerobot(tmp_path / "robot", demos((4, 9, 6, 7)))
    main = runpy.run_path(str(FOLDER / "action_chunks.py"))["main"]
    save = main.__globals__["save"]
    main.__globals__.update(VALIDATE_EVERY=4, BATCH_SIZE=8)

    def train(out, *more):
        arguments = ["--brief", "--dataset", str(folder), "--out", str(tmp_path / out), *more]
        monkeypatch.setattr(sys, "argv", ["action_chunks.py", *arguments])
        main()
        return torch.load(tmp_path / out / "action_chunks.pt")["curve"]

    def save_or_stop(run, curve, path):
        if curve[-1][0] == 8:
            raise KeyboardInterrupt
        save(run, curve, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(main.__globals__, "save", save_or_stop)
        train("stopped")
    # With another seed, only a run that has really resumed gets the same batches and training losses.
    resumed, whole = train("stopped", "--resume", "--seed", "1"), train("whole")
    assert [point[:2] for point in resumed] == [point[:2] for point in whole] and len(whole) == 4


def test_demo_fails_when_it_has_not_learnt(tmp_path, monkeypatch):
    main = runpy.run_path(str(FOLDER / "dqn_cartpole.py"))["main"]
    monkeypatch.setitem(main.__globals__, "MAX_STEPS", 1)
    monkeypatch.setattr(sys, "argv", ["dqn_cartpole.py"])
    monkeypatch.chdir(tmp_path)

    with pytest.raises(SystemExit, match="The goal was missed"):
        main()
    assert (tmp_path / "out" / "dqn_cartpole.png").exists()

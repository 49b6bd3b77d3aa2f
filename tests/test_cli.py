"""The `replaybank` command, as a user calls it."""

import json
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from matplotlib.image import imread
from support import dataset_files
from support.dataset_files import save_hdf5

import replaybank as rb
from replaybank import datasets
from replaybank.cli import inspect, main, plot

COMMANDS = ["inspect", "audit", "convert", "verify"]
HOSTILE = "[bold red]x[link=a]:smile:\x1b]0;title\x07\x1b[2J\x9b\r\n\u202e$\\frac$"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return lambda *arguments: Result(main(list(map(str, arguments))), *capsys.readouterr())


def walk(lengths=(3, 5, 4, 8), **more):
    """D4RL's arrays for episodes that terminate. Every reward of episode k is k + 1."""
    rng, total = np.random.default_rng(0), sum(lengths)
    episode = np.repeat(np.arange(len(lengths)), lengths)
    path = rng.random((total + len(lengths), 2), np.float32)
    return {
        "observations": path[np.arange(total) + episode],
        "next_observations": path[np.arange(total) + episode + 1],
        "actions": rng.random((total, 1), np.float32),
        "rewards": np.float32(episode + 1),
        "terminals": np.diff(episode, append=-1) != 0,
        "timeouts": np.zeros(total, bool),
        **more,
    }


def saved(arrays, name="walk.hdf5"):
    save_hdf5(Path(name), arrays)
    return name


def checkpoint(kind, name="saved"):
    """Two envs of 6 slots that wrote rewards 0..7 and 10..17. The first's episodes end at 2 and 5."""
    buffer = getattr(rb, kind)(12, 2, sampler=rb.Prioritized())
    x = np.float32(np.arange(8)[:, None] + [0, 10])
    done = np.isin(x, [2, 5])
    if kind == "ReplayBuffer":
        buffer.extend(rb.Step(x, x, x, x + 1 + 100 * done, done), priority=x + 1)
    else:
        buffer.extend({"reward": x}, priority=x + 1, **({"done": done} if kind == "SequenceBuffer" else {}))
    buffer.save(name)
    return name


def in_a_process(*arguments, prelude="", **settings):
    program = f"import sys\n{prelude}\nfrom replaybank.cli import main\nsys.exit(main())"
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | settings
    return subprocess.run([sys.executable, "-c", program, *arguments], text=True, timeout=120, **settings)


@pytest.mark.parametrize("command", [*COMMANDS, "stats"])
def test_help_lists_the_command_and_its_options(run, command):
    assert command in run("--help").out
    result = run(command, "--help")
    assert result.status == 0
    assert "--json" in result.out and "--time-limit" in result.out


def test_inspect_gives_fields_episodes_and_returns(run):
    facts = run("inspect", saved(walk()), "--json").json
    assert (facts["format"], facts["steps"], facts["episodes"], facts["terminated"]) == ("d4rl", 20, 4, 4)
    obs = {"path": "obs", "dtype": "float32", "shape": [2], "bytes": 160}
    assert obs.items() <= facts["fields"][0].items()
    # The returns are 3, 10, 12 and 32.
    assert [facts["returns"][name] for name in ("min", "median", "mean", "max")] == [3, 11, 14.25, 32]
    lines = [line.split() for line in run("inspect", "walk.hdf5").out.splitlines()]
    assert ["obs", "float32", "[2]", "160", "bytes"] in [line[:5] for line in lines]
    assert ["length", "5", "1.87", "3", "4.50", "8"] in lines


@pytest.mark.parametrize("kind", ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"])
def test_inspect_tells_a_checkpoint_s_whole_episodes_from_partial_ones(run, kind):
    facts = run("inspect", checkpoint(kind), "--json").json
    assert (facts["steps"], facts["checkpoint"]["kind"], facts["checkpoint"]["written"]) == (12, kind, 16)
    assert f"{kind}(capacity=12, num_envs=2, sampler=Prioritized(" in run("inspect", "saved").out
    if kind == "ItemBuffer":
        assert facts["episodes"] is None
        assert "no episodes to plot" in run("inspect", "saved", "--plot").err
    else:
        # Stored: [2], [3, 4, 5], [6, 7] and [12, ..., 17].
        assert (facts["episodes"], facts["partial"]) == (4, 3)
        assert (facts["lengths"]["mean"], facts["returns"]["mean"]) == (3, 12)


@pytest.mark.parametrize("kind", ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"])
def test_every_command_takes_an_empty_checkpoint(run, kind):
    getattr(rb, kind)(4).save("empty")
    for command in COMMANDS:
        arguments = [command, "empty", *["copy"] * (command == "convert")]
        assert run(*arguments, "--json").json["steps"] == 0
        assert run(*arguments, *["--overwrite"] * (command == "convert")).status == 0
    assert run("convert", "empty", "out.h5").err.startswith("error: empty: ")


def test_plot_shows_each_episode_and_is_not_overwritten_unasked(run):
    assert run("inspect", saved(walk()), "--plot").status == 0
    assert imread("walk.png").std() > 0
    returns, _, lengths, _ = plot.figure(inspect.describe("walk.hdf5", {})[1], "walk").axes
    assert returns.lines[0].get_ydata().tolist() == [3, 10, 12, 32]
    assert lengths.lines[0].get_ydata().tolist() == [3, 5, 4, 8]

    Path("mine.svg").write_text("mine")
    assert "--overwrite" in run("inspect", "walk.hdf5", "--plot", "mine.svg").err
    assert ".png" in run("inspect", "walk.hdf5", "--plot", "walk.hdf5", "--overwrite").err
    assert Path("mine.svg").read_text() == "mine"


def test_plot_may_come_before_the_path(run):
    assert run("inspect", "--plot", saved(walk()), "--json").json["plot"] == "walk.png"
    assert run("inspect", "--plot").status == 2


def test_verify_does_not_call_a_misplaced_option_damage(run):
    result = run("verify", saved(walk()), "--split", "train")
    assert (result.status, "--split applies to libero, robomimic" in result.err) == (3, True)


def test_vector_rewards_that_are_not_finite_give_strict_json_and_a_plot(run):
    rewards = np.ones((20, 2), np.float32)
    rewards[0, 0], rewards[4, 0] = np.nan, np.inf
    facts = run("inspect", saved(walk(rewards=rewards), "$\\x$.h5"), "--json", "--plot", "a/b.svg").json
    assert facts["returns"]["max"] == [None, 8]
    assert "<svg" in Path(facts["plot"]).read_text()
    assert "return[1]" in run("inspect", "$\\x$.h5").out


def spoiled(kind):
    arrays = walk((5, 5, 5, 5)) if kind == "time_limit_terminals" else walk()
    if kind == "flag_runs":
        arrays["terminals"][6] = True
    elif kind == "unflagged_resets":
        arrays = walk((40, 50), timeouts=np.arange(90) == 89, terminals=np.zeros(90, bool))
        arrays["observations"][40:] += 1000
        del arrays["next_observations"]
    elif kind == "nonfinite":
        arrays["actions"][[9, 10]] = np.nan
    elif kind == "constant_field":
        for name in ("observations", "next_observations"):
            arrays[name] = {"state": arrays[name], "dead camera": np.zeros((20, 3), np.uint8)}
    return arrays


@pytest.mark.parametrize(
    ("kind", "count", "row", "remedy", "as_checkpoint"),
    [
        ("time_limit_terminals", 4, 4, "--time-limit 5", False),
        ("time_limit_terminals", 4, 4, "--time-limit 5", True),
        ("flag_runs", 1, 7, "--flag-runs last", False),
        ("unflagged_resets", 1, 39, "--resets truncate", False),
        ("nonfinite", 2, 9, "--nonfinite drop", False),
        ("nonfinite", 2, 9, "--nonfinite drop", True),
        ("constant_field", 3, 0, "--omit 'obs/dead camera'", False),
        ("constant_field", 3, 0, "--omit 'obs/dead camera'", True),
    ],
)
def test_command_that_audit_prints_mends_what_it_found(run, kind, count, row, remedy, as_checkpoint):
    path = saved(spoiled(kind), "my data.hdf5")
    if as_checkpoint:
        assert run("convert", path, "my checkpoint").status == 0
        path = "my checkpoint"
    (finding,) = (each for each in run("audit", path, "--json").json["findings"] if each["suspicious"])
    assert (finding["kind"], finding["count"], finding["row"]) == (kind, count, row)
    assert remedy in finding["remedy"] and finding["arguments"] == shlex.split(remedy)

    result = run("audit", path)
    assert result.status == 1 and f"row {row}" in result.out
    assert run(*shlex.split(result.out.splitlines()[-1])[1:]).status == 0
    assert run("audit", "OUTPUT").status == 0


def test_printed_command_keeps_the_chosen_rows_when_its_remedy_changes_their_numbers(run):
    arrays = walk((5, 4, 6, 3))
    arrays["terminals"][[3, 13]] = True  # Each is the first of a run, which adds an episode of one step.
    arguments = run("audit", saved(arrays), "--episodes", "3-4", "--json").json["convert_arguments"]
    assert arguments == ["--episodes", "2", "--flag-runs", "last"]
    run("convert", "walk.hdf5", "out", *arguments)
    assert rb.load("out").contents().reward.tolist() == [3] * 6


@pytest.mark.parametrize(
    "flags", ["--compress", "--num-envs 3", "--episodes 1,3", "--time-limit 2 --num-envs 1"]
)
def test_each_step_keeps_its_priority_when_a_checkpoint_is_filled_anew(run, flags):
    assert run("convert", checkpoint("ReplayBuffer"), "out", *flags.split()).status == 0
    buffer = rb.load("out")
    assert buffer.priorities(buffer.ids()).tolist() == (buffer.contents().reward + 1).tolist()


def test_quick_audit_reads_no_values_and_says_so(run):
    result = run("audit", saved(spoiled("nonfinite")), "--quick")
    assert result.status == 0 and "not read" in result.out


def test_audit_of_a_checkpoint_tells_of_its_cuts(run):
    arrays = walk()
    arrays["terminals"][2] = False
    run("convert", saved(arrays), "saved", "--resets", "keep")
    result = run("audit", "saved", "--json")
    assert result.status == 0
    assert [(f["kind"], f["count"], f["row"]) for f in result.json["findings"]] == [("cuts", 1, 2)]


@pytest.mark.parametrize("kind", [rb.ItemBuffer, rb.SequenceBuffer])
def test_audit_counts_rows_as_contents_does(run, kind):
    buffer, x = kind(4000, 2), np.random.default_rng(0).random((2500, 2, 100), np.float32)
    x[[10, 600, 2400], [0, 1, 1], 7] = np.inf
    buffer.extend({"x": x, "zero": np.zeros((2500, 2), np.int8)})
    buffer.save("saved")
    result = run("audit", "saved", "--json")
    assert result.status == 1
    assert [(f["kind"], f["field"][-5:], f["count"], f["row"]) for f in result.json["findings"]] == [
        ("nonfinite", "['x']", 2, 2100),
        ("constant_field", "ero']", 1, 0),
    ]


@pytest.mark.parametrize("write", ["ogbench", "npz_folder", "robomimic", "d3rlpy_v2", "d4rl"])
def test_any_format_converts_to_the_same_steps_in_each_target(run, write):
    path = Path("source.npz" if write == "ogbench" else "source")
    # OGBench is known by trajectories of one length.
    episodes = dataset_files.play([4] * 6) if write == "ogbench" else dataset_files.play()
    getattr(dataset_files, write)(path, episodes)
    source = next(datasets.read(path).chunks())
    for output, *to in (["saved"], ["out.h5"], ["minari", "--to", "minari"]):
        assert run("convert", path, output, *to, "--json").json["steps"] == len(source.reward)
        got = rb.load(output).contents() if output == "saved" else next(datasets.read(output).chunks())
        np.testing.assert_equal(got[:5], source[:5])
        assert run("verify", output).status == 0


def test_convert_shapes_the_buffer(run):
    frames = np.arange(22, dtype=np.uint8)[:, None].repeat(2, 1)
    stacks = np.stack([frames[:-1], frames[1:]], axis=-1)
    path = saved(walk((20,), observations={"pixels": stacks[:-1]}, next_observations={"pixels": stacks[1:]}))
    shape = ["--capacity", 100, "--num-envs", 2, "--frame-stack", "pixels=2", "--stack-axis", "-1"]
    assert run("convert", path, "saved", *shape).status == 0
    assert repr(rb.load("saved")) == repr(rb.ReplayBuffer(100, 2, {"pixels": 2}, -1))
    np.testing.assert_equal(rb.load("saved").contents().obs["pixels"], stacks[:-1])
    assert "at least the 20 steps" in run("convert", path, "small", "--capacity", 5).err


@pytest.mark.parametrize("kind", ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"])
def test_checkpoint_is_resized_with_its_priorities(run, kind):
    assert run("convert", checkpoint(kind), "small", "--capacity", 4, "--json").json["dropped"] == 8
    small = rb.load("small")
    assert small.priorities(small.ids()).tolist() == [7, 8, 17, 18]
    result = run("convert", "saved", "mended", "--time-limit", 2)
    if kind == "ReplayBuffer":
        assert "Priorities were not carried over" in run("convert", "saved", "out.h5").out
        assert repr(rb.load("mended")) == repr(rb.load("saved"))
    else:
        assert result.status == 3 and kind in result.err
        assert kind in run("convert", "saved", "out.h5").err


@pytest.mark.parametrize("to", ["checkpoint", "minari", "d4rl"])
def test_output_is_replaced_only_when_asked_and_only_by_its_like(run, to):
    saved(walk()), saved(walk((2, 3)), "short.hdf5")
    run("convert", "walk.hdf5", "out", "--to", to)
    refused = run("convert", "short.hdf5", "out", "--to", to)
    assert refused.status == 3 and "--overwrite" in refused.err
    assert run("inspect", "out", "--json").json["steps"] == 20
    assert run("convert", "short.hdf5", "out", "--to", to, "--overwrite").status == 0
    assert run("inspect", "out", "--json").json["steps"] == 5

    Path("thesis").mkdir()
    Path("thesis/text").write_text("mine")
    for source, output in [("walk.hdf5", "thesis"), ("out", "./out"), ("walk.hdf5", "thesis/text/below")]:
        assert run("convert", source, output, "--to", to, "--overwrite").status == 3
    assert os.listdir("thesis") == ["text"] and run("verify", "out").status == 0


@pytest.mark.parametrize("kind", ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"])
def test_verify_names_whichever_file_has_a_flipped_bit(run, kind):
    folder = Path(checkpoint(kind))
    assert run("verify", folder, "--json").json["ok"] is True
    for file in [*folder.glob("*.npy"), folder / "replaybank.json"]:
        good = file.read_bytes()
        file.write_bytes(good[:-9] + bytes([good[-9] ^ 1]) + good[-8:])
        result = run("verify", folder, "--json")
        assert (result.status, result.json["ok"]) == (1, False) and str(file) in result.json["error"]
        file.write_bytes(good)
    (folder / "replaybank.json").unlink()
    assert "replaybank.json" in run("verify", folder).err


def test_verify_reads_all_of_a_dataset(run):
    arrays = walk((2000,))
    np.savez("walk.npz", **arrays)
    assert run("verify", "walk.npz").status == 0
    good = Path("walk.npz").read_bytes()
    Path("walk.npz").write_bytes(good.replace(arrays["actions"][-2:].tobytes(), bytes(8)))
    result = run("verify", "walk.npz")
    assert result.status == 1 and "walk.npz" in result.err


def huge(path):
    with h5py.File(path, "w") as file:
        for name in ("observations", "actions", "rewards", "terminals", "timeouts"):
            file.create_dataset(name, (10**14,), "f4", chunks=(1000,))


def pickled(path):
    with path.open("wb") as file:
        np.savez(file, **walk(actions=np.array([{}] * 20)))


BAD_FILES = {
    "no such file": lambda path: None,
    "empty": lambda path: path.touch(),
    "holds no dataset": lambda path: path.mkdir(),
    "unknown format": lambda path: path.write_text("hello"),
    "truncated|cut off|cut short": lambda path: path.write_bytes(Path(saved(walk())).read_bytes()[:-100]),
    "19": lambda path: saved(walk(rewards=np.ones(19)), path),
    "pickle": pickled,
    "Git LFS": lambda path: path.write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    ),
    "memory|at most": huge,
}


@pytest.mark.parametrize("command", [*COMMANDS, "stats"])
@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file_gives_one_line_with_its_name_and_the_cause(run, command, cause):
    BAD_FILES[cause](Path("bad.data"))
    result = run(command, "bad.data", *["out"] * (command == "convert"))
    assert result.status == (1 if command == "verify" and cause != "no such file" else 3)
    (line,) = result.err.splitlines()
    assert "bad.data" in line and any(word in line for word in cause.split("|"))
    assert not result.out and not Path("out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "frobnicate",
        "inspect",
        "audit walk.hdf5 --terminals never",
        "audit walk.hdf5 --time-limit 0",
        "audit walk.hdf5 --extras a --no-extras",
        "convert walk.hdf5 out.npz",
        "convert walk.hdf5 ''",
        "convert walk.hdf5 out.h5 --capacity 5",
        "convert walk.hdf5 out --frame-stack pixels",
    ],
)
def test_wrong_arguments_exit_with_2(run, arguments):
    saved(walk())
    result = run(*shlex.split(arguments), "--json")
    assert result.status == 2 and "--help" in result.err and result.json["error"] in result.err
    assert os.listdir() == ["walk.hdf5"]


def test_message_of_the_library_names_flags_but_leaves_paths_alone(run):
    Path("split=1").mkdir()
    arrays = walk()
    path = saved({name: arrays[name] for name in ("observations", "actions", "terminals")}, "split=1/a.h5")
    result = run("inspect", path)
    assert "split=1/a.h5" in result.err and "--format d4rl" in result.err
    assert run("inspect", path, "--format", "d4rl").status == 0


def test_text_from_a_file_is_never_markup_or_terminal_codes(run):
    fields = {HOSTILE: np.zeros((20, 2), np.float32), "state": walk()["actions"]}
    path = saved(walk(observations=fields, next_observations=fields))
    unknown = saved({HOSTILE: np.zeros(3)}, "unknown.h5")
    run("convert", path, "saved")
    for arguments in [
        ("inspect", path),
        ("audit", path),
        ("inspect", "saved"),
        ("verify", unknown),
        (HOSTILE,),
    ]:
        for result in (run(*arguments), run(*arguments, "--json")):
            text = result.out + result.err
            assert "[bold red]x[link=a]:smile:" in text
            assert text.replace("\n", "").isprintable()
    assert f"obs/{HOSTILE}" in [field["path"] for field in run("inspect", path, "--json").json["fields"]]


@pytest.mark.parametrize("to", ["checkpoint", "minari", "d4rl"])
def test_interrupt_exits_with_130_and_leaves_no_output(run, monkeypatch, to):
    path = saved(walk())

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    assert run("convert", path, "out", "--to", to).status == 130
    assert os.listdir() == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_terminal_gets_a_progress_bar_and_stdout_only_json(run):
    ours, theirs = os.openpty()
    path, settings = saved(walk()), os.environ | {"TERM": "xterm"}
    result = in_a_process("convert", path, "out.h5", "--json", stderr=theirs, env=settings)
    os.set_blocking(ours, False)
    shown = os.read(ours, 1 << 16)
    os.close(theirs), os.close(ours)
    assert json.loads(result.stdout)["steps"] == 20
    assert b"Writing" in shown and b"100%" in shown


def test_closed_pipe_is_quiet(run):
    reading, writing = os.pipe()
    os.close(reading)
    result = in_a_process("inspect", saved(walk()), stdout=writing)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, "")


def test_without_the_extra_the_command_names_the_install_command():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["replaybank"] == "replaybank.cli:main"
    result = in_a_process("--help", prelude="sys.modules['click'] = sys.modules['rich'] = None")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 3 and 'pip install ".[cli]"' in line


@pytest.mark.parametrize("absent", ["click", "rich"])
def test_without_the_cli_extra_json_still_gives_its_error_object(absent):
    result = in_a_process("inspect", "data.hdf5", "--json", prelude=f"sys.modules['{absent}'] = None")
    assert result.returncode == 3 and 'pip install ".[cli]"' in json.loads(result.stdout)["error"]


def test_converting_with_room_to_spare_keeps_the_extras(run):
    assert run("convert", saved(walk(infos=np.arange(20))), "out", "--capacity", 50).status == 0
    assert rb.load("out").contents().extras["infos"].tolist() == list(range(20))

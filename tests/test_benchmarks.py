"""The benchmark harness, on made-up rows and a made-up clock."""

import itertools
import json
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import data, harness
from benchmarks.__main__ import main
from benchmarks.harness import Absent, Contender, Figure, Row, run_row


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when a contender spends time."""
    clock = SimpleNamespace(now=0.0, log=[])

    def spending(seconds, name=None):
        def call():
            clock.now += seconds
            clock.log.append(name)

        return call

    clock.spending = spending
    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def fixed(name, ours, peer, **options):
    return Row(name, lambda run: [Figure("us", [ours], "ours"), Figure("them", [peer])], **options)


@pytest.mark.parametrize(("speedup", "holds"), [(2.9, True), (3.1, False), (None, None)])
def test_ratio_is_to_the_fastest_counted_peer_per_unit_of_work(clock, speedup, holds):
    contenders = [
        Contender("us", clock.spending(0.004), "ours", repeats=4),
        Contender("slow", clock.spending(0.005)),
        Contender("fast", clock.spending(0.003), before=clock.spending(0.1)),
        Contender("faster", clock.spending(0.002)).shown(),
        Contender("copy", clock.spending(0.0005), "floor"),
    ]
    result = run_row(Row("row", lambda run: contenders, speedup=speedup))
    assert [figure.median for figure in result.figures] == pytest.approx([0.001, 0.005, 0.003, 0.002, 0.0005])
    assert (result.ratio, result.holds) == (pytest.approx(3), holds)


def test_slow_contenders_take_turns_and_their_first_call_is_not_timed(clock):
    costs = itertools.chain([100], itertools.repeat(2))
    contenders = [
        Contender("us", lambda: clock.spending(next(costs), "us")(), "ours"),
        Contender("them", clock.spending(3, "them")),
    ]
    result = run_row(Row("row", lambda run: contenders, min_rounds=4))
    assert [figure.values for figure in result.figures] == [[2] * 4, [3] * 4]
    assert [set(clock.log[-8:][i : i + 2]) for i in (0, 2, 4, 6)] == [{"us", "them"}] * 4


def test_wrong_result_fails_the_row_and_what_it_built_is_freed():
    made = {}

    def build(run):
        array = np.ones((3, 2))
        made.update(array=weakref.ref(array), folder=run.folder())
        return [
            Contender(
                "us", lambda: {"x": array}, "ours", check=lambda got: data.expect(got, {"x": array[0]}, 4)
            )
        ]

    assert "x: expected shape (4, 2), got (3, 2)" in run_row(Row("row", build)).error
    assert made["array"]() is None
    assert not made["folder"].exists()


def test_failed_row_gives_a_nonzero_exit_and_the_rest_are_reported(tmp_path):
    rows = [Row("broken", lambda run: 1 / 0), fixed("bytes", 8000, 40000, unit="B", at_most=7600)]
    assert main(["--out", str(tmp_path)], rows) == 1
    broken, size = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert "ZeroDivisionError" in broken["error"]
    assert (size["ratio"], size["holds"]) == (5, False)
    assert "| 5.00x | at most 7,600 B | NO |" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_only_chosen_rows_are_built_and_a_miss_fails_only_when_strict(tmp_path):
    missed = Row("Missed", lambda run: [Figure("us", [2], "ours")], at_most=1)
    rows = [missed, Row("broken", lambda run: 1 / 0), Row("missed too", lambda run: 1 / 0, group="extra")]
    arguments = ["--out", str(tmp_path), "--only", "absent", "missed", "--group", "main"]
    assert main(arguments, rows) == 0
    assert main([*arguments, "--strict"], rows) == 1


def test_absent_peer_is_named_and_neither_fails_a_row_nor_gives_a_verdict(tmp_path):
    ours, gone = Figure("us", [1], "ours"), Absent("them", "not installed")
    rows = [
        Row("alone", lambda run: [ours, gone], speedup=2),
        Row("one left", lambda run: [ours, gone, Figure("other", [3])], speedup=2),
    ]
    assert main(["--out", str(tmp_path), "--strict"], rows) == 0
    alone, one_left = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (alone["holds"], alone["absent"], one_left["holds"]) == (None, {"them": "not installed"}, True)
    assert "(other); them absent |" in (tmp_path / "results.md").read_text(encoding="utf-8")


def test_pytorch_rows_on_a_gpu_need_no_jax_and_a_cpu_run_leaves_out_those_for_a_gpu(tmp_path, monkeypatch):
    cuda = SimpleNamespace(is_available=lambda: True, get_device_name=lambda: "a GPU")
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, "jax", None)
    rows = [
        Row(name, lambda run: [Figure(run.device, [1], "ours")], framework="torch", gpu_only=name == "graph")
        for name in ("eager", "graph")
    ]
    for device, names in (("gpu", ["eager", "graph"]), ("cpu", ["eager"])):
        assert main(["--out", str(tmp_path), "--device", device], rows) == 0
        results = json.loads((tmp_path / "results.json").read_text())["rows"]
        assert [(row["name"], row["contenders"][0]["name"]) for row in results] == [
            (n, device) for n in names
        ]


def test_a_row_can_have_another_target_on_a_gpu():
    row = fixed("row", 2, 3, speedup=1, gpu_speedup=2)
    assert [run_row(row, device=device).holds for device in ("cpu", "gpu")] == [True, False]


def test_peak_bytes_counts_the_tensors_that_are_alive_together():
    import torch

    from benchmarks.libraries.torch_loop import peak_bytes

    def call():
        torch.empty(1000)
        return torch.empty(750), torch.empty(500)

    assert peak_bytes(call, harness.Run()) == 5000


@pytest.mark.parametrize("n_step", [1, 3])
def test_lean_peer_stops_its_sums_at_episode_ends_and_at_the_write_position(n_step):
    import torch

    from benchmarks.libraries.fasttd3_style import LeanBuffer

    def step(t):
        fields = {"obs": t, "next_obs": t + 0.5, "reward": 1.0, "done": int(t == 5)}
        return {name: torch.tensor([value]) for name, value in fields.items()}

    buffer = LeanBuffer(step(0), slots=6, n_step=n_step)
    for t in range(9):
        buffer.add(step(t))
    batch = buffer.sample(200)
    columns = (batch[name].tolist() for name in ("obs", "next_obs", "reward"))
    got = {(obs, next_obs, round(reward, 4)) for obs, next_obs, reward in zip(*columns, strict=True)}
    three_step = {(3, 5.5, 2.9701), (4, 5.5, 1.99), (5, 5.5, 1), (6, 8.5, 2.9701)}
    assert got == (three_step if n_step == 3 else {(t, t + 0.5, 1) for t in range(3, 9)})


def test_listing_the_rows_loads_no_peer():
    script = (
        "import sys; from benchmarks.__main__ import main; main(['--list']);"
        "assert not {'jax', 'torch', 'cpprb', 'rlox', 'ale_py'} & set(sys.modules)"
    )
    listed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True)
    assert "Host: sample items" in listed


def test_made_up_steps_chain_within_episodes_and_can_be_looped():
    steps = data.episodes(6000, envs=3)
    chained = (steps.next_obs[:-1] == steps.obs[1:]).all(axis=-1)
    np.testing.assert_array_equal(chained, ~data.done(steps)[:-1])
    assert data.done(steps)[-1].all()
    assert 200 <= np.diff(np.flatnonzero(data.done(steps)[:-1, 0])).min() < 500

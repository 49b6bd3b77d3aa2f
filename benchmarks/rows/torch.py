"""Adding and sampling on PyTorch, with every tensor on the run's device. Times are per iteration."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benchmarks import data
from benchmarks.data import BATCH, FULL, GAE_LAMBDA, GAMMA
from benchmarks.harness import Absent, Contender, Figure, Row, Run

if TYPE_CHECKING:
    from benchmarks.libraries.torch_loop import Buffer

SIMULATOR_ENVS = 4096
SIMULATOR_BATCH = 32_768
SIMULATOR_SLOTS = {"cpu": 256, "gpu": 2048}
"""The four buffers of a row take 5.9 GB on a CPU, and 47 GB on a GPU."""


class Workload(NamedTuple):
    """An iteration adds one step of `tape`, and makes `draws` draws of `batch`."""

    tape: Any
    slots: int
    batch: int
    draws: int
    n_step: int = 1


def simulator(run: Run, n_step: int = 1) -> Workload:
    from benchmarks.libraries import torch_loop

    envs = run.size(SIMULATOR_ENVS, 256)
    tape = torch_loop.tensors(data.simulator_tape(envs), run)
    return Workload(
        tape, run.size(SIMULATOR_SLOTS[run.device], 64), run.size(SIMULATOR_BATCH, 1024), 2, n_step
    )


def one_env(run: Run) -> Workload:
    from benchmarks.libraries import torch_loop

    return Workload(torch_loop.tensors(data.tape(), run), run.size(FULL), BATCH, 1)


def _torchrl(function: str, *arguments: Any) -> "Buffer | Absent":
    if importlib.util.find_spec("torchrl") is None:
        return Absent("TorchRL", "not installed")
    from benchmarks.libraries import torchrl_device

    return getattr(torchrl_device, function)(*arguments)


def _rsl_rl(work: Workload, **options: Any) -> "Buffer | Absent":
    if importlib.util.find_spec("rsl_rl") is None:
        return Absent("rsl_rl", "not installed")
    from benchmarks.libraries import rsl_rl

    return rsl_rl.transitions(*work, **options)


def _by_hand(work: Workload) -> list["Buffer | Absent"]:
    """The buffers that check nothing."""
    from benchmarks.libraries import fasttd3_style

    return [fasttd3_style.transitions(*work), _rsl_rl(work)]


def _eagerly(run: Run, *buffers: "Buffer | Absent") -> list[Contender | Absent]:
    from benchmarks.libraries import torch_loop

    return [each if isinstance(each, Absent) else torch_loop.eager(each, run) for each in buffers]


def memory(run: Run, episode_length: int | None) -> list[Figure | Absent]:
    from benchmarks.libraries import fasttd3_style, ours_torch

    work = simulator(run)

    def figure(buffer: "Buffer | Absent", role: Any) -> Figure | Absent:
        steps = work.slots * data.num_envs(work.tape)
        return buffer if isinstance(buffer, Absent) else Figure(buffer.name, [buffer.nbytes / steps], role)

    return [
        figure(ours_torch.transitions(*work, episode_length), "ours"),
        figure(fasttd3_style.transitions(*work), "peer"),
        figure(_rsl_rl(work), "peer"),
        figure(_torchrl("transitions", *work), "shown"),
    ]


def many_envs(run: Run, n_step: int) -> list[Contender | Absent]:
    from benchmarks.libraries import ours_torch, torch_loop

    work = simulator(run, n_step)
    contenders = _eagerly(run, ours_torch.transitions(*work), *_by_hand(work), _torchrl("transitions", *work))
    torch_loop.keep_heap(run)
    return contenders


def cameras(run: Run) -> list[Contender | Absent]:
    """Frames of bytes, whose odd width no vector divides."""
    from benchmarks.libraries import fasttd3_style, ours_torch, torch_loop

    tape = data.simulator_tape(run.size(256, 16))
    frames = np.random.default_rng(0).integers(256, size=(*tape.reward.shape, 3, 63, 63), dtype=np.uint8)
    tape = torch_loop.tensors(tape._replace(obs=frames, next_obs=np.roll(frames, -1, axis=0)), run)
    work = Workload(tape, 64, 512, 1)
    contenders = _eagerly(run, ours_torch.transitions(*work), fasttd3_style.transitions(*work))
    torch_loop.keep_heap(run)
    return contenders


def single(run: Run, compiled: bool, by_hand: bool) -> list[Contender | Absent]:
    """TorchRL leaves its index draw out of compilation, so it is timed both ways and the faster counts."""
    from benchmarks.libraries import ours_torch, torch_loop

    work = one_env(run)
    peer = _torchrl("transitions", *work)
    contenders = [
        (torch_loop.compiled if compiled else torch_loop.eager)(ours_torch.transitions(*work), run),
        *_eagerly(run, peer, *(_by_hand(work) if by_hand else [])),
    ]
    if compiled and not isinstance(peer, Absent):
        contenders.append(torch_loop.compiled(peer, run, fullgraph=False))
    return contenders


def in_graph(run: Run, workload: Callable[[Run], Workload]) -> list[Contender | Absent]:
    """Of the peers only rsl_rl can be captured. The others keep their write positions in Python, and run eagerly."""
    from benchmarks.libraries import fasttd3_style, ours_torch, torch_loop

    work = workload(run)
    peer = _rsl_rl(work, for_capture=True)
    return [
        torch_loop.in_graph(ours_torch.transitions(*work), run, compile_first=True),
        torch_loop.in_graph(ours_torch.transitions(*work), run, compile_first=False).shown(),
        peer if isinstance(peer, Absent) else torch_loop.in_graph(peer, run, compile_first=False),
        *_eagerly(run, fasttd3_style.transitions(*work), _torchrl("transitions", *work)),
    ]


def windows(run: Run, adding: bool) -> list[Contender | Absent]:
    from benchmarks.libraries import ours_torch, torch_loop

    steps, tape = torch_loop.tensors((data.episodes(run.size(FULL)), data.tape()), run)
    return _eagerly(run, ours_torch.windows(steps, tape, adding), _torchrl("windows", steps, tape, adding))


def prioritized(run: Run) -> list[Contender | Absent]:
    from benchmarks.libraries import ours_torch, torch_loop

    size = run.size(FULL)
    given = torch_loop.tensors(
        (data.episodes(size), data.priorities(size), data.priorities((64, BATCH))), run
    )
    return _eagerly(run, ours_torch.prioritized(*given), _torchrl("prioritized", *given))


def gae(run: Run, length: int, envs: int) -> list[Contender]:
    import replaybank.torch as rbt
    from benchmarks.libraries import fasttd3_style, torch_loop

    rollout = data.Rollout.make(length, envs)
    ours = partial(rbt.gae, *torch_loop.tensors(rollout.arguments(), run), gamma=GAMMA, gae_lambda=GAE_LAMBDA)
    loop = partial(fasttd3_style.gae, *torch_loop.tensors(rollout, run))

    def check(got: Any) -> None:
        rollout.check([tensor.cpu().numpy() for tensor in got])

    return [
        torch_loop.timed("replaybank", ours, "ours", check, run),
        torch_loop.timed("a loop over time", loop, "peer", check, run),
    ]


row = partial(Row, framework="torch")
on_gpu = partial(row, gpu_only=True, speedup=1.5)


def one_step_rows(name: str, compiled: bool, over_torchrl: float) -> list[Row]:
    """A row has one target, and that over TorchRL is higher than that over the hand-written buffers."""
    build = partial(single, compiled=compiled)
    return [
        row(name, partial(build, by_hand=True), speedup=0.6, gpu_speedup=1),
        row(f"{name}, beside TorchRL", partial(build, by_hand=False), speedup=over_torchrl),
    ]


ROWS = [
    row(
        "PyTorch: bytes a step, with episode_length",
        # An env of the tape either ends an episode in each lap of 32 steps, or never.
        partial(memory, episode_length=32),
        unit="B",
        speedup=1 / 0.6,
    ),
    row("PyTorch: bytes a step, by default", partial(memory, episode_length=None), unit="B", speedup=0.95),
    row(
        "PyTorch: add 4,096 envs + 2 draws of 32,768", partial(many_envs, n_step=1), speedup=1, gpu_speedup=2
    ),
    row(
        "PyTorch: add 4,096 envs + 2 draws of 32,768, 3-step",
        partial(many_envs, n_step=3),
        speedup=1.2,
        gpu_speedup=2,
    ),
    *one_step_rows("PyTorch: add one step + sample", compiled=False, over_torchrl=2),
    *one_step_rows("PyTorch: add one step + sample, compiled", compiled=True, over_torchrl=3),
    row("PyTorch: add + 16 'within' windows of 64", partial(windows, adding=True), speedup=2),
    row("PyTorch: prioritized sample + update", prioritized, speedup=2),
    row("PyTorch: GAE, 24 x 4,096", partial(gae, length=24, envs=SIMULATOR_ENVS), speedup=1),
    on_gpu("PyTorch: add 4,096 envs + 2 draws, CUDA graph", partial(in_graph, workload=simulator)),
    on_gpu(
        "PyTorch: add 4,096 envs + 2 draws, 3-step, CUDA graph",
        partial(in_graph, workload=partial(simulator, n_step=3)),
    ),
    on_gpu("PyTorch: add one step + sample, CUDA graph", partial(in_graph, workload=one_env)),
    row(
        "PyTorch: 16 'within' windows of 64, no add", partial(windows, adding=False), group="extra", speedup=1
    ),
    row("PyTorch: add 256 cameras of 63 x 63 + a draw of 512", cameras, group="extra", speedup=0.6),
    row("PyTorch: GAE, 2,048 x 8", partial(gae, length=2048, envs=8), group="extra", speedup=1),
]

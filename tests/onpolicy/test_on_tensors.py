"""What only `replaybank.torch` promises of rollouts: devices, compiling, CUDA graphs, modules and grad modes.

The host, which the other files check against the definitions, gives the expected values.
"""

import contextlib
import copy
import io
import math
from operator import itemgetter

import numpy as np
import optree
import pytest
import torch
from numpy.testing import assert_allclose
from support.graphs import checked_forms, without_a_compiler
from torch._dynamo.testing import CompileCounterWithBackend

import replaybank as rb
import replaybank.torch as rbt
from replaybank.core.records import NAMESPACE

ENVS = 3
DISCOUNTS = {"gamma": 0.9, "gae_lambda": 0.8}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@contextlib.contextmanager
def never_waiting(device):
    """On `meta` a read of a value fails by itself."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def leaves(tree):
    return optree.tree_leaves(tree, namespace=NAMESPACE)


def assert_close(got, expected):
    for mine, other in zip(leaves(got), leaves(expected), strict=True):
        assert_allclose(mine.cpu().numpy(), other, atol=1e-4)


def series(shape, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    data = {
        name: torch.randn(shape, generator=generator, dtype=dtype)
        for name in ("reward", "value", "next_value")
    }
    for name, share in (("terminated", 0.1), ("truncated", 0.1), ("mask", 0.8)):
        data[name] = torch.rand(shape, generator=generator) < share
    return {name: tensor.to(device) for name, tensor in data.items()}


def rows(count, device="cpu"):
    """Return `(step, mask, value)` for each row. Some steps are masked, and so the next does not follow."""
    data = series((count, ENVS), device)
    obs = torch.arange((count + 1.0) * ENVS * 2, device=device) / 8  # Eighths are exact on every device.
    obs = obs.view(-1, ENVS, 2)
    return [
        (
            rbt.Step({"x": obs[t]}, obs[t] / 2, data["reward"][t], {"x": obs[t + 1]}, *flags),
            data["mask"][t],
            data["value"][t],
        )
        for t, flags in enumerate(zip(data["terminated"], data["truncated"], strict=True))
    ]


def with_example(num_steps, device="cpu"):
    example = optree.tree_map(lambda leaf: leaf[0], rows(1)[0][0])
    return rbt.RolloutBuffer(num_steps, ENVS, example=example, device=device)


def critic(obs):
    return obs["x"].sum(1)


def fill(buffer, given):
    for step, mask, value in given:
        buffer.add(step, mask, value=value)
    return buffer


def assert_finishes_as_the_host(buffer, given, host=None):
    host = fill(rb.RolloutBuffer(len(given), ENVS) if host is None else host, given)
    assert (len(buffer), buffer.is_full()) == (len(host), True)
    assert_close(buffer.finish(critic, **DISCOUNTS), host.finish(critic, **DISCOUNTS))


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(17, 300), (33, 4)], ids=["wide", "narrow"])
def test_both_ways_to_sum_traces_agree_with_the_host_and_keep_a_nan_in_its_episode(device, dtype, shape):
    data = series(shape, device, dtype)
    data["reward"][-1], data["value"][5, 1], data["next_value"][data["terminated"]] = (
        math.nan,
        math.inf,
        math.nan,
    )
    data["truncated"][[4, 5, -2]] = data["mask"][[4, -2]] = True
    data["mask"][5, 1] = False
    before = {name: tensor.clone() for name, tensor in data.items()}
    options = {"log_ratio": data["value"] / 4, "gamma": 0.9, "clip_c": 2}
    got = rbt.gae(**data, **DISCOUNTS), rbt.vtrace(**data, **options)
    assert_close(got, (rb.gae(**data, **DISCOUNTS), rb.vtrace(**data, **options)))
    assert all(x.dtype == dtype and x.device.type == device and x[:-1].isfinite().all() for x in leaves(got))
    torch.testing.assert_close(data, before, equal_nan=True)


def test_advantages_compile_once_for_any_gamma_and_carry_no_gradient(counter):
    @torch.compile(fullgraph=True, backend=counter)
    def both(data, gamma):
        return rbt.gae(**data, gamma=gamma, gae_lambda=0.8), rbt.vtrace(
            **data, log_ratio=data["value"], gamma=gamma
        )

    data = series((5, 300))
    data |= {"terminated": data["terminated"].float()[..., None], "value": data["value"].requires_grad_()}
    for gamma in (0.5, 0.9):
        got = both(data, torch.tensor(gamma))
        expected = (
            rb.gae(**data, gamma=gamma, gae_lambda=0.8),
            rb.vtrace(**data, log_ratio=data["value"], gamma=gamma),
        )
        assert_close(got, expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_add_cut_clear_advantages_and_unmasked_minibatches_never_wait_for_the_device(device):
    data, given, buffer = series((6, 4), device), rows(4, device), with_example(4, device)
    gamma = torch.full((), 0.9, device=device)
    with never_waiting(device):
        fill(buffer, given).cut(given[0][1])
        buffer.clear()
        buffer.add(given[0][0]._replace(truncated=False), value=given[0][2])
        got = [
            rbt.gae(**data, gamma=gamma, gae_lambda=0.8),
            rbt.vtrace(**data, log_ratio=data["value"], gamma=0.9),
            *(rbt.minibatches(data, 5, seed=seed) for seed in (None, 1, torch.Generator())),
        ]
    assert {leaf.device.type for leaf in leaves(got)} == {buffer.device.type} == {device}


def test_compiled_add_compiles_once_over_several_rollouts_and_writes_in_place(counter):
    buffer, host, given = with_example(4), rb.RolloutBuffer(4, ENVS), rows(12)
    addresses = {name: x.data_ptr() for name, x in buffer.state_dict().items() if not name.endswith("about")}
    add = torch.compile(lambda *row: buffer.add(*row[:2], value=row[2]), fullgraph=True, backend=counter)
    for start in (0, 4, 8):
        for row in given[start : start + 4]:
            add(*row)
        assert_finishes_as_the_host(buffer, given[start : start + 4], host)
    assert counter.frame_count == 1
    assert addresses.items() <= {name: x.data_ptr() for name, x in buffer.state_dict().items()}.items()

    for count in 5, 12:
        for row in given[:count]:
            add(*row)
        with pytest.raises(ValueError, match=r"at most num_steps=4 rows.*clear"):
            buffer.finish(critic, **DISCOUNTS)
        buffer.clear()
    for row in given[:4]:
        add(*row)
    assert_finishes_as_the_host(buffer, given[:4], rb.RolloutBuffer(4, ENVS))


def test_an_uncopied_rollout_is_refused_after_a_compiled_add_a_write_unseen_by_python_or_a_load(counter):
    buffer, given = with_example(4), rows(4)
    add = torch.compile(lambda *row: buffer.add(*row[:2], value=row[2]), fullgraph=True, backend=counter)
    state = copy.deepcopy(fill(with_example(4), given).state_dict())

    def replay():
        """A replayed graph changes the tensors, and nothing else."""
        for name, tensor in buffer.state_dict().items():
            if not name.endswith("about"):
                tensor.copy_(state[name])

    for write in replay, lambda: add(*given[0]), lambda: buffer.load_state_dict(state):
        buffer.clear()
        for row in given:
            add(*row)
        rollout = buffer.finish(critic, **DISCOUNTS, copy=False)
        write()
        with pytest.raises(ValueError, match="no add or clear since"):
            buffer.minibatches(rollout, 4)
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("error:A repeated call")
def test_calls_that_compile_themselves_and_replay_deal_what_the_host_does_in_batches_of_the_callers_own(
    monkeypatch,
):
    without_a_compiler(monkeypatch, graphs=True)
    buffer, host = rbt.RolloutBuffer(4, ENVS, compiled=True), rb.RolloutBuffer(4, ENVS)
    given, dealt = rows(12), []
    for start in (0, 4, 8):
        whole = fill(host, given[start : start + 4]).finish(critic, **DISCOUNTS)
        rollout = fill(buffer, given[start : start + 4]).finish(critic, **DISCOUNTS, copy=False)
        dealt += [(batch, whole) for batch in buffer.minibatches(rollout, 3)]
    for batch, whole in dealt:
        index = divmod(batch.ids[batch.mask].numpy(), ENVS)
        assert_close(batch.data.map(itemgetter(batch.mask)), whole.map(itemgetter(index)))
    assert checked_forms(buffer._steps) == ["_read_fields", "cut", "write"]
    assert len(checked_forms(buffer._rows)) == 1


@needs_cuda
def test_add_and_gae_replay_from_a_cuda_graph():
    buffer, host, given = with_example(4, "cuda"), rb.RolloutBuffer(4, ENVS), rows(8, "cuda")
    fixed, data = optree.tree_map(torch.clone, given[0]), series((9, 4), "cuda")
    fill(buffer, [fixed]).clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fill(buffer, [fixed])
        estimates = rbt.gae(**data, **DISCOUNTS)
    for start in (0, 4):
        for row in given[start : start + 4]:
            optree.tree_map_(torch.Tensor.copy_, fixed, row)
            data["reward"] += 1
            graph.replay()
        assert_finishes_as_the_host(buffer, given[start : start + 4], host)
    assert_close(estimates, rb.gae(**data, **DISCOUNTS))


@each_device
def test_buffer_written_under_inference_mode_and_autocast_can_be_trained_on_and_written_outside(device):
    buffer, host, given = rbt.RolloutBuffer(4, ENVS), rb.RolloutBuffer(4, ENVS), rows(8, device)
    with torch.inference_mode(), torch.autocast(device):
        rollout = fill(buffer, given[:4]).finish(critic, **DISCOUNTS)
        fill(buffer, given[4:6])
    assert not any(leaf.is_inference() for leaf in leaves(rollout))
    weight = torch.ones((), device=device, requires_grad=True)
    (weight * rollout.advantage).sum().backward()
    assert_close(weight.grad, fill(host, given[:4]).finish(critic, **DISCOUNTS).advantage.sum())
    assert_finishes_as_the_host(fill(buffer, given[6:]), given[4:], host)


@pytest.mark.parametrize("inference", [False, True])
def test_a_critic_that_is_a_module_runs_without_gradients_in_the_callers_mode(inference):
    class Critic(torch.nn.Module):
        def forward(self, obs):
            self.modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
            return critic(obs)

    with torch.inference_mode(inference):
        fill(with_example(4), rows(4)).finish(module := Critic(), **DISCOUNTS)
    assert module.modes == (False, inference)


@each_device
@pytest.mark.parametrize(
    "fresh", [lambda: rbt.RolloutBuffer(4, ENVS), lambda: with_example(4)], ids=["bare", "example"]
)
def test_half_a_rollout_resumes_from_its_parents_state_dict_after_a_cast_and_a_move(fresh, device):
    given, file = rows(4), io.BytesIO()
    torch.save(torch.nn.Sequential(fill(rbt.RolloutBuffer(4, ENVS), given[:2])).half().state_dict(), file)
    parent = torch.nn.Sequential(buffer := fresh())
    parent.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    fill(parent.to(device, torch.bfloat16)[0], rows(4, device)[2:])
    assert (buffer.device.type, list(parent.buffers())) == (device, [])
    with pytest.raises(ValueError, match="num_steps=4"):
        fill(buffer, given[:1])
    assert_finishes_as_the_host(buffer, given)


def test_state_of_another_length_is_refused_and_nothing_changes():
    buffer = fill(rbt.RolloutBuffer(4, ENVS), rows(4))
    with pytest.raises(RuntimeError, match="capacity"):
        buffer.load_state_dict(fill(rbt.RolloutBuffer(5, ENVS), rows(2)).state_dict())
    assert_finishes_as_the_host(buffer, rows(4))


def test_with_an_episode_length_one_frame_a_step_is_stored():
    frames = torch.arange(204, dtype=torch.uint8)[:, None, None].expand(204, 32, 32)
    buffer = rbt.RolloutBuffer(200, frame_stack=4, episode_length=200)
    for t in range(200):
        buffer.add(rbt.Step(frames[t : t + 4], 0, 0, frames[t + 1 : t + 5], False), value=0)
    assert buffer.nbytes < 1.25 * frames.numel()
    next_obs = buffer.finish(0, **DISCOUNTS).steps.next_obs
    assert next_obs[..., 0, 0].tolist() == [list(range(t + 1, t + 5)) for t in range(200)]


def test_steps_that_short_episodes_left_no_room_for_are_masked_out_with_a_warning():
    buffer = rbt.RolloutBuffer(8, episode_length=100)
    for t in range(1, 9):
        buffer.add(rbt.Step(10.0 * t, 0, t, 10.0 * t + 1, True), value=1)
    with pytest.warns(UserWarning, match=r"3 steps are masked out.*episode_length=100"):
        rollout = buffer.finish(0, **DISCOUNTS)
    assert rollout.mask.tolist() == [False] * 3 + [True] * 5
    assert rollout.steps.next_obs.tolist() == [0, 0, 0, 41, 51, 61, 71, 81]
    assert (rollout.returns.tolist(), rollout.value.tolist()) == (
        [0, 0, 0, 4, 5, 6, 7, 8],
        rollout.mask.tolist(),
    )


def test_making_a_buffer_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    with_example(4)
    assert torch.equal(torch.get_rng_state(), before)


@each_device
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.uint32, torch.float8_e4m3fn, torch.complex64], ids=str
)
def test_minibatches_keep_any_dtype_and_pad_it_with_zeros(device, dtype):
    data, mask = torch.arange(1, 7).view(2, 3), torch.tensor([[True, False, True]] * 2, device=device)
    (batch,) = rbt.minibatches(data.to(dtype).to(device), 5, mask=mask)
    assert (batch.data.dtype, batch.data.device.type) == (dtype, device)
    got = batch.data.cpu().to(torch.complex64).real.tolist()
    assert (sorted(got[:4]), got[4]) == ([1, 3, 4, 6], 0)


@each_device
def test_minibatches_follow_the_global_generator_or_the_given_one_and_move_it_on(device):
    def two_orders(seed):
        return [
            rbt.minibatches(torch.zeros(4, 5, device=device), 20, seed=seed)[0].ids.tolist() for _ in range(2)
        ]

    for seeded in (
        lambda: torch.manual_seed(1) and None,
        lambda: torch.Generator().manual_seed(1),
        lambda: torch.Generator(device).manual_seed(1),
        lambda: np.random.default_rng(1),
    ):
        first, second = two_orders(seeded())
        assert first != second
        assert two_orders(seeded()) == [first, second]
    assert rbt.minibatches(torch.zeros(2, 2), 4, mask=torch.zeros(2, 2, dtype=torch.bool)) == []

"""A PyTorch buffer as a module: its state, its seed, its device, and the modes that it is used under."""

import copy
import io
import json
import multiprocessing
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from support import step
from support.torch_adapter import DEVICE
from support.torch_loops import LOOPS, addresses, assert_close, tensors

import replaybank as rb
import replaybank.torch as rbt

STACKS = LOOPS["prioritized stacks"]


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def by_state_dict(buffer, fresh, tmp_path):
    agent, before = torch.nn.ModuleDict({"replay": fresh}), addresses(fresh)
    agent.load_state_dict(
        through_a_file(torch.nn.ModuleDict({"replay": buffer}).state_dict(), weights_only=True)
    )
    assert addresses(fresh) == before
    return fresh


def by_state_dict_into_a_buffer_without_a_layout(buffer, fresh, tmp_path):
    bare = rbt.ReplayBuffer(buffer.capacity, buffer.num_envs, **STACKS.options)
    bare.load_state_dict(buffer.state_dict())
    return bare


def by_checkpoint(buffer, fresh, tmp_path):
    buffer.save(tmp_path)
    return rbt.load(tmp_path, device=DEVICE)


RESUMES = {
    "state_dict": by_state_dict,
    "state_dict, no example": by_state_dict_into_a_buffer_without_a_layout,
    "checkpoint": by_checkpoint,
    "deepcopy": lambda buffer, *_: copy.deepcopy(buffer),
    "pickle": lambda buffer, *_: pickle.loads(pickle.dumps(buffer)),
}


@pytest.mark.parametrize("resume", RESUMES)
def test_resumed_buffer_draws_and_drops_what_the_unbroken_one_does(resume, tmp_path):
    unbroken, inputs = STACKS.make(), list(STACKS.inputs(16))
    for each in inputs[:8]:
        STACKS.turn(unbroken, *each)
    resumed = RESUMES[resume](unbroken, STACKS.make(), tmp_path)
    for each in inputs[8:]:
        assert_close(STACKS.turn(resumed, *each)[0], STACKS.turn(unbroken, *each)[0])
    assert (len(resumed), resumed.num_added) == (len(unbroken), unbroken.num_added)
    assert resumed.noticed_cuts == unbroken.noticed_cuts > 0


ITEM = {"action": torch.zeros(2), "logp": torch.zeros(())}


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: rbt.ItemBuffer(4, example={"action": torch.zeros(2), "value": torch.zeros(())}), "logp"),
        (lambda: rbt.ItemBuffer(4, example={**ITEM, "logp": torch.zeros((), dtype=torch.int32)}), "int32"),
        (lambda: rbt.ItemBuffer(8, example=ITEM), "capacity 8, got 4"),
        (lambda: rbt.ItemBuffer(8), "capacity 8, got 4"),
        (lambda: rbt.ItemBuffer(4, example=ITEM, sampler=rbt.Prioritized()), "sampler"),
        (lambda: rbt.SequenceBuffer(4, example=ITEM), "kind SequenceBuffer, got ItemBuffer"),
    ],
)
def test_state_of_another_buffer_is_refused_even_when_not_strict(other, words):
    saved, buffer = rbt.ItemBuffer(4), other()
    saved.add(ITEM)
    with pytest.raises(RuntimeError, match=words):
        buffer.load_state_dict(saved.state_dict(), strict=False)
    assert len(buffer) == 0


def test_state_that_is_newer_or_lacks_a_tensor_is_refused_with_nothing_changed():
    saved, buffer = rbt.ItemBuffer(4, example=ITEM), rbt.ItemBuffer(4)
    buffer.add(ITEM)
    state = saved.state_dict()
    about = {**json.loads(bytes(state["about"].tolist())), "version": 3}
    with pytest.raises(RuntimeError, match="version 1 to 2, got 3"):
        buffer.load_state_dict({**state, "about": torch.tensor(list(json.dumps(about).encode()))})
    with pytest.raises(RuntimeError, match="rows_1"):
        buffer.load_state_dict({name: tensor for name, tensor in state.items() if name != "rows_1"})
    with pytest.raises(RuntimeError, match="Missing key"):
        buffer.load_state_dict({})
    assert len(buffer) == 1


def test_state_saved_before_the_first_write_empties_a_buffer():
    buffer = rbt.ItemBuffer(4)
    empty = buffer.state_dict()
    buffer.add(ITEM)
    buffer.load_state_dict(empty)
    assert len(buffer) == 0


def test_casts_of_a_parent_leave_the_data_alone():
    buffer = rbt.ItemBuffer(4)
    buffer.add(torch.tensor(1 + 2**-20))
    agent, before = torch.nn.ModuleList([torch.nn.Linear(1, 1), buffer]), addresses(buffer)
    agent.half().to(torch.bfloat16).type(torch.float64)
    assert agent[0].weight.dtype == torch.float64 and addresses(buffer) == before
    assert buffer.contents().dtype == torch.float32 and buffer.contents().item() == 1 + 2**-20


def test_buffer_goes_on_after_its_tensors_were_moved_to_shared_memory():
    buffer = rbt.ItemBuffer(2**20)
    buffer.add(1)
    for tensor in buffer.state_dict().values():
        tensor.share_memory_()
    buffer.add(2)
    assert buffer.contents().tolist() == buffer.get(buffer.ids()).data.tolist() == [1, 2]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("rows", [[], [1]])
def test_a_forked_process_may_add_only_to_a_deep_copy_of_its_parents_buffer(rows):
    def act():
        for write, data in (buffer.add, 2), (buffer.extend, [2]):
            with pytest.raises(RuntimeError, match=r"shared=True.*copy\.deepcopy"):
                write(data)
        (own := copy.deepcopy(buffer)).add(3)
        assert own.contents().tolist() == [*rows, 3]

    (buffer := rbt.ItemBuffer(4, device="cpu")).extend(rows)
    (child := multiprocessing.get_context("fork").Process(target=act)).start()
    child.join()
    buffer.add(4)
    assert (child.exitcode, buffer.contents().tolist()) == (0, [*rows, 4])


def test_device_is_that_of_the_example_or_first_write_and_follows_to():
    assert rbt.ItemBuffer(4, example=torch.zeros(2, device="meta")).device.type == "meta"
    buffer = rbt.ItemBuffer(4)
    assert buffer.device is None
    buffer.add({"flag": True, "x": torch.zeros(2, device="meta")})
    assert buffer.sample(1).data["flag"].is_meta
    buffer.to_empty(device="cpu").add({"flag": True, "x": torch.ones(2)})
    assert buffer.contents()["x"].tolist() == [[1, 1]]
    unopened = rbt.ItemBuffer(4).to("meta")
    unopened.add(torch.zeros(2))
    assert unopened.sample(1).data.is_meta


def test_buffer_larger_than_memory_is_refused_when_it_is_made():
    with pytest.raises(ValueError, match=r"got 1,125,[\d,]+ bytes. Lower the capacity"):
        rbt.ItemBuffer(2**30, example=torch.zeros(2**20, dtype=torch.uint8))


def draws(buffer):
    buffer.extend(torch.arange(100))
    return buffer.sample(16).data.tolist()


def test_draws_follow_the_seed_or_else_the_global_generator_and_leave_that_alone():
    def seeded_globally(seed):
        torch.manual_seed(seed)
        return rbt.ItemBuffer(100)

    assert (
        draws(rbt.ItemBuffer(100, seed=1)) == draws(rbt.ItemBuffer(100, seed=1)) != draws(seeded_globally(1))
    )
    assert draws(seeded_globally(1)) == draws(seeded_globally(1)) != draws(seeded_globally(2))
    assert draws(seeded_globally(1)) != draws(rbt.ItemBuffer(100))
    buffer, before = rbt.ItemBuffer(100, seed=torch.Generator()), torch.get_rng_state()
    draws(buffer)
    buffer.reseed(1)
    assert draws(buffer) == draws(rbt.ItemBuffer(100, seed=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_ranks_that_load_one_checkpoint_with_their_own_seeds_draw_apart(tmp_path):
    rbt.ItemBuffer(100).save(tmp_path)
    first, again, second = (draws(rbt.load(tmp_path, seed=rank)) for rank in (0, 0, 1))
    assert first == again != second


def test_successive_draws_and_neighbouring_rows_are_independent():
    buffer = rbt.ItemBuffer(2**20, seed=0)
    buffer.extend(torch.arange(2**20))
    drawn = torch.stack([buffer.sample(256).data for _ in range(256)])
    for digit in drawn % 16, drawn >> 16:
        for one, other in (digit[1:], digit[:-1]), (digit[:, 1:], digit[:, :-1]):
            counts = torch.bincount((16 * one + other).reshape(-1), minlength=256)
            # Chi-square with 255 degrees of freedom: its mean is 255, and its deviation 23.
            assert 150 < ((counts - 255.0) ** 2 / 255).sum() < 370


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast(DEVICE.type)])
def test_buffer_first_used_under_a_mode_serves_a_learner_outside_it(mode):
    buffer, plain = (rbt.ReplayBuffer(18, 3, seed=0, **STACKS.options) for _ in range(2))
    first, second = STACKS.inputs(2)
    with mode():
        assert_close(STACKS.turn(buffer, *first)[0], STACKS.turn(STACKS.make(), *first)[0])
    STACKS.turn(plain, *first)
    batch = STACKS.turn(buffer, *second)[0]
    assert_close(batch, STACKS.turn(plain, *second)[0])
    weight = torch.ones((), requires_grad=True, device=DEVICE)
    (batch.obs[:, 0] * weight * batch.discount * batch.weight).sum().backward()
    assert weight.grad is not None


@pytest.mark.parametrize("resume", ["deepcopy", "pickle"])
def test_buffer_copied_under_inference_mode_can_be_written_to_outside_it(resume):
    values = torch.arange(3, dtype=torch.bfloat16, device=DEVICE)
    buffer = rbt.ItemBuffer(4)
    buffer.extend(values[:2])
    with torch.inference_mode():
        copied = RESUMES[resume](buffer)
    copied.add(values[2])
    assert (copied.contents().tolist(), buffer.contents().tolist()) == ([0, 1, 2], [0, 1])


def test_pickle_of_a_newer_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("replaybank.torch.states.VERSION", 99)
        pickled = pickle.dumps(rbt.ItemBuffer(4, example=0))
    with pytest.raises(ValueError, match="got 99"):
        pickle.loads(pickled)


def mixture_of_twins(values):
    buffers = [rbt.ItemBuffer(len(values), seed=0) for _ in range(2)]
    for buffer in buffers:
        buffer.extend(values)
    return rbt.Mixture(buffers, [0.5, 0.5])


def test_mixture_of_half_precision_data_is_drawn_under_autocast():
    mixture = mixture_of_twins(torch.full((2,), 1 + 2**-10, dtype=torch.float16, device=DEVICE))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert mixture.sample(4).data.tolist() == [1 + 2**-10] * 4


def test_reseeded_mixture_repeats_its_draws_and_its_members_draw_apart():
    mixture, draws = mixture_of_twins(torch.arange(1000, device=DEVICE)), []
    for seed in (1, 1, 2):
        mixture.reseed(seed)
        draws.append(mixture.sample(16).data.tolist())
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][::2] != draws[0][1::2]


def test_batch_keeps_its_ids_when_the_caller_reuses_those_it_gave():
    buffer = rbt.ItemBuffer(4, device=DEVICE)
    buffer.extend([1, 2])
    batch = buffer.get(ids := buffer.ids())
    ids.zero_()
    assert torch.equal(batch.ids, buffer.ids())


def test_nothing_stored_or_returned_holds_a_gradient_or_shares_memory_with_the_buffer():
    buffer, obs = rbt.ReplayBuffer(2, sampler=rbt.Prioritized()), torch.ones(2, requires_grad=True)
    next_obs = obs * 2
    buffer.add(rbt.Step(obs, obs, obs.sum(), next_obs, False))
    next_obs.detach().zero_()
    buffer.update_priorities(buffer.ids(), obs[:1] * 3)
    for _ in range(2):
        batch = buffer.sample(1, gamma=obs[0] / 2)
        assert (batch.next_obs.tolist(), batch.discount.tolist()) == ([[2, 2]], [0.5])
        assert not any(leaf.requires_grad for leaf in torch.utils._pytree.tree_leaves(batch))
        batch.map(torch.Tensor.zero_)
    assert not any(tensor.requires_grad for tensor in buffer.state_dict().values())


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.float64, torch.bfloat16, torch.float8_e5m2, torch.uint32]
)
def test_tensors_keep_their_dtype_and_bits_also_through_a_checkpoint_on_the_host(dtype, tmp_path):
    bits = torch.randint(256, (9, 3 * dtype.itemsize), dtype=torch.uint8, generator=torch.Generator())
    obs, buffer = bits.to(DEVICE).view(dtype), rbt.ReplayBuffer(8)
    buffer.extend(rbt.Step(obs[:-1], obs[1:], torch.zeros(8), obs[1:], torch.zeros(8)))
    buffer.save(tmp_path / "torch")
    rb.load(tmp_path / "torch").save(tmp_path / "host")
    for each in buffer, rbt.load(tmp_path / "host"):
        steps = each.contents()
        assert steps.obs.dtype == steps.action.dtype == dtype and each.noticed_cuts == 0
        assert (
            steps.next_obs.view(torch.uint8).tolist()
            == steps.action.view(torch.uint8).tolist()
            == bits[1:].tolist()
        )


def test_sum_from_the_newest_step_of_a_wrapped_ring_takes_one_step():
    buffer = rbt.ReplayBuffer(4)
    for time in range(6):
        buffer.add(tensors(step(time, time + 1, reward=2**time)))
    batch = buffer.get(buffer.ids(newest=1), gamma=1.0, n_step=3)
    assert (batch.reward.tolist(), batch.steps.tolist()) == ([32], [1])


def test_refused_first_write_fixes_no_layout():
    buffer = rbt.ItemBuffer(4, 2)
    with pytest.raises(ValueError, match=r"expected float32\[2, 5\], got float32\[3, 5\]"):
        buffer.add(torch.zeros(3, 5))
    with pytest.raises(rbt.NotEnoughData):
        buffer.sample(1)
    buffer.add(torch.ones(2))
    assert buffer.contents().tolist() == [1, 1]


@pytest.mark.parametrize("gamma", [torch.tensor(1.5), torch.ones(2)])
def test_tensor_that_cannot_be_a_gamma_is_refused(gamma):
    with pytest.raises(ValueError, match="gamma: expected a"):
        rbt.ReplayBuffer(4, example=step(0, 0)).sample(1, gamma=gamma)


RANKS = """
    import os, sys
    import torch, replaybank.torch as rbt

    assert "jax" not in sys.modules
    child = os.fork()
    rank = int(not child)
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    agent = torch.nn.Linear(1, 1)
    agent.replay = rbt.ItemBuffer(4)
    agent.replay.add(torch.tensor([float(rank)]))
    wrapped = torch.nn.parallel.DistributedDataParallel(agent)
    for _ in range(2):
        wrapped(agent.replay.sample(2).data).sum().backward()
    assert agent.replay.contents().tolist() == [[rank]]
    torch.distributed.barrier()
    os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_each_rank_keeps_its_own_data_under_ddp_and_none_imports_jax(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", textwrap.dedent(RANKS), tmp_path / "meeting"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr

"""Training loops over PyTorch buffers, each with every hot call, to run eagerly, compiled, captured or on `meta`."""

from dataclasses import dataclass, field

import numpy as np
import torch

import replaybank.torch as rbt
from support.streams import Rows, Steps, with_goals
from support.torch_adapter import DEVICE, to_numpy, tree_map
from support.trees import fields

ENVS = 3
GOALS = rbt.Hindsight(
    lambda achieved, desired: -(achieved - desired).abs().sum(-1),
    "geometric",
    terminated_fn=lambda achieved, desired: (achieved == desired).all(-1),
)


def tensors(tree, device=DEVICE):
    return tree_map(lambda leaf: torch.from_numpy(np.array(leaf)).to(device), tree)


def addresses(buffer):
    return {name: tensor.data_ptr() for name, tensor in buffer.state_dict().items() if name != "about"}


def assert_close(got, expected):
    """Compare records. Compiled code may round sums, discounts and weights otherwise."""
    got, expected = fields(to_numpy(got)), fields(to_numpy(expected))
    for name in expected:
        rtol = 1e-5 if name in ("reward", "discount", "weight") else 0
        torch.testing.assert_close({name: got[name]}, {name: expected[name]}, rtol=rtol, atol=0)


@dataclass(frozen=True)
class Loop:
    """A buffer with three envs, and what one turn reads from it."""

    kind: str
    options: dict
    read: dict = field(default_factory=dict)
    observe: tuple = ()

    def source(self):
        if self.kind == "ReplayBuffer":
            return Steps(ENVS, *self.observe)
        return Rows(ENVS, episodes=self.kind == "SequenceBuffer")

    def make(self, device=DEVICE, slots=6, compiled=False):
        example = tensors(self.source().example, device)
        return getattr(rbt, self.kind)(
            ENVS * slots, ENVS, example=example, seed=0, compiled=compiled, **self.options
        )

    def inputs(self, turns, device=DEVICE):
        """Yield the arguments of `turn`: writes with every kind of ending, and a `gamma` and `beta` that change."""
        source, rng = self.source(), np.random.default_rng(0)
        letters = list("." * 12 + (Steps.LETTERS if self.kind == "ReplayBuffer" else "T-"))
        for number in range(turns):
            one, many = rng.choice(letters, ENVS), rng.choice(letters, (2, ENVS))
            fraction = np.float32(1 - 1 / (number + 2))
            yield tensors((source.one(one), source.many(many), rng.random(ENVS) < 0.1, fraction), device)

    def turn(self, buffer, one, many, cuts, fraction):
        buffer.add(*one[:2], **one[2])
        buffer.extend(*many[:2], **many[2])
        read, prioritized = dict(self.read), isinstance(buffer.sampler, rbt.Prioritized)
        if self.kind != "ItemBuffer":
            buffer.cut(cuts)
        if self.kind == "ReplayBuffer":
            read["gamma"] = fraction
        if prioritized:
            read["beta"] = fraction
        batch = buffer.sample(8, **read)
        starts = batch.start if self.kind == "SequenceBuffer" else batch.ids
        if self.kind == "ReplayBuffer":
            buffer.update(batch.ids, {"n": batch.extras["n"] + 1}, reward=batch.steps, mask=~batch.done)
        else:
            buffer.update(batch.ids, {"n": batch.data["n"] + 1})
        if prioritized or isinstance(buffer.sampler, rbt.Weighted):
            buffer.exclude(starts[:3])
            buffer.update_priorities(starts, torch.arange(8, device=starts.device) + 1)
            buffer.include(starts[:3], mask=cuts)
        return batch, buffer.get(starts, **read)


EXACT = rbt.Prioritized(alpha=1.0, eps=0.0)
LOOPS = {
    "items": Loop("ItemBuffer", {"sampler": rbt.Recent(newest=12, half_life=6)}),
    "windows": Loop("SequenceBuffer", {}, {"length": 3, "boundaries": "align_end"}),
    "prioritized padded windows": Loop(
        "SequenceBuffer", {"sampler": EXACT}, {"length": 3, "boundaries": "pad"}
    ),
    "weighted items": Loop("ItemBuffer", {"sampler": rbt.Weighted()}),
    "steps": Loop("ReplayBuffer", {}),
    "prioritized stacks": Loop(
        "ReplayBuffer",
        {"sampler": EXACT, "frame_stack": 3, "episode_length": 48},
        {"n_step": 3},
        (np.float32, 3),
    ),
    "goals": Loop("ReplayBuffer", {}, {"n_step": 2, "hindsight": GOALS}, (with_goals,)),
}


def assert_runs_as_eagerly(loop, prepare, turns=12, device=DEVICE, compiled=False):
    """`prepare(function)` compiles or captures a turn. It must then do what it does eagerly, and in place."""
    plain, buffer = loop.make(device), loop.make(device, compiled=compiled)
    before, run = addresses(buffer), prepare(lambda *inputs: loop.turn(buffer, *inputs))
    for inputs in loop.inputs(turns, device):
        for got, expected in zip(run(*inputs), loop.turn(plain, *inputs), strict=True):
            assert_close(got, expected)
    torch.testing.assert_close(buffer.contents(), plain.contents(), rtol=0, atol=0)
    assert (buffer.num_added, buffer.noticed_cuts) == (plain.num_added, plain.noticed_cuts)
    assert addresses(buffer) == before
    return buffer

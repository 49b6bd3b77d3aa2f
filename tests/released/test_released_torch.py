"""PyTorch `state_dict`s and pickles of each release. Each opens with no option that its program did not give."""

import pytest
import torch
from released import recipes
from released.checks import check_rollout, check_whole, saved_ids, unpickle
from released.device_recipes import ON_TORCH, check_opened, made
from released.recipes import KEPT, MIXTURE, RECIPES, SINCE_0_2
from support import TORCH
from support.torch_adapter import DEVICE, OnTorch, to_numpy

import replaybank.torch as rbt

pytestmark = pytest.mark.parametrize("release", SINCE_0_2)
FORMS = pytest.mark.parametrize("form", ["state_dict", "pickle"])


def opened(release, form, name, module):
    """Return the unpickled module, or `module` with the kept state."""
    if form == "pickle":
        return unpickle(release, f"torch-{name}.5").to(DEVICE)
    module.load_state_dict(torch.load(KEPT / release / f"state_dicts/{name}.pt", weights_only=True))
    return module


@FORMS
@pytest.mark.parametrize("name", ON_TORCH)
def test_a_released_buffer_opens_whole_and_goes_on(release, name, form):
    check_opened(
        release, TORCH, name, OnTorch(opened(release, form, name, made(TORCH, ON_TORCH[name]).buffer))
    )


@pytest.mark.parametrize("name", ["default", "default-stacked"])
def test_a_state_of_the_default_room_replaces_what_a_buffer_holds(release, name):
    buffer = made(TORCH, ON_TORCH[name])
    ON_TORCH[name].source().play(buffer, ["..", "T."])
    check_opened(release, TORCH, name, OnTorch(opened(release, "state_dict", name, buffer.buffer)))


def test_a_released_mixture_opens_with_its_members(release):
    mixture = unpickle(release, "torch-mixture.5")
    for name, member in zip(MIXTURE, mixture.buffers, strict=True):
        check_whole(OnTorch(member.to(DEVICE)), RECIPES[name], saved_ids(release, "torch", name))
    assert mixture.sample(64, gamma=0.5).source.bincount().tolist() == [48, 16]


@FORMS
def test_a_released_rollout_buffer_finishes_the_rollout_that_it_had_begun(release, form):
    buffer = opened(release, form, "rollout", rbt.RolloutBuffer(**recipes.ROLLOUT, device=DEVICE))
    rows = recipes.rollout_rows()[6:]
    for step, mask, value in rows[3:]:
        buffer.add(step, mask, value=value)
    assert buffer.is_full()
    rollout = buffer.finish(torch.ones(6, 2, device=DEVICE), gamma=0.5, gae_lambda=1.0)
    check_rollout(to_numpy(rollout), rows, [[2, 0], [2, 1], [5, 0]])

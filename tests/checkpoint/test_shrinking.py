"""Loading many envs into a smaller capacity, where each env's oldest block is rebuilt."""

import numpy as np
import pytest
from support import HOST, NStep, Pair, Rows, Steps, Window
from support.checkpoints import PRIORITIZED, STACKS, read_manifest, stacked

import replaybank as rb
from replaybank.checkpoint import CheckpointError, verify


def wide(frames):
    """Frames so large that a block holds one or two steps, and a stack reaches back over several blocks."""
    return {"frames": np.repeat(np.int32(frames)[:, None], 400, axis=1), "nothing": np.zeros(0, np.float32)}


CASES = {
    "items": ("ItemBuffer", lambda: Rows(150, episodes=False), "-", {}),
    "rows": ("SequenceBuffer", lambda: Rows(150), "T-", {}),
    "vectors": ("ReplayBuffer", lambda: Steps(150), Steps.LETTERS, {}),
    "stacks": ("ReplayBuffer", lambda: Steps(150, stacked, depth=3), Steps.LETTERS, STACKS),
    "wide": ("ReplayBuffer", lambda: Steps(9, wide, depth=4), Steps.LETTERS, {"frame_stack": {"frames": 4}}),
}


def saved_pair(case, folder):
    """Save a buffer of 9 slots an env, in which one env is empty, one has two steps and most have wrapped."""
    kind, make_source, letters, options = CASES[case]
    source, rng = make_source(), np.random.default_rng(0)
    envs = source.num_envs
    pair = Pair.make(HOST, kind, 9 * envs, envs, example=source.example, sampler=PRIORITIZED, **options)
    text = rng.choice(list("." * 3 * len(letters) + letters), (12, envs))
    text[:, 1], text[2:, 2] = "-", "-"
    source.extend(pair, text, priority=rng.random(text.shape, np.float32))
    pair.buffer.save(folder)
    return pair, source


@pytest.mark.parametrize("case", CASES)
def test_each_env_keeps_its_newest_steps_at_every_capacity(case, tmp_path):
    pair, source = saved_pair(case, tmp_path)
    for slots in 8, 5, 3, 1:
        pair.buffer, pair.model.slots = rb.load(tmp_path, capacity=slots * source.num_envs, cut=False), slots
        for entries in pair.model.envs:
            del entries[:-slots]
        pair.check_contents()
    source.add(pair, "." * source.num_envs)
    pair.check_contents()
    if case != "items":
        pair.check_get(Window(1) if case == "rows" else NStep(1))


def test_damage_in_a_block_that_is_rebuilt_names_its_file(tmp_path):
    saved_pair("stacks", tmp_path)
    path = tmp_path / read_manifest(tmp_path)["steps"][0]["name"]
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
        rb.load(tmp_path, capacity=150)


def test_a_save_over_one_with_other_envs_is_whole(tmp_path):
    for case in "items", "wide", "rows":
        pair, _ = saved_pair(case, tmp_path)
        verify(tmp_path)
        pair.buffer = rb.load(tmp_path)
        pair.check_contents()

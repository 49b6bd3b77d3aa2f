"""Chunks: each field at offsets of its own, padded inside its episode."""

import collections
import itertools

import numpy as np
import pytest
from support import HOST, Chunk, assert_drawn_evenly, assert_same, chain, stack
from support.filled import empty, filled, rows_of, samplers
from support.mixtures import mix
from support.pair import id_tuples

import replaybank as rb

EPISODES = range(5), range(10, 15)
OFFSETS = {
    "SequenceBuffer": {"": [1, -1], "n": range(-2, 4), "state": 0, "state/1": [3, 3, -20, 0]},
    "ReplayBuffer": {
        "": [2],
        "obs": [-1, 0],
        "obs/pixels": [0, 4, -3, 4],
        "next_obs/pixels": range(-1, 2),
        "action": range(-1, 15),
        "reward": 0,
        "terminated": [0, 1],
        "truncated": 1,
        "extras/state": -1,
    },
}
KINDS = list(OFFSETS)


def chunk_at(buffer, place, offsets, **options):
    chunks = buffer.get_chunks(buffer.ids()[place], offsets, **options)
    return {path: (chunks.data[path].tolist(), chunks.valid[path].tolist()) for path in offsets}


def test_offsets_outside_the_episode_repeat_its_edge_or_give_zeros(runtime):
    buffer, offsets = rows_of(runtime, *EPISODES), {"obs": [-1, 0], "action": range(-1, 3)}
    assert chunk_at(buffer, 0, offsets) == {"obs": ([0, 0], [0, 1]), "action": ([0, 0, 1, 2], [0, 1, 1, 1])}
    assert chunk_at(buffer, 4, offsets) == {"obs": ([3, 4], [1, 1]), "action": ([3, 4, 4, 4], [1, 1, 0, 0])}
    assert chunk_at(buffer, 4, offsets, pad="zero")["action"] == ([3, 4, 0, 0], [1, 1, 0, 0])
    assert chunk_at(buffer, 5, offsets)["obs"] == ([10, 10], [0, 1])


def test_a_margin_leaves_only_steps_that_have_it(runtime):
    buffer = rows_of(runtime, EPISODES[0])
    drawn = buffer.sample_chunks(2000, {"action": range(-1, 3)}, margin=(0, 1)).data["action"]
    assert_drawn_evenly(map(tuple, drawn.tolist()), [(0, 0, 1, 2), (0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 4)])


def test_overwritten_steps_are_padding(runtime):
    buffer = rows_of(runtime, *EPISODES, capacity=8)
    assert chunk_at(buffer, 0, {"obs": range(-2, 1)}) == {"obs": ([2, 2, 2], [0, 0, 1])}


def test_obs_past_the_last_step_is_padding_and_not_the_final_observation(runtime):
    steps = chain(1, 2, 3, terminated=True)
    buffer = runtime.ReplayBuffer(4, example=steps[0])
    buffer.extend(stack(steps))
    both = chunk_at(buffer, 1, {"obs": [0, 1], "next_obs": [0, 1]})
    assert both == {"obs": ([2, 2], [1, 0]), "next_obs": ([3, 3], [1, 0])}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pad", ["edge", "zero"])
def test_every_slot_reads_as_in_the_model(runtime, kind, pad):
    pair = filled(runtime, kind, rb.Prioritized())
    assert not pair.check_get(Chunk(OFFSETS[kind], pad), beta=0.7).mask.all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampler", list(samplers()))
@pytest.mark.parametrize("margin", [(0, 0), (1, 1)])
def test_draws_follow_the_sampler_among_the_steps_with_the_margin(runtime, kind, sampler, margin):
    assert filled(runtime, kind, samplers()[sampler]).check_sample(Chunk(OFFSETS[kind], margin=margin))


@pytest.mark.parametrize("sampler", list(samplers()))
@pytest.mark.parametrize("period", [1, 2, 3])
def test_every_margin_draws_as_in_the_model(sampler, period):
    pair = filled(HOST, "SequenceBuffer", samplers(period)[sampler])
    for margin in itertools.product(range(5), repeat=2):
        pair.check_sample(Chunk({"n": [-1, 2]}, margin=margin), 300)


@pytest.mark.parametrize("margin", [(0, 0), (2, 0), (1, 2), (5, 5)])
def test_ids_lists_the_steps_that_have_a_margin(runtime, margin):
    pair = filled(runtime, "SequenceBuffer", rb.Uniform(period=2))
    wanted = pair.model.with_margin(*margin)
    assert id_tuples(pair.buffer.ids(margin=margin)) == [entry.id for entry in wanted]
    newest = pair.entries(pair.buffer.ids(newest=4))
    assert pair.entries(pair.buffer.ids(newest=4, margin=margin)) == [
        e if e in wanted else None for e in newest
    ]


def test_a_stale_id_gives_an_empty_chunk(runtime):
    pair, source = empty(runtime, "ReplayBuffer", rb.Uniform(), 4, None)
    source.play(pair, "....")
    ids = pair.buffer.ids()
    source.play(pair, "..")
    assert pair.check_get(Chunk({"obs": [0, 2, 3]}), ids).mask.tolist() == [False, False, True, True]


def test_chunks_equal_lerobots_rule(runtime):
    """LeRobot clamps each index to its episode's range, and sets `is_pad` where that changed it."""
    lengths, deltas = [1, 7, 3], [-3, -1, 0, 1, 5]
    ends = np.cumsum(lengths).tolist()
    ranges = [range(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    buffer = rows_of(runtime, *ranges)
    chunks = buffer.get_chunks(buffer.ids(), {"action": deltas})
    wanted = [[index + delta for delta in deltas] for own in ranges for index in own]
    owners = [own for own in ranges for _ in own]
    assert chunks.data["action"].tolist() == [
        [max(own.start, min(own.stop - 1, index)) for index in row]
        for row, own in zip(wanted, owners, strict=True)
    ]
    is_pad = [[index not in own for index in row] for row, own in zip(wanted, owners, strict=True)]
    assert (~chunks.valid["action"]).tolist() == is_pad


def test_chunks_equal_diffusion_policys_rule(runtime):
    """Its windows start from `-pad_before` to `L - length + pad_after`, and repeat the edge frames."""
    length, pad_before, pad_after = 16, 1, 7
    episodes, wanted = [range(20), range(100, 107), range(200, 208), range(300, 312)], []
    for episode in episodes:
        padded = np.pad(episode, (pad_before, pad_after), "edge").tolist()
        wanted += [padded[start : start + length] for start in range(len(padded) - length + 1)]
    buffer = rows_of(runtime, *episodes, capacity=50)
    chunks = buffer.get_chunks(buffer.ids(margin=(0, 7)), {"action": range(-1, 15)})
    assert chunks.data["action"].tolist() == wanted


def test_paths_reach_into_any_container_and_keys_may_hold_dots_and_slashes(runtime):
    Arm = collections.namedtuple("Arm", "angle grip")
    row = {"images.top": np.int32(1), "a/b": np.int32(2), "arms": [Arm(np.int32(3), np.int32(4))]}
    buffer = runtime.SequenceBuffer(2, example=row)
    buffer.add(row)
    data = buffer.sample_chunks(1, dict.fromkeys(["images.top", "a/b", "arms/0/grip", "arms/0"], 0)).data
    one = [np.int32([n]) for n in range(5)]
    assert_same(
        data, {"images.top": one[1], "a/b": one[2], "arms/0/grip": one[4], "arms/0": Arm(one[3], one[4])}
    )


def test_the_empty_path_is_the_whole_row_even_if_a_key_is_empty(runtime):
    buffer = runtime.SequenceBuffer(2, example={"": np.int32(0)})
    buffer.add({"": np.int32(7)})
    assert_same(buffer.sample_chunks(1, {"": 0}).data, {"": {"": np.int32([7])}})


def test_offsets_may_be_arrays(runtime):
    offsets = {"obs": np.arange(-1, 1), "action": np.int64(1)}
    assert chunk_at(rows_of(runtime, *EPISODES), 1, offsets) == {"obs": ([0, 1], [1, 1]), "action": (2, True)}


def test_a_mixture_gives_chunks_of_each_member_and_reads_them_again(runtime):
    mixture = mix([rows_of(runtime, episode) for episode in EPISODES], [0.25, 0.75])
    offsets = {"obs": [0, 1], "action": -1}
    chunks = mixture.sample_chunks(400, offsets, margin=(1, 1))
    assert np.bincount(chunks.source).tolist() == [100, 300]
    first = chunks.data["obs"][:, 0]
    assert_drawn_evenly(first - 10 * chunks.source, [1, 2, 3])
    assert (chunks.data["obs"][:, 1] == first + 1).all() and (chunks.data["action"] == first - 1).all()
    assert_same(mixture.get_chunks(chunks.ids, offsets), chunks)
    assert mixture.can_sample(margin=(2, 2)) and not mixture.can_sample(margin=(2, 3))


@pytest.mark.parametrize(
    ("offsets", "options", "error", "message"),
    [
        ({"actions": 0}, {}, ValueError, "got 'actions'. The fields are 'action', 'obs'"),
        ({"obs/x": 0}, {}, ValueError, "got 'obs/x'"),
        ({0: 0}, {}, TypeError, "offsets: expected paths"),
        ({}, {}, ValueError, "at least one path"),
        ([0, 1], {}, TypeError, "offsets: expected a dict"),
        ({"obs": []}, {}, ValueError, r"offsets\['obs'\]: expected at least one offset"),
        ({"obs": range(0)}, {}, ValueError, "at least one offset"),
        ({"obs": [0, 0.1]}, {}, TypeError, r"offsets\['obs'\]\[1\]: expected an integer, got 0.1"),
        ({"obs": 0.5}, {}, TypeError, "expected an integer"),
        ({"obs": [True]}, {}, TypeError, "expected an integer"),
        ({"obs": [[0]]}, {}, TypeError, "expected an integer"),
        ({"obs": {0, 1}}, {}, TypeError, "expected an integer"),
        ({"obs": [2**40]}, {}, ValueError, "expected an integer from"),
        ({"obs": range(10**30)}, {}, ValueError, "at most 1,048,576 offsets"),
        ({"obs": 0}, {"pad": "zeros"}, ValueError, "pad: expected one of 'edge', 'zero'"),
        ({"obs": 0}, {"margin": 1}, TypeError, "margin: expected two counts"),
        ({"obs": 0}, {"margin": (-1, 0)}, ValueError, r"margin\[0\]"),
        ({"obs": 0}, {"margin": (10, 10)}, ValueError, "the 20 slots of an env"),
        ({"obs": 0}, {"beta": 0.5}, ValueError, "beta: expected a buffer with"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(runtime, offsets, options, error, message):
    buffer, twin = rows_of(runtime, range(3)), rows_of(runtime, range(3))
    with pytest.raises(error, match=message):
        buffer.sample_chunks(4, offsets, **options)
    if not runtime.is_jax:
        assert_same(buffer.sample_chunks(16, {"": 0}), twin.sample_chunks(16, {"": 0}))


def test_a_path_with_two_meanings_is_refused(runtime):
    row = {"a/b": np.int32(0), "a": {"b": np.int32(0)}}
    buffer = runtime.SequenceBuffer(2, example=row)
    buffer.add(row)
    with pytest.raises(ValueError, match="a path with one meaning"):
        buffer.sample_chunks(1, {"a/b": 0})


def test_a_margin_that_no_step_has_draws_nothing(runtime):
    buffer = rows_of(runtime, *EPISODES)
    assert not buffer.can_sample(margin=(2, 3))
    with pytest.raises(rb.NotEnoughData):
        buffer.sample_chunks(1, {"obs": 0}, margin=(2, 3))
    with pytest.raises(ValueError, match="margin: expected it alone"):
        buffer.can_sample(2, margin=(0, 1))


def test_a_read_too_large_for_memory_is_refused(runtime):
    buffer, offsets = rows_of(runtime, *EPISODES), {"obs": range(2**19)}
    with pytest.raises(ValueError, match="batch_size: expected data that fits"):
        buffer.sample_chunks(2**30, offsets)
    with pytest.raises(ValueError, match="ids: expected data that fits"):
        buffer.get_chunks(np.tile(buffer.ids(), (2**18, 1)), offsets)

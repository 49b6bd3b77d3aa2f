"""`ReplayDataset` of chunks, and in epochs."""

import numpy as np
import pytest
import torch
from support import HOST
from support.filled import rows_of
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank.integrations.torch import ReplayDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")

OFFSETS = {"obs": 0, "action": [0, 1]}
WITH_MARGIN = [*range(19), *range(100, 111)]


def demonstrations(**options):
    return rows_of(HOST, range(20), range(100, 112), capacity=32, **options)


def epochs(buffer, batch_size=4, **options):
    return ReplayDataset(buffer, batch_size, offsets=OFFSETS, margin=(0, 1), replacement=False, **options)


def one_pass(batches):
    return [number for chunks in batches for number in chunks.data["obs"][chunks.mask].tolist()]


def test_offsets_give_chunks_of_tensors():
    (chunks,) = ReplayDataset(demonstrations(), 8, 1, offsets=OFFSETS, margin=(0, 1))
    assert torch.equal(chunks.data["action"][:, 1], chunks.data["obs"] + 1) and chunks.valid["action"].all()


@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["none", "new", "persistent"],
)
def test_each_pass_has_each_allowed_step_once_in_a_new_order(workers):
    options = {"multiprocessing_context": "fork", "timeout": 120} if workers else {}
    loader = DataLoader(epochs(demonstrations()), None, **workers, **options)
    first, second = one_pass(loader), one_pass(loader)
    assert sorted(first) == sorted(second) == WITH_MARGIN and first != second and len(loader) == 8


@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 4), (4, 7), (7, 1), (7, 2), (40, 3)])
def test_ranks_divide_the_steps_and_have_equally_many_batches(world_size, batch_size):
    ranks = [
        epochs(demonstrations(seed=r), batch_size, rank=r, world_size=world_size) for r in range(world_size)
    ]
    parts = []
    for epoch in (0, 1):
        for dataset in ranks:
            dataset.set_epoch(epoch)
        passes = [list(dataset) for dataset in ranks]
        assert {len(batches) for batches in passes} == {len(ranks[0])}
        assert all(0 < len(chunks.mask) <= batch_size for batches in passes for chunks in batches)
        if batch_size > 1 and world_size < 30:
            assert all(chunks.mask.all() for batches in passes for chunks in batches)
        parts.append([sorted(one_pass(batches)) for batches in passes])
        assert sorted(number for part in parts[-1] for number in part) == WITH_MARGIN
    assert parts[0] != parts[1]


def test_the_rank_is_that_of_torch_distributed(monkeypatch):
    for name, value in (("is_initialized", True), ("get_rank", 2), ("get_world_size", 3)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    buffer = demonstrations()
    assert one_pass(epochs(buffer)) == one_pass(epochs(buffer, rank=2, world_size=3))
    assert len(one_pass(epochs(buffer))) == 10


def test_an_epoch_of_windows_keeps_to_the_boundaries_and_the_period_but_not_to_priorities():
    buffer = demonstrations(sampler=rb.Prioritized(period=5))
    buffer.update_priorities(buffer.ids(), np.arange(32.0))
    (windows,) = ReplayDataset(buffer, 32, length=6, boundaries="within", replacement=False)
    assert sorted(windows.data["obs"][:, 0].tolist()) == [0, 5, 10, 100, 105] and (windows.weight == 1).all()


def test_an_epoch_of_items_or_transitions_has_them_all():
    items, steps, numbers = rb.ItemBuffer(5), rb.ReplayBuffer(5), np.arange(5)
    items.extend(numbers)
    steps.extend(rb.Step(numbers, numbers, numbers, numbers + 1, numbers < 0))
    got = [batch.data for batch in ReplayDataset(items, 2, replacement=False)]
    assert list(map(len, got)) == [2, 2, 1] and sorted(torch.cat(got).tolist()) == [0, 1, 2, 3, 4]
    (batch,) = ReplayDataset(steps, 8, replacement=False, gamma=1.0, n_step=2)
    assert sorted(batch.reward.tolist()) == [1, 3, 4, 5, 7]
    assert list(ReplayDataset(rb.ItemBuffer(5), 2, replacement=False)) == []


def test_options_that_contradict_each_other_are_refused():
    buffer = demonstrations()
    for make, error, message in (
        (lambda: epochs(buffer, num_batches=3), ValueError, "num_batches: expected None"),
        (lambda: epochs(rb.Mixture([buffer], [1])), ValueError, "replacement: expected True for a Mixture"),
        (lambda: epochs(buffer, rank=0), ValueError, "both or neither"),
        (lambda: epochs(buffer, rank=2, world_size=2), ValueError, "rank: expected"),
        (
            lambda: ReplayDataset(buffer, 1, length=1, rank=0, world_size=2),
            ValueError,
            "only with replacement",
        ),
        (lambda: ReplayDataset(buffer, 1, offsets=OFFSETS, length=2), TypeError, "sample_chunks"),
        (lambda: ReplayDataset(rb.ItemBuffer(1), 1, offsets=OFFSETS), TypeError, "got an ItemBuffer"),
    ):
        with pytest.raises(error, match=message):
            make()

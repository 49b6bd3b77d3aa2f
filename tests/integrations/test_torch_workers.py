"""DataLoader workers never serve a copy of a buffer that the main process has changed since."""

import copy
import itertools
import multiprocessing
import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank.integrations.torch import ReplayDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This process got its")

CHANGES = {
    "add": lambda buffer: buffer.add(1),
    "extend": lambda buffer: buffer.extend(np.ones(4, int)),
    "update": lambda buffer: buffer.update(buffer.ids(), np.ones(4, int)),
    "priorities": lambda buffer: buffer.update_priorities(buffer.ids(), np.arange(4.0)),
    "exclude": lambda buffer: buffer.exclude(buffer.ids_at(0)),
    "clear": lambda buffer: buffer.clear(),
}


def zeros(**options):
    buffer = rb.ItemBuffer(4, sampler=rb.Prioritized(), **options)
    buffer.extend(np.zeros(4, int))
    return buffer


def loader(dataset, start="fork", **options):
    return DataLoader(dataset, None, num_workers=1, multiprocessing_context=start, timeout=120, **options)


def values(batches, count=5):
    """Five batches are more than a worker draws ahead."""
    return {value for batch in itertools.islice(batches, count) for value in batch.data.tolist()}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_a_pass_is_an_error_that_names_shared(change):
    buffer = zeros()
    batches = iter(loader(ReplayDataset(buffer, 2)))
    assert values(batches) == {0}
    CHANGES[change](buffer)
    with pytest.raises(RuntimeError, match="shared=True"):
        values(batches)


@pytest.mark.parametrize(
    ("start", "options"), [("fork", {"num_batches": 2}), ("spawn", {"replacement": False})]
)
def test_persistent_workers_serve_passes_until_the_buffer_changes(start, options):
    buffer = zeros()
    passes = loader(ReplayDataset(buffer, 2, **options), start, persistent_workers=True)
    assert values(passes) == values(passes) == {0}
    buffer.add(1)
    with pytest.raises(RuntimeError, match="shared=True"):
        next(iter(passes))


def test_workers_of_every_dataset_notice_a_change_of_a_mixtures_member_or_a_folder(tmp_path):
    buffer = zeros(folder=tmp_path / "steps")
    sources = buffer, rb.Mixture([zeros(), buffer], [0.5, 0.5])
    running = [iter(loader(ReplayDataset(source, 2))) for source in sources]
    buffer.add(1)
    for batches in running:
        with pytest.raises(RuntimeError, match="shared=True"):
            values(batches)


def test_workers_of_a_buffer_that_is_still_empty_name_shared():
    with pytest.raises(rb.NotEnoughData, match="shared=True"):
        values(loader(ReplayDataset(rb.ItemBuffer(4), 2, replacement=False)))


def test_new_workers_see_what_was_written_between_passes():
    buffer = zeros()
    dataset = ReplayDataset(buffer, 2, num_batches=2)
    assert values(loader(dataset)) == {0}
    buffer.extend(np.ones(4, int))
    for each in dataset, copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset)):
        assert values(loader(each)) == {1}


def test_reads_saves_and_writes_to_other_copies_do_not_stop_workers(tmp_path):
    buffer = zeros()
    batches = iter(loader(ReplayDataset(buffer, 2)))
    buffer.sample(2)
    buffer.save(tmp_path / "saved")
    copy.deepcopy(buffer).add(1)
    child = multiprocessing.get_context("fork").Process(target=buffer.update, args=[buffer.ids()[0], 1])
    child.start()
    child.join()
    assert (child.exitcode, values(batches)) == (0, {0})


def test_workers_of_a_shared_buffer_see_later_writes():
    buffer = zeros(shared=True, example=0)
    batches = iter(loader(ReplayDataset(buffer, 2)))
    buffer.extend(np.ones(4, int))
    values(batches)
    assert values(batches) == {1}


def test_a_worker_sends_the_small_tensors_of_each_dtype_in_one_storage():
    item = {"a": np.float32(1), "b": np.float32([2, 3, 4]), "large": np.full(1 << 17, 5, np.float32)}
    buffer = rb.ItemBuffer(1)
    buffer.add(item)
    (batch,) = loader(ReplayDataset(buffer, 2, num_batches=1))
    for key, value in item.items():
        np.testing.assert_array_equal(batch.data[key].numpy(), np.stack([value, value]), strict=True)
    a, b, large = (batch.data[key].untyped_storage().data_ptr() for key in item)
    assert a == b != large
    assert all(tensor.data_ptr() % 64 == 0 for tensor in batch.data.values())

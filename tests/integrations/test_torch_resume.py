"""`ReplayDataset`'s seed, its count of epochs, and resuming within one."""

import copy
import itertools
import json
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank.integrations.torch import ReplayDataset

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork", "ignore:This DataLoader will create", "ignore:'set_vital'"
)

FORKED = {"multiprocessing_context": "fork", "timeout": 120}
WORKERS = {
    "none": {},
    "new": {"num_workers": 2, **FORKED},
    "persistent": {"num_workers": 3, "persistent_workers": True, **FORKED},
}
any_workers = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


def numbers(count=30, first=0, **options):
    buffer = rb.ItemBuffer(count, **options)
    buffer.extend(np.arange(first, first + count))
    return buffer


def dataset(buffer=None, seed=5, batch_size=4, **options):
    options = options if "num_batches" in options else {"replacement": False, **options}
    return ReplayDataset(numbers() if buffer is None else buffer, batch_size, seed=seed, **options)


def rows(batches, count=None):
    return [batch.data.tolist() for batch in itertools.islice(batches, count)]


def passes(loader, count):
    return [rows(loader) for _ in range(count)]


def stored(state):
    return json.loads(json.dumps(state))


@any_workers
@pytest.mark.parametrize("options", [{}, {"num_batches": 7}], ids=["epochs", "draws"])
def test_batches_depend_only_on_the_seed_and_the_epoch(workers, options):
    expected = passes(dataset(**options), 4)
    assert len({str(each) for each in [*expected, rows(dataset(seed=6, **options))]}) == 5
    torch.manual_seed(1)
    source = dataset(**options)
    loader = DataLoader(source, None, **workers)
    assert passes(loader, 2) == expected[:2]
    assert rows(loader, 1) == expected[2][:1], "a pass that is left early counts"
    assert rows(loader) == expected[3]
    source.set_epoch(1)
    assert passes(loader, 2) == expected[1:3]
    assert rows(source) == expected[3]


def test_spawned_workers_count_epochs_too():
    loader = DataLoader(dataset(), None, num_workers=1, multiprocessing_context="spawn", timeout=300)
    assert [rows(loader), rows(loader.dataset)] == passes(dataset(), 2)


def test_the_default_seed_is_the_buffers_and_a_given_one_leaves_the_buffers_draws_alone():
    first, same, other = (rows(dataset(numbers(seed=seed), None)) for seed in (1, 1, 2))
    assert first == same != other
    assert rows(dataset(seed=None)) != rows(dataset(seed=None))
    buffer = numbers(seed=1)
    rows(dataset(buffer, num_batches=3))
    assert buffer.sample(9).data.tolist() == numbers(seed=1).sample(9).data.tolist()


def test_ranks_with_one_seed_draw_different_batches(monkeypatch):
    first = rows(dataset(num_batches=3))
    monkeypatch.setenv("RANK", "1")
    assert rows(dataset(num_batches=3)) != first


@pytest.mark.parametrize("taken", [0, 3, 8])
@pytest.mark.parametrize("options", [{}, {"num_batches": 8}], ids=["epochs", "draws"])
def test_an_unseeded_dataset_resumes_where_it_was(taken, options):
    source = dataset(seed=None, **options)
    rows(source)
    batches = iter(source)
    rows(batches, taken)
    resumed = dataset(seed=None, **options)
    resumed.load_state_dict(state := stored(source.state_dict()))
    assert state["epoch"] == 1 and resumed.state_dict() == state
    resumed.set_epoch(1)  # As a training loop does at its top.
    iter(resumed)
    assert passes(resumed, 2) == [rows(batches), rows(source)]
    assert source.state_dict()["epoch"] == 3


@any_workers
def test_workers_go_on_from_a_position_that_the_main_process_loaded(workers):
    source, resumed = dataset(seed=None), dataset(seed=None)
    batches = iter(source)
    rows(batches, 3)
    loader = DataLoader(resumed, None, **workers)
    rows(loader)
    resumed.load_state_dict(source.state_dict())
    assert passes(loader, 2) == [rows(batches), rows(source)]
    assert resumed.state_dict() == source.state_dict()


def test_another_epoch_than_the_loaded_one_begins_at_its_start():
    source, resumed = dataset(), dataset()
    rows(source, 3)
    resumed.load_state_dict(source.state_dict())
    resumed.set_epoch(1)
    assert rows(resumed) == passes(dataset(), 2)[1]


def test_a_position_belongs_to_the_steps_that_its_epoch_began_with():
    buffer = numbers(sampler=rb.Weighted())
    source = dataset(buffer)
    batches = iter(source)
    rows(batches, 2)
    buffer.exclude(buffer.ids()[:1])
    state, resumed = source.state_dict(), dataset(numbers(sampler=rb.Weighted()))
    with pytest.raises(ValueError, match="this dataset of 29 steps"):
        dataset(buffer).load_state_dict(state)
    resumed.load_state_dict(state)
    assert rows(resumed) == rows(batches)


def test_ranks_that_resume_draws_from_the_position_of_one_draw_different_batches(monkeypatch):
    state, drawn = dataset(seed=None, num_batches=3).state_dict(), []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        (resumed := dataset(seed=None, num_batches=3)).load_state_dict(state)
        drawn.append(rows(resumed))
    assert drawn[0] != drawn[1]


def test_the_main_process_does_not_guess_how_far_its_workers_are():
    source = dataset(numbers(400))
    rows(DataLoader(source, None, **WORKERS["new"]), 2)
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        source.state_dict()


def test_ranks_divide_each_epoch_anew_and_all_resume_from_the_position_of_one():
    ranks = [dataset(seed=None, rank=rank, world_size=2) for rank in range(2)]
    parts = [[sorted(itertools.chain(*rows(each))) for each in ranks] for _ in range(2)]
    assert parts[0] != parts[1] and all(sorted(one + other) == list(range(30)) for one, other in parts)
    running = list(map(iter, ranks))
    for batches in running:
        rows(batches, 2)
    state = ranks[0].state_dict()
    for rank, batches in enumerate(running):
        resumed = dataset(seed=None, rank=rank, world_size=2)
        resumed.load_state_dict(state)
        assert rows(resumed) == rows(batches)
    with pytest.raises(ValueError, match="a rank with another seed"):
        dataset(seed=9, rank=1, world_size=2).load_state_dict(state)


def test_copies_and_child_processes_count_their_own_epochs():
    source, expected = dataset(), passes(dataset(), 3)
    loader = DataLoader(source, None, **WORKERS["new"])
    rows(loader)
    assert rows(copy.deepcopy(source)) == rows(pickle.loads(pickle.dumps(source))) == expected[1]

    def train():
        assert passes(loader, 2) == expected[1:]

    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    assert child.exitcode == 0 and rows(loader) == expected[1]


def test_a_position_from_another_setting_is_refused_and_changes_nothing():
    source = dataset()
    rows(source, 2)
    state = source.state_dict()
    for make, given, message in (
        (lambda: dataset(numbers(31)), state, "this dataset of 31 steps.*another dataset of 30"),
        (lambda: dataset(numbers(first=1)), state, "as many steps but other values"),
        (lambda: dataset(rank=0, world_size=2), state, r"2 ranks, got one with 1.*set_epoch\(0\)"),
        (lambda: dataset(batch_size=5), state, "batch_size=5, got one with 4"),
        (lambda: dataset(num_batches=3), state, "replacement=True"),
        (dataset, {**state, "workers": 2}, "0 DataLoader workers, got one with 2"),
        (dataset, {**state, "batch": -1}, r"state\['batch'\]"),
        (dataset, {"model": 1}, r"state_dict\(\) gave, got the keys \['model'\]"),
    ):
        with pytest.raises(ValueError, match=message):
            (other := make()).load_state_dict(given)
        assert rows(other) == rows(make())


@any_workers
@pytest.mark.parametrize("taken", [0, 7, 8, None])
def test_a_stateful_data_loader_resumes_unseeded_epochs(workers, taken):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader, resumed = (stateful(dataset(seed=None), None, **workers) for _ in range(2))
    rows(loader)
    batches = iter(loader)
    rows(batches, taken)
    state = copy.deepcopy(loader.state_dict())
    expected = [*([] if taken is None else [rows(batches)]), *passes(loader, 2)]
    resumed.load_state_dict(state)
    assert passes(resumed, len(expected)) == expected


@any_workers
def test_a_run_that_is_resumed_again_and_again_has_the_batches_of_an_unbroken_one(workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    got, state = [], {}
    for count in (3, 1, None):
        loader = stateful(dataset(), None, **workers)
        loader.load_state_dict(state)
        loader.dataset.set_epoch(2)  # As a training loop does at its top.
        got += rows(loader, count)
        state = copy.deepcopy(loader.state_dict())
    assert [got, rows(loader)] == passes(dataset(), 4)[2:]


@any_workers
@pytest.mark.parametrize("seed", [None, 1])
def test_a_stateful_data_loader_resumes_draws_from_a_mixture(workers, seed):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    mixtures = (rb.Mixture([numbers(), numbers(first=50)], [0.3, 0.7]) for _ in range(2))
    loader, resumed = (stateful(dataset(each, seed, num_batches=9), None, **workers) for each in mixtures)
    batches = iter(loader)
    rows(batches, 1)
    resumed.load_state_dict(copy.deepcopy(loader.state_dict()))
    assert rows(resumed) == rows(batches)

"""A shard goes on answering while it saves, and its checkpoint and ledger hold one moment."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from support.services import PATIENCE, kill_shard, until

import replaybank as rb
from replaybank.checkpoint import files
from replaybank.distributed import ReplayService
from replaybank.distributed.shard_folder import ShardFolder

OPTIONS = {"example": 0, "sampler": rb.Prioritized(), "save_every": None}


def start(folder, **options):
    return ReplayService(rb.SequenceBuffer, 1000, folder=folder, **OPTIONS | options)


@contextmanager
def held(monkeypatch, owner, name):
    """Make a function wait at its start until the block ends."""
    function, gate = getattr(owner, name), SimpleNamespace(reached=threading.Event(), calls=0)
    is_open = threading.Event()

    def waiting(*args):
        gate.calls += 1
        gate.reached.set()
        assert is_open.wait(PATIENCE)
        return function(*args)

    monkeypatch.setattr(owner, name, waiting)
    try:
        yield gate
    finally:
        is_open.set()


@pytest.mark.parametrize("call", ["save", "durable"])
def test_shard_on_ray_answers_during_a_save_and_restarts_from_its_moment(serve, tmp_path, call):
    service = serve(rb.SequenceBuffer, 1000, folder=tmp_path / "replay", writers=2, **OPTIONS)
    reached, go = tmp_path / "reached", tmp_path / "go"

    def hold_saves(_):
        from replaybank.checkpoint import files

        commit = files.commit
        files.commit = lambda *args: (reached.touch(), until(go.exists), commit(*args))

    ray.get(service._shards[0].actor.__ray_call__.remote(hold_saves), timeout=PATIENCE)
    saver, other = service.writer(0), service.writer(1)
    saver.extend(np.arange(3))
    other.extend(np.arange(10, 13))
    other.flush()
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(saver.save if call == "save" else lambda: saver.flush(durable=True))
        try:
            until(reached.exists)
            other.extend(np.arange(13, 18))
            other.flush()
            assert set(other.sample(500, 1).data[:, 0]) == {*range(3), *range(10, 18)}
            assert not saving.done()
        finally:
            go.touch()
        saving.result(PATIENCE)

    kill_shard(service, 0)
    other.add(18)
    with pytest.warns(RuntimeWarning, match="lost the 5 steps"):
        assert other.contents().tolist() == [0, 1, 2, 10, 11, 12, 18]


def test_checkpoint_has_nothing_that_came_after_its_snapshot_and_the_next_has_it_all(
    local_ray, tmp_path, monkeypatch
):
    service = start(tmp_path)
    service.extend(np.arange(1000), priority=np.full(1000, 2))
    ids, shard = service.ids(), local_ray.actors[0].instance
    # The save waits before it has read a step.
    with held(monkeypatch, ShardFolder, "_write") as gate:
        shard.poll("ticket", "save", None)
        assert gate.reached.wait(PATIENCE)
        service.extend(np.arange(1000, 1020), priority=np.full(20, 3))
        service.update_priorities(ids[500:501], [9])
        service.update(ids[600:601], np.array([-1]))
        later = service.contents().tolist()
    until(lambda: shard.poll("ticket", "save", None)[0])

    saved = rb.load(tmp_path / "shard-0/buffer")
    assert saved.contents().tolist() == list(range(1000))
    assert set(saved.priorities(saved.ids())) == {2}
    assert later == [*range(20, 600), -1, *range(601, 1020)]
    assert shard._unsaved
    service.close()
    assert start(tmp_path).contents().tolist() == later


@pytest.mark.parametrize("rows", [0, 3])
def test_ledger_names_a_checkpoint_before_that_replaces_the_old_one(local_ray, tmp_path, monkeypatch, rows):
    service, commit = start(tmp_path), files.commit
    service.extend(np.arange(rows))

    def last_act(*args):
        commit(*args)
        raise OSError("killed")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(files, "commit", last_act)
        service.save()
    local_ray.kill_all()
    assert start(tmp_path).contents().tolist() == list(range(rows))


@pytest.mark.parametrize("place", [(files, "commit"), (ShardFolder, "_write")], ids=["checkpoint", "ledger"])
def test_failed_save_raises_keeps_the_old_checkpoint_and_stays_due(local_ray, tmp_path, monkeypatch, place):
    service = start(tmp_path)
    service.add(0)
    service.save()
    service.add(1)

    def full(*_):
        raise OSError("no space")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(*place, full)
        service.flush(durable=True)
    assert local_ray.actors[0].instance._unsaved
    local_ray.kill_all()
    assert start(tmp_path).contents().tolist() == [0]


def test_slow_save_gives_an_error_in_time_and_those_who_wait_share_the_next(local_ray, tmp_path, monkeypatch):
    service = start(tmp_path)
    hasty = service.writer(0, timeout=0.05)
    with held(monkeypatch, files, "commit") as gate:
        for row in range(4):
            hasty.add(row)
            with pytest.raises(ConnectionError, match="did not finish saving within"):
                hasty.flush(durable=True)
            assert gate.reached.wait(PATIENCE)
    local_ray.kill_all()
    assert gate.calls == 2
    assert start(tmp_path).contents().tolist() == [0, 1, 2, 3]

"""Killed writers, killed shards and silent shards. Every step is unique, so losses and doubles can be counted."""

import os
import signal
import time
import warnings
from collections import Counter

import numpy as np
import pytest
import ray
from support.services import PATIENCE, chain, frozen_shard, kill_shard, link, until

import replaybank as rb
from replaybank.distributed import sender


def test_run_with_a_killed_writer_and_a_killed_shard_keeps_every_acknowledged_step_once(serve, tmp_path):
    service = serve(rb.ReplayBuffer, 40_000, example=link(0), writers=2, shards=2, folder=tmp_path / "replay")
    rounds, size = 24, 50

    @ray.remote(num_cpus=0, max_retries=0)
    def write(writer, first, log, hold):
        """Log what is acknowledged. Halfway, with writes under way, wait until `hold` exists."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for start in range(first, first + rounds * size, size):
                for obs in range(start, start + size):
                    writer.add(link(obs))
                if start == first + rounds // 2 * size:
                    log.with_suffix(".pid").write_text(str(os.getpid()))
                    until(hold.exists)
                heard = len(caught)
                writer.flush(durable=True)
                if len(caught) == heard:
                    with log.open("a") as stream:
                        print(start, file=stream)
        return [str(warning.message) for warning in caught]

    logs, go = [tmp_path / f"{name}.log" for name in ("killed", "survivor", "successor")], tmp_path / "go"
    killed = write.remote(service.writer(0), 0, logs[0], tmp_path / "never")
    survivor = write.remote(service.writer(1), 100_000, logs[1], go)
    pids = [log.with_suffix(".pid") for log in logs]
    until(lambda: all(pid.exists() and pid.read_text() for pid in pids[:2]))
    os.kill(int(pids[0].read_text()), signal.SIGKILL)
    kill_shard(service, 1)
    go.touch()
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(killed, timeout=PATIENCE)
    stored = service.contents().obs
    resume = stored[stored < 100_000].max() + 1
    complaints = ray.get([survivor, write.remote(service.writer(0), resume, logs[2], go)], timeout=PATIENCE)

    batch = service.get(service.ids(), gamma=1.0, n_step=2)
    counts = Counter(batch.obs.tolist())
    starts = [[int(line) for line in log.read_text().split()] for log in logs]
    assert [len(some) for some in starts] == [rounds // 2, rounds - bool(complaints[0]), rounds]
    assert set(counts.values()) == {1}
    assert all(obs in counts for some in starts for start in some for obs in range(start, start + size))
    # Whatever is missing was reported, and nothing joins across it.
    missing = sum(obs not in counts for obs in range(100_000, 100_000 + rounds * size))
    assert f"lost the {missing} steps" in complaints[0][0] if missing else not complaints[0]
    assert (batch.next_obs == batch.obs + batch.steps).all()
    # The successor's first observation follows on, and still the sum stops.
    assert batch.next_obs[batch.done & (batch.obs < 100_000)].tolist() == [resume, resume]


def test_killed_shard_loses_just_what_came_after_its_checkpoint(serve, tmp_path):
    options = {"example": 0, "sampler": rb.Prioritized(), "save_every": None}
    service = serve(rb.SequenceBuffer, 100, folder=tmp_path / "replay", **options)
    service.extend(np.arange(10), priority=np.arange(10))
    service.save()
    service.extend(np.arange(10, 15))
    ids = service.ids()
    service.update_priorities(ids[:1], [77])
    service.flush()

    # These are never acknowledged, so they are sent again.
    with frozen_shard(service, 0) as pid:
        for row in range(15, 18):
            time.sleep(2 * sender.LINGER_SECONDS)
            service.add(row, priority=3)
        os.kill(pid, signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="lost the 5 steps"):
        service.flush()

    assert service.contents().tolist() == [*range(10), 15, 16, 17]
    assert service.get(service.ids(), 1).done[:, 0].tolist() == [row == 9 for row in range(13)]
    # Ids of lost rows do not name the rows that took their places.
    assert service.get(ids, 1).mask[:, 0].tolist() == [True] * 10 + [False] * 5
    service.update_priorities(ids[9:], np.full(6, 50))
    assert service.priorities(service.ids()).tolist() == [*range(9), 50, 3, 3, 3]

    # A write that was saved, but whose acknowledgement was lost with the shard.
    service.extend(np.arange(18, 20))
    service._sender.nudge()
    message = service._sender._messages[-1]
    service.save()
    kill_shard(service, 0)
    assert service._shards[0].ask("write", message.header, True, message.pieces)[0] == 0
    service.add(20)
    assert service.contents().tolist() == [*range(10), *range(15, 21)]
    assert service.get(service.ids(), 1).done.sum() == 1
    assert service.get(ids, 1).mask.sum() == 10

    with pytest.raises(ValueError, match="in use by another service"):
        serve(rb.SequenceBuffer, 100, folder=tmp_path / "replay", **options)
    service.save(tmp_path / "copy")
    service.add(21)
    service.close()
    with pytest.raises(ConnectionError, match="gone for good"):
        len(service)
    assert rb.load(tmp_path / "copy/shard-0/buffer").contents()[-1] == 20
    with pytest.raises(ValueError, match="capacity=200, got one with capacity=100"):
        serve(rb.SequenceBuffer, 200, folder=tmp_path / "replay", **options)

    resumed = serve(rb.SequenceBuffer, 100, folder=tmp_path / "replay", **options | {"save_every": 0.1})
    resumed.add(22)
    last = resumed.get(resumed.ids(newest=2), 1)
    assert (last.data.tolist(), last.done.tolist()) == ([[21], [22]], [[True], [False]])
    until(lambda: len(rb.load(tmp_path / "replay/shard-0/buffer")) == 18)


def test_silent_shard_gives_an_error_in_time_and_the_writer_stays_small(serve):
    service = serve(rb.ItemBuffer, 100, example=np.zeros(1 << 18, np.int32))
    client, item = service.writer(0, timeout=2), np.zeros(1 << 18, np.int32)
    patient = service._shards[0]
    client._sender._session = patient.ask("open", 0)

    with frozen_shard(service, 0):
        for call in (client.__len__, lambda: client.sample(1)):
            start = time.monotonic()
            with pytest.raises(ConnectionError, match="Shard 0 did not answer within 2 s"):
                call()
            assert time.monotonic() - start < 30
        taken = 0
        with pytest.raises(ConnectionError):
            while taken < 50:
                client.add(item + taken)
                taken += 1
        assert taken == sender.UNDER_WAY

    client._sender._shard = patient
    until(lambda: len(service) == taken)
    client.add(item + taken)
    client.flush()
    assert service.contents()[:, 0].tolist() == list(range(taken + 1))


def test_shard_without_a_folder_comes_back_empty_and_sampling_goes_on(serve):
    service = serve(rb.ReplayBuffer, 100, example=link(0), writers=2, shards=2)
    first, second = service.writer(0), service.writer(1)
    for writer, start in ((first, 0), (second, 100)):
        writer.extend(chain(start, start + 10))
        writer.flush()
    for _ in range(3):
        service.sample(200, gamma=1)

    kill_shard(service, 0)
    batches = [service.sample(200, gamma=1) for _ in range(20)]
    assert all(batch.mask.all() for batch in batches)
    assert set(batches[-1].obs) == set(range(100, 110))

    with service.writer(1) as successor:
        successor.add(link(110))
    second.add(link(555))
    with pytest.raises(RuntimeError, match="taken over writer 1"):
        second.flush()
    assert service.contents().obs.tolist() == list(range(100, 111))


def kill_in_save(service, switched):
    """Kill the shard in a save, just before or just after its new checkpoint takes the old one's place."""

    def save(shard):
        from replaybank.checkpoint import files

        commit = files.commit

        def dying(*args):
            if switched:
                commit(*args)
            os.kill(os.getpid(), signal.SIGKILL)

        files.commit = dying
        shard._save(None)

    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(service._shards[0].actor.__ray_call__.remote(save), timeout=PATIENCE)


def test_shard_killed_while_it_saves_knows_which_writes_its_checkpoint_holds(serve, tmp_path):
    service = serve(rb.SequenceBuffer, 100, example=0, folder=tmp_path, save_every=None)
    service.extend(np.arange(10))
    service.save()
    service.extend(np.arange(10, 15))
    lost = service.ids()[10:]
    kill_in_save(service, switched=False)

    # As many rows again, so that their count cannot tell the two saves apart.
    service.extend(np.arange(20, 25))
    with pytest.warns(RuntimeWarning, match="lost the 5 steps"):
        kept = service.ids()
    kill_in_save(service, switched=True)

    assert not service.get(lost, 1).mask.any()
    assert service.get(kept, 1).data[:, 0].tolist() == [*range(10), *range(20, 25)]
    service.add(25)
    rows = service.get(service.ids(), 1)
    assert (rows.data[-1].item(), rows.data[rows.done].tolist()) == (25, [9])


def test_restarted_shard_keeps_trying_its_folder_and_cuts_nothing_that_was_durable(serve, tmp_path):
    service = serve(rb.SequenceBuffer, 100, example=0, folder=tmp_path, save_every=None)
    service.extend(np.arange(3))
    service.flush(durable=True)
    with pytest.raises(ValueError, match="outside the service's folder"):
        service.save(tmp_path / "copy")
    (tmp_path / "notes.txt").write_text("mine")
    ledger = tmp_path / "shard-0/ledger.json"
    away = ledger.rename(tmp_path / "away")
    kill_shard(service, 0)
    service.add(3)
    service._sender.nudge()

    def says_why():
        with pytest.raises(ConnectionError) as caught:
            service._sender._messages[0].call.result(time.monotonic() + 0.5)
        return "could not load" in str(caught.value) and "ledger.json" in str(caught.value)

    until(says_why)
    away.rename(ledger)
    rows = service.get(service.ids(), 1)
    assert rows.data[:, 0].tolist() == [0, 1, 2, 3]
    assert not rows.done.any()


def test_calls_that_fail_halfway_lose_and_double_nothing(serve, monkeypatch):
    service = serve(rb.ItemBuffer, 100, example=np.zeros(1 << 18, np.int32), sampler=rb.Prioritized())
    items, puts = np.arange(3, dtype=np.int32)[:, None].repeat(1 << 18, axis=1), [ray.put]

    def put_once(value):
        if not puts:
            raise ray.exceptions.ObjectStoreFullError("full")
        return puts.pop()(value)

    with monkeypatch.context() as patch, pytest.raises(ray.exceptions.ObjectStoreFullError):
        patch.setattr(sender, "LONGEST_BYTES", 1)
        patch.setattr(ray, "put", put_once)
        service.extend(items)
    service.extend(items)
    assert service.contents()[:, 0].tolist() == [0, 1, 2]

    ids, client = service.ids(), service.writer(0, timeout=0.2)
    with frozen_shard(service, 0):
        client.update_priorities(ids, [2, 3, 4])
        for _ in range(2):
            with pytest.raises(ConnectionError):
                client.flush()
    until(lambda: service.priorities(ids).tolist() == [2, 3, 4])

    service.update_priorities(ids + np.int32([9, 0, 0]), [5, 5, 5])
    with pytest.raises(ValueError, match=r"(?s)gave out.*an earlier update_priorities"):
        service.flush()
    service.flush()
    assert service.priorities(ids).tolist() == [2, 3, 4]

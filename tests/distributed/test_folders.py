"""A service resumes from a whole folder. It refuses any other, names what is wrong, and changes nothing."""

import errno
import fcntl
import json
import shutil

import numpy as np
import pytest

import replaybank as rb
from replaybank.checkpoint import files
from replaybank.distributed import ReplayService

pytestmark = [pytest.mark.usefixtures("local_ray"), pytest.mark.filterwarnings("error")]


def start(folder, shards=2):
    return ReplayService(
        rb.SequenceBuffer, 100, example=0, writers=2, shards=shards, folder=folder, save_every=None
    )


def write(service, first):
    """Add three rows to each shard."""
    for number in range(2):
        with service.writer(number) as writer:
            writer.extend(100 * number + first + np.arange(3))
    return service


ROWS = [0, 1, 2, 100, 101, 102]


def as_released(folder):
    """Take out of the ledgers what release 0.1.0 did not write."""
    for path in folder.glob("*/ledger.json"):
        ledger = json.loads(path.read_text())
        kept = ("heads", "notes", "replaces")
        entries = [{key: entry[key] for key in kept if key in entry} for entry in ledger["entries"]]
        path.write_text(json.dumps({"service": ledger["service"], "entries": entries}))
        if not entries:
            path.unlink()


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def replace_shard(folder, source, shard="shard-1"):
    remove(folder / shard)
    shutil.copytree(source, folder / shard)


def assert_refused(folder, message, **options):
    def listing():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = listing()
    for _ in range(2):  # The first try must leave nothing that lets a second pass.
        with pytest.raises(ValueError, match=message):
            start(folder, **options)
    assert listing() == before


def fail_save(monkeypatch, save, shard):
    """End a shard's save just before its manifest is in place."""
    commit = files.commit

    def failing(folder, manifest):
        if folder.parent.name == shard:
            raise OSError("killed")
        commit(folder, manifest)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(files, "commit", failing)
        save()


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("shard", ["shard-0", "shard-1"])
@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("{}", "{}"),
        ("{}/*", "{}/ledger.json"),
        ("{}/ledger.json", "{}/ledger.json"),
        ("{}/buffer", "{}/buffer/replaybank.json"),
        ("{}/buffer/replaybank.json", "{}/buffer/replaybank.json"),
        ("{}/buffer/steps-*", r"{}/buffer/steps-\w+.npy"),
        ("{}/buffer/index-*", r"{}/buffer/index-\w+.npy"),
    ],
)
def test_folder_that_lacks_a_part_is_refused(tmp_path, released, shard, lost, named):
    write(start(tmp_path), 0).close()
    if released:
        as_released(tmp_path)
    for path in list(tmp_path.glob(lost.format(shard))):
        remove(path)
    assert_refused(tmp_path, f"{named.format(shard)} is missing")


def test_shard_that_kept_only_its_lock_file_is_refused(tmp_path):
    write(start(tmp_path), 0).close()
    remove(tmp_path / "shard-1/buffer")
    remove(tmp_path / "shard-1/ledger.json")
    assert_refused(tmp_path, "shard-1/ledger.json is missing")


def test_lone_shard_without_its_manifest_is_refused(tmp_path):
    write(start(tmp_path, shards=1), 0).close()
    remove(tmp_path / "shard-0/buffer/replaybank.json")
    assert_refused(tmp_path, "replaybank.json is missing", shards=1)


def test_fewer_shards_are_refused_also_without_the_first(tmp_path):
    write(start(tmp_path), 0).close()
    remove(tmp_path / "shard-0")
    assert_refused(tmp_path, "shards=1, got one with shards=2", shards=1)


@pytest.mark.parametrize("entries", [None, [3], [{}], [{"heads": [3], "notes": {"streams": [1]}}], []])
def test_damaged_ledger_is_refused(tmp_path, entries):
    write(start(tmp_path), 0).close()
    path = tmp_path / "shard-1/ledger.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"entries": entries}))
    assert_refused(tmp_path, "shard-1/ledger.json is damaged")


@pytest.mark.parametrize("shard", ["shard-0", "shard-1"])
@pytest.mark.parametrize("target", ["own", "copy"])
def test_shard_from_an_earlier_save_is_refused(tmp_path, shard, target):
    service = write(start(tmp_path / "own"), 0)
    service.save(tmp_path / "earlier")
    write(service, 3).save(tmp_path / "copy")
    service.close()
    replace_shard(tmp_path / target, tmp_path / "earlier" / shard, shard)
    assert_refused(tmp_path / target, f"{shard} is from an earlier save")


def test_shard_of_another_service_is_refused(tmp_path):
    for name in ("ours", "theirs"):
        write(start(tmp_path / name), 0).close()
    replace_shard(tmp_path / "ours", tmp_path / "theirs/shard-1")
    assert_refused(tmp_path / "ours", "shard-1 was saved by another service")


def test_shard_in_the_place_of_another_is_refused(tmp_path):
    write(start(tmp_path), 0).close()
    as_released(tmp_path)
    replace_shard(tmp_path, tmp_path / "shard-0")
    assert_refused(tmp_path, "shard-1 holds the checkpoint of another shard")


def test_copy_whose_first_save_was_killed_is_refused_until_it_is_saved_again(tmp_path, monkeypatch):
    service = write(start(None), 0)
    fail_save(monkeypatch, lambda: service.save(tmp_path), "shard-1")
    assert_refused(tmp_path, "shard-1/buffer/replaybank.json is missing: the save .* did not finish")
    service.save(tmp_path)
    assert start(tmp_path).contents().tolist() == ROWS


def test_copy_over_that_of_another_service_is_refused_if_killed_halfway(tmp_path, monkeypatch):
    write(start(tmp_path / "copy"), 50).close()
    service = write(start(None), 0)
    fail_save(monkeypatch, lambda: service.save(tmp_path / "copy"), "shard-1")
    assert_refused(tmp_path / "copy", "saved by another service")


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("began_to_save", [False, True])
def test_crash_before_one_shard_has_saved_resumes_the_other_and_says_so(
    local_ray, tmp_path, monkeypatch, released, began_to_save
):
    service = write(start(tmp_path), 0)
    service.writer(0).flush(durable=True)
    if began_to_save:
        fail_save(monkeypatch, service.save, "shard-1")
    local_ray.kill_all()
    if released:
        as_released(tmp_path)
    with pytest.warns(UserWarning, match="no checkpoint of shard-1"):
        resumed = start(tmp_path)
    write(resumed, 3).close()
    assert start(tmp_path).contents().tolist() == [0, 1, 2, 3, 4, 5, 103, 104, 105]


def test_crash_resumes_each_shard_from_its_own_last_save(local_ray, tmp_path, monkeypatch):
    start(tmp_path)
    local_ray.kill_all()
    service = write(start(tmp_path), 0)
    service.save()
    fail_save(monkeypatch, write(service, 3).save, "shard-1")
    local_ray.kill_all()
    assert start(tmp_path).contents().tolist() == [0, 1, 2, 3, 4, 5, 100, 101, 102]


def test_files_that_systems_leave_do_not_stop_a_save_or_a_resume(tmp_path):
    def litter(folder):
        (folder / "lost+found").mkdir(parents=True, exist_ok=True)
        for name in (".DS_Store", ".nfs1"):
            (folder / name).touch()

    for name in ("own", "copy"):
        litter(tmp_path / name)
    with write(start(tmp_path / "own"), 0) as service:
        service.save(tmp_path / "copy")
    for name in ("own", "copy"):
        litter(tmp_path / name / "shard-1")
        litter(tmp_path / name / "shard-1/buffer")
        assert start(tmp_path / name).contents().tolist() == ROWS


def test_file_system_without_locks_gives_a_warning_and_a_working_service(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr("portalocker.portalocker.LOCKER", no_locks)
    with pytest.warns(UserWarning, match="cannot be locked"):
        write(start(tmp_path), 0).close()
        assert start(tmp_path).contents().tolist() == ROWS


def test_restarted_shard_that_lost_its_manifest_does_not_start_empty(local_ray, tmp_path):
    service = write(start(tmp_path), 0)
    service.save()
    manifest = tmp_path / "shard-1/buffer/replaybank.json"
    away = manifest.rename(tmp_path / "away")
    local_ray.actors[1].restart()
    with pytest.raises(ConnectionError, match=r"could not load.*replaybank\.json is missing"):
        len(service.writer(0, timeout=0.05))
    away.rename(manifest)
    service.close()
    assert start(tmp_path).contents().tolist() == ROWS


def test_a_save_keeps_the_modes_of_a_private_folder(tmp_path):
    service = write(start(tmp_path), 0)
    service.save()
    for path in tmp_path.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    write(service, 3).close()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_services_that_resume_from_one_copy_draw_apart_unless_they_have_one_seed(tmp_path):
    def draws(**options):
        shutil.copytree(tmp_path / "saved", tmp_path / "copy")
        with ReplayService(rb.ItemBuffer, 100, example=0, folder=tmp_path / "copy", **options) as service:
            drawn = service.sample(32).data.tolist()
        shutil.rmtree(tmp_path / "copy")
        return drawn

    with ReplayService(rb.ItemBuffer, 100, example=0, folder=tmp_path / "saved") as service:
        service.extend(np.arange(100))
    assert draws() != draws()
    assert draws(seed=1) == draws(seed=1) != draws(seed=2)

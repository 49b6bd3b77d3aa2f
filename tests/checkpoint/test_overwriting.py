"""What a save or an export keeps of the files that it replaces: their values and their privacy."""

import os
import stat

import numpy as np
import pytest
from support import JAX
from support.checkpoints import MANIFEST, listing, load

import replaybank as rb
from replaybank import checkpoint, datasets

TIMES = 1.7e9 + np.arange(100) / 100


def steps(obs=0.0, first=0.0, action=0, extra=0.0):
    """100 steps of one episode. `first` is the one observation that is stored whole."""
    seen = np.append(first, np.broadcast_to(obs, 100))
    extras = {"time": np.broadcast_to(extra, 100)}
    never = np.zeros(100, bool)
    return rb.Step(seen[:-1], np.broadcast_to(action, 100), np.ones(100), seen[1:], never, never, extras)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"extra": TIMES}, "time"),
        ({"obs": TIMES}, "obs"),
        ({"first": 0.1}, "obs"),
        ({"action": 0.1j}, "action"),
    ],
)
def test_jax_does_not_replace_64_bit_values_by_the_rounded_ones_that_it_loaded(tmp_path, values, named):
    buffer = rb.ReplayBuffer(100)
    buffer.extend(steps(**values))
    buffer.save(path := tmp_path / "saved")
    before, loaded = listing(path), load(JAX, path)
    with pytest.raises(ValueError, match=f"{named}.*rounded.*another path.*jax_enable_x64"):
        loaded.save(path)
    assert listing(path) == before
    for _ in range(2):
        loaded.save(tmp_path / "another")


def test_64_bit_values_that_32_bits_hold_exactly_are_saved_over(runtime, tmp_path):
    buffer = rb.ReplayBuffer(100)
    buffer.extend(steps(obs=np.arange(100) / 4, action=np.arange(100), extra=np.nan))
    buffer.save(tmp_path)
    load(runtime, tmp_path).save(tmp_path)
    assert rb.load(tmp_path).contents().next_obs.tolist() == [time / 4 for time in range(100)]


def modes(root):
    """Return the modes of the folders from `root` down, and those of the files."""
    paths = [root, *root.rglob("*")]
    return [
        {stat.S_IMODE(p.stat().st_mode) for p in paths if p.is_dir() == wanted} for wanted in (True, False)
    ]


def set_modes(root, of_folders, of_files):
    for path in [root, *root.rglob("*")]:
        path.chmod(of_folders if path.is_dir() else of_files)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(("of_folders", "of_files"), [(0o700, 0o600), (0o770, 0o660)])
def test_a_checkpoints_new_files_take_the_mode_of_its_old_manifest(runtime, tmp_path, of_folders, of_files):
    buffer, path = runtime.ItemBuffer(4, example=np.int32(0), sampler=rb.Prioritized()), tmp_path / "saved"
    buffer.save(path)
    assert modes(path) == [{0o755}, {0o644}]
    set_modes(path, of_folders, of_files)
    buffer.add(np.int32(1))
    buffer.save(path)
    assert modes(path) == [{of_folders}, {of_files}]


def test_a_file_is_private_while_it_is_written(tmp_path):
    (buffer := rb.ItemBuffer(4)).save(tmp_path)
    (tmp_path / MANIFEST).chmod(0o600)
    buffer.add(1)
    seen = set()
    buffer.save(
        tmp_path, progress=lambda *_: seen.update(p.stat().st_mode & 0o777 for p in tmp_path.glob("*.tmp"))
    )
    assert seen == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file to any group.")
def test_new_files_stay_with_the_group_that_the_old_ones_were_shared_with(tmp_path):
    (buffer := rb.ItemBuffer(4)).save(tmp_path)
    os.chown(tmp_path / MANIFEST, -1, 1234)
    buffer.add(1)
    buffer.save(tmp_path)
    assert {path.stat().st_gid for path in [tmp_path / MANIFEST, *tmp_path.glob("steps*")]} == {1234}


def test_a_sharded_save_keeps_the_modes_also_for_shards_that_are_new(tmp_path):
    import jax

    import replaybank.jax as rbx
    from replaybank.jax import sharding

    buffer = rbx.ItemBuffer(2)
    fill = jax.vmap(lambda item: buffer.add(buffer.init(item), item))
    sharding.save(buffer, fill(np.int32([1])), tmp_path)
    set_modes(tmp_path, 0o750, 0o640)
    sharding.save(buffer, fill(np.int32([2, 3])), tmp_path)
    assert modes(tmp_path) == [{0o750}, {0o640}]


@pytest.mark.parametrize(("write", "name"), [("write_d4rl", "steps.hdf5"), ("write_minari", "steps-v0")])
def test_an_export_keeps_the_modes_of_what_it_replaces(tmp_path, write, name):
    buffer = rb.ReplayBuffer(100)
    buffer.extend(steps())
    getattr(datasets, write)(buffer, tmp_path / name)
    set_modes(tmp_path, 0o700, 0o600)
    getattr(datasets, write)(buffer, tmp_path / name, overwrite=True)
    assert modes(tmp_path) == [{0o700}, {0o600}]


@pytest.mark.parametrize("error", [TypeError, AttributeError, KeyError, ValueError])
def test_an_error_of_the_library_while_it_reads_is_not_called_damage(tmp_path, monkeypatch, error):
    rb.ItemBuffer(4, example=0).save(tmp_path)

    def broken(node):
        raise error("our own")

    monkeypatch.setattr("replaybank.checkpoint.structure.decode_tree", broken)
    for call in rb.load, checkpoint.verify:
        with pytest.raises(ValueError, match=r"intact.*our own") as caught:
            call(tmp_path)
        assert "damaged" not in str(caught.value).removeprefix(str(tmp_path))
        assert isinstance(caught.value.__cause__, error)

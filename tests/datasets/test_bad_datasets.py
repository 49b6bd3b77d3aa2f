"""What is not a sound dataset is refused by name, and nothing outside it is opened or run."""

import io
import os
import pickle
import subprocess
import sys
import zipfile
from types import FunctionType

import h5py
import numpy as np
import pytest
from support import dataset_files as files
from support.dataset_files import counting, play
from support.limits import run_limited
from support.refusals import MakesFolder, fuzz, refusal

from replaybank import datasets
from replaybank.datasets.episodes import stream
from replaybank.datasets.files import hdf5, npz
from replaybank.datasets.formats.detect import FORMATS

SOUND = counting([0, 1, 2], terminals=[2])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (pickle.dumps(SOUND), r"unknown format.*begins b.\\x80"),
        (b"<!DOCTYPE html>", "begins b.<!DOCTYPE html>"),
        (b"obs,action\n\x1b[2J", "unknown format"),
    ],
    ids=["empty", "lfs", "pickle", "html", "text"],
)
def test_a_file_that_is_no_dataset(content, cause, tmp_path):
    (tmp_path / "a.hdf5").write_bytes(content)
    refusal(tmp_path / "a.hdf5", cause)
    folder = files.npz_folder(tmp_path / "episodes", play([2]))
    (folder / "episode_1_2.npz").write_bytes(content)
    refusal(folder, f"episode_1_2.npz.*{cause}")


def test_a_missing_path_an_empty_folder_and_a_pipe(tmp_path):
    assert isinstance(refusal(tmp_path / "absent", "no such file"), FileNotFoundError)
    refusal(tmp_path, "holds no dataset")
    os.mkfifo(tmp_path / "pipe")
    refusal(tmp_path / "pipe", "not a regular file")


def test_a_folder_of_several_datasets_is_not_joined(tmp_path):
    files.ogbench(tmp_path / "maze.npz", play([3, 3]))
    files.ogbench(tmp_path / "maze-val.npz", play([3, 3]))
    refusal(tmp_path, "whole ogbench dataset")


@pytest.mark.parametrize("save", [files.save_hdf5, files.save_npz, None])
@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"x\x1b[2J": np.zeros(3), "actions": np.zeros(3)}, r"unknown format, with the keys .*'x\\x1b\[2J'"),
        (files.rows(SOUND, np.s_[:0]), "holds no steps"),
        (counting([0]), "holds no steps"),
        (SOUND | {"observations": np.zeros(4)}, "unequal length.*'observations'"),
        (SOUND | {"rewards": np.zeros(2)}, "unequal length.*'rewards'"),
        (SOUND | {"next_observations": np.zeros(2)}, "unequal length.*'next_observations'"),
        (SOUND | {"next_observations": np.zeros((3, 2))}, "shape.*'next_observations'"),
        (SOUND | {"timeouts": np.zeros(2)}, "expected 3 rows.*'timeouts'"),
        (SOUND | {"terminals": np.zeros((3, 2))}, "'terminals'"),
        (SOUND | {"terminals": np.array([0, np.nan, 1])}, "0 or 1, got nan in row 1"),
        (SOUND | {"rewards": np.zeros((3, 2, 2))}, "'rewards'"),
        (SOUND | {"actions": np.array([b"a", b"b", b"c"])}, "numbers, got 'actions'"),
        (SOUND | {"observations": np.float32(1)}, "rows of numbers, got 'observations'"),
        (SOUND | {"masks": np.ones(3)}, "cannot tell D4RL from OGBench"),
    ],
)
def test_malformed_members(members, cause, save, tmp_path):
    refusal(save(tmp_path / "a", members) if save else members, cause)


def test_a_format_that_does_not_fit(tmp_path):
    path = files.save_hdf5(tmp_path / "a", {"observations": np.zeros(3)})
    for format in FORMATS:
        refusal(path, "'observations'", format=format)
    refusal(files.npz_folder(tmp_path / "b", play([2, 2])), "cannot be read as d4rl", format="d4rl")


def test_bad_options():
    for options in ({"format": "csv"}, {"terminals": "drop"}, {"time_limit": 0}, {"split": "train"}):
        refusal(SOUND, next(iter(options)), **options)
    for source, options in ((SOUND, {"timelimit": 3}), (SOUND, {"omit": 3}), (3, {}), ([3], {})):
        with pytest.raises(TypeError, match="expected"):
            datasets.read(source, **options)


def test_a_pickled_member_is_never_loaded(tmp_path):
    members = SOUND | {"infos": np.array([MakesFolder(tmp_path / "ran")] * 3)}
    refusal(files.save_npz(tmp_path / "a", members), "'infos' is pickled")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("route", ["link", "soft link", "external storage", "virtual"])
def test_data_in_another_file_is_never_read(route, tmp_path):
    other = str(files.save_hdf5(tmp_path / "other", SOUND))
    with h5py.File(files.save_hdf5(tmp_path / "a", SOUND), "a") as file:
        del file["rewards"]
        if route == "link":
            file["rewards"] = h5py.ExternalLink(other, "rewards")
        elif route == "soft link":
            file["metadata/door"] = h5py.ExternalLink(other, "/")
            file["rewards"] = h5py.SoftLink("/metadata/door/rewards")
        elif route == "external storage":
            file.create_dataset("rewards", (3,), "f4", external=[(other, 0, 12)])
        else:
            layout = h5py.VirtualLayout((3,), "f4")
            layout[:] = h5py.VirtualSource(other, "rewards", (3,))
            file.create_virtual_dataset("rewards", layout)
    refusal(tmp_path / "a", "external")


def test_a_file_that_is_edited_after_read_is_checked_again(tmp_path):
    other, path = (files.save_hdf5(tmp_path / name, SOUND) for name in ("other", "a"))
    dataset = datasets.read(path)
    with h5py.File(path, "a") as file:
        del file["rewards"]
        file["rewards"] = h5py.ExternalLink(str(other), "rewards")
    with pytest.raises(ValueError, match="external link"):
        dataset[0]
    files.save_hdf5(path, counting([0, 1, 2, 3], terminals=[3]))
    with pytest.raises(ValueError, match="has changed since it was first read"):
        dataset[0]


def test_links_inside_the_file_are_followed_but_not_in_circles(tmp_path):
    path = files.save_hdf5(tmp_path / "a", SOUND)
    with h5py.File(path, "a") as file:
        file["infos/copy"] = h5py.SoftLink("/rewards")
    assert datasets.read(path)[0].extras["infos/copy"].tolist() == [1, 2, 3]
    for make in (lambda file: file["infos"], lambda file: h5py.SoftLink("loop")):
        with h5py.File(path, "a") as file:
            file["infos/loop"] = make(file)
        refusal(path, "without end")
        with h5py.File(path, "a") as file:
            del file["infos/loop"]


@pytest.mark.parametrize("shape", [(10**12,), (10**9,), (3, 10**12)])
def test_a_declared_size_past_memory(shape, tmp_path):
    with h5py.File(tmp_path / "a", "w") as file:
        for key in SOUND:
            file.create_dataset(key, shape, "f4", chunks=True)
    refusal(tmp_path / "a", "declares.*memory")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "b", "w") as archive:
        for key in SOUND:
            archive.writestr(f"{key}.npy", header.getvalue())
    refusal(tmp_path / "b", "declares.*memory")


def test_a_flipped_bit_in_an_npz_member_is_noticed(tmp_path):
    path = files.save_npz(tmp_path / "a", counting(np.ones((5, 8000)), timeouts=[3]), compress=False)
    content = bytearray(path.read_bytes())
    content[1000] ^= 1
    path.write_bytes(content)
    refusal(path, "CRC")


def test_a_file_that_changed_after_it_was_read(tmp_path):
    dataset = datasets.read(files.save_hdf5(tmp_path / "a", SOUND))
    files.save_hdf5(tmp_path / "a", counting(range(9)))
    refusal(dataset, "has changed")


def fuzz_all(paths):
    return {path.name: fuzz(path) for path in paths}


def test_damaged_files_are_read_or_refused_by_name(tmp_path):
    paths = [write(tmp_path / layout, play([3, 4])) for layout, (_, write, _) in files.WRITERS.items()]
    refused = run_limited(fuzz_all, paths, cpu_seconds=90)
    assert min(refused.values()) >= 10, refused


@pytest.mark.parametrize("kind", [TypeError, KeyError, AttributeError, RuntimeError, ZeroDivisionError])
@pytest.mark.parametrize(
    ("save", "module", "name"),
    [
        (files.save_hdf5, hdf5, "LazyArray"),
        (files.save_npz, npz, "read_ahead"),
        (files.save_npz, stream, "_load"),
    ],
)
def test_a_fault_in_our_own_code_is_not_called_damage(kind, save, module, name, tmp_path, monkeypatch):
    def faulty(*arguments):
        raise kind("ours")

    # Made a function of that module, as a fault there would be.
    monkeypatch.setattr(module, name, FunctionType(faulty.__code__, vars(module), closure=faulty.__closure__))
    with pytest.raises(kind, match="ours"):
        list(datasets.read(save(tmp_path / "a", SOUND)))


def test_arrays_need_no_extra_and_a_file_names_the_extra(tmp_path):
    program = """
import sys
sys.modules.update(h5py=None, pyarrow=None, PIL=None)
from replaybank import datasets
print(datasets.read(dict(observations=[0, 1], actions=[0, 0], rewards=[1, 2], terminals=[0, 1])).returns)
assert not {"jax", "torch"} & set(sys.modules)
datasets.read(sys.argv[1])
"""
    path = files.save_hdf5(tmp_path / "a", SOUND)
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert result.stdout == "[3.]\n"
    assert "needs the 'datasets' extra" in result.stderr


def test_a_heap_on_which_hdf5_would_loop_for_ever(tmp_path):
    path = files.d3rlpy_v1(tmp_path / "a", play([3]))
    content = bytearray(path.read_bytes())
    entries = content.index(b"GCOL") + 16
    content[entries : entries + 16] = bytes(16)
    path.write_bytes(content)
    # In a process of its own, as nothing could interrupt the loop.
    program = "import sys; from replaybank import datasets; datasets.read(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, timeout=60)
    assert f"{path}: damaged" in result.stderr


def test_a_type_on_which_hdf5_would_crash(tmp_path):
    path = files.d3rlpy_v1(tmp_path / "a", play([3]))
    path.write_bytes(path.read_bytes().replace(b"\x19\x01\x01\x00\x10", b"\x19\x07\x01\x00\x10"))
    run_limited(refusal, path, "impossible type", cpu_seconds=20)


def test_damaged_rewards_are_not_read_as_missing(tmp_path):
    path = files.save_hdf5(tmp_path / "a", SOUND)
    with h5py.File(path) as file:
        header = h5py.h5o.get_info(file["rewards"].id).addr
    content = bytearray(path.read_bytes())
    content[header] = 99
    path.write_bytes(content)
    refusal(path, "damaged")


def test_a_string_that_declares_more_bytes_than_its_file_has(tmp_path):
    path = files.d3rlpy_v1(tmp_path / "a", play([3]))
    with h5py.File(path) as file:
        length = file["version"].id.get_offset()
    content = bytearray(path.read_bytes())
    content[length + 3] = 1
    path.write_bytes(content)
    refusal(path, "more than the file has")

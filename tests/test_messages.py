"""A path in a warning or an error stays text: a terminal must find nothing in it to obey."""

import errno

import numpy as np
import portalocker
import pytest
from support import dataset_files

import replaybank as rb
from replaybank import datasets

NAME, SHOWN = "run\x1b[2J\n", r"run\x1b[2J\n"


def filled():
    buffer = rb.ItemBuffer(2)
    buffer.add(np.int32(1))
    return buffer


def test_a_warning_spells_out_the_escape_in_a_folders_name(tmp_path, monkeypatch):
    def cannot_lock(*_):
        raise portalocker.LockException() from OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(portalocker, "lock", cannot_lock)
    with pytest.warns(UserWarning, match="cannot be locked") as given:
        filled().save(tmp_path / NAME)
    assert all(SHOWN in str(each.message) and str(each.message).isprintable() for each in given)


CALLS = {
    "load": rb.load,
    "save": lambda path: filled().save(path),
    "folder": lambda path: rb.ItemBuffer(2, folder=path),
    "read": datasets.read,
    "export": lambda path: datasets.write_minari(dataset_files.d4rl_arrays(dataset_files.play()), path),
}


@pytest.mark.parametrize(
    ("there", "call"),
    [
        *(("nothing", call) for call in ("load", "read")),
        *(("file", call) for call in CALLS),
        *(("folder", call) for call in CALLS if call != "save"),
    ],
)
def test_a_refusal_spells_out_the_escape_in_a_path(tmp_path, there, call):
    path = tmp_path / NAME
    if there == "file":
        path.write_text("notes")
    elif there == "folder":
        path.mkdir()
        (path / NAME).write_text("notes")
    with pytest.raises((ValueError, OSError)) as refusal:
        CALLS[call](path)
    assert SHOWN in str(refusal.value) and str(refusal.value).isprintable()

"""Real processes that share a buffer, are killed, or exit. Each program asserts for itself: see programs.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import replaybank as rb

METHODS = ["fork", "spawn", "forkserver"]


def run(*arguments):
    command = [sys.executable, Path(__file__).with_name("programs.py"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("method", METHODS)
def test_nothing_is_lost_doubled_or_torn_among_writers_samplers_and_a_saver(method, tmp_path):
    run("writers_a_sampler_and_a_saver", method, tmp_path / "saved")


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_gets_the_same_buffer_and_repeatable_draws_of_its_own(method):
    run("pools_and_queues", method)


@pytest.mark.parametrize("depth", [1, 3])
def test_hundreds_of_kills_leave_no_lock_held_and_no_row_torn(depth, tmp_path):
    run("kills", depth, tmp_path / "saved")


def test_kills_within_exclude_and_include_lose_no_weight_and_no_earlier_exclusion():
    run("kills_while_excluding")


@pytest.mark.parametrize("how", ["cut", "label"])
def test_an_episodes_end_is_completed_and_the_counts_are_right_after_a_kill_within_it(how):
    run("killed_as_an_episode_ends", how)


def test_writers_go_on_when_the_process_that_saves_is_killed(tmp_path):
    run("saver_is_killed", tmp_path / "saved")


def test_a_save_and_an_update_that_both_wait_for_a_killed_saver_go_on(tmp_path):
    run("save_waits_for_a_saver_that_is_killed", tmp_path / "saved")


def test_ctrl_c_while_a_mixture_waits_for_a_member_leaves_no_lock_held():
    run("ctrl_c_while_a_mixture_waits")


def test_readers_work_side_by_side_and_a_writer_waits_for_them_until_ctrl_c_or_their_death():
    run("readers_overlap_and_writers_wait")


def test_a_killed_add_is_stored_for_all_of_many_envs_or_for_none():
    run("kills_in_an_add_of_many_envs")


def test_adds_pass_a_read_until_one_would_overwrite_its_rows():
    run("adds_pass_a_read")


@pytest.mark.parametrize("depth", [1, 3])
def test_no_read_is_torn_by_the_adds_that_pass_it(depth):
    run("reads_beside_adds", depth)


@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "folder"])
def test_a_buffer_outlives_its_killed_maker_only_while_another_process_has_it(on_disk, tmp_path):
    run("outlives_its_maker", tmp_path if on_disk else "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("when", ["running", "atexit"])
def test_the_interpreter_does_not_exit_in_the_middle_of_a_save(when, tmp_path, monkeypatch):
    # portalocker imports redis if that is installed. The real one's first import fails as this does, once Python exits.
    (tmp_path / "redis.py").write_text("import concurrent.futures.thread")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    run("exits_during_a_save", tmp_path / "saved", when)
    assert len(rb.load(tmp_path / "saved")) == 2000


def test_a_process_forked_during_a_save_is_not_held_back_by_it(tmp_path):
    run("forks_during_a_save", tmp_path / "saved")


@pytest.mark.parametrize("compress", [False, True])
def test_a_saving_thread_holds_no_import_lock_that_a_fork_could_copy(compress, tmp_path):
    run("saves_without_importing", tmp_path / "saved", compress)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_see_later_writes(method):
    run("loader_workers", method)

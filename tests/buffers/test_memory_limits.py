"""The memory limit of a job's control group, on made-up /proc and /sys folders."""

import tracemalloc

import numpy as np
import pytest

import replaybank as rb
from replaybank.core import memory

V1, V2 = "memory.limit_in_bytes", "memory.max"
NO_LIMIT_V1 = 9223372036854771712
MILLION = 1_000_000

SYSTEMS = {
    "version 2, on the job above the process's own group": {
        "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
        f"sys/fs/cgroup/slurm/job_7/step_0/{V2}": "max\n",
        f"sys/fs/cgroup/slurm/job_7/{V2}": MILLION,
        f"sys/fs/cgroup/slurm/job_8/{V2}": 5,
        f"sys/fs/cgroup/slurm/{V2}": 9 * MILLION,
    },
    "version 1, on the own group": {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/slurm/job:7\n0::/\n",
        f"sys/fs/cgroup/memory/slurm/job:7/{V1}": MILLION,
        f"sys/fs/cgroup/memory/other/{V1}": 5,
        f"sys/fs/cgroup/memory/{V1}": NO_LIMIT_V1,
    },
    "a job in a container that sees only its own part of the tree": {
        "proc/self/cgroup": "4:memory:/docker/abc/job\n",
        "proc/self/mountinfo": "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
        f"sys/fs/cgroup/memory/job/{V1}": MILLION,
        f"sys/fs/cgroup/memory/{V1}": 9 * MILLION,
    },
    "mounted in an unusual place": {
        "proc/self/cgroup": "0::/job\n",
        "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/a rw\n4 1 0:3 / /cg rw shared:9 - cgroup2 none rw\n",
        f"cg/job/{V2}": MILLION,
    },
    "a container without /proc": {f"sys/fs/cgroup/{V2}": MILLION},
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_buffer_larger_than_the_limit_of_the_job_is_refused(runtime, system, tmp_path, monkeypatch, request):
    if not runtime.is_on_cpu:
        pytest.skip("On a GPU the limit is the device's memory.")
    for name, content in SYSTEMS[system].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "_ROOT", str(tmp_path))
    memory.machine_memory.cache_clear()
    request.addfinalizer(memory.machine_memory.cache_clear)
    with pytest.raises(ValueError, match="fits in 1,000,000 bytes"):
        runtime.ItemBuffer(MILLION, example=0.0)
    assert len(runtime.ItemBuffer(1000, example=0.0)) == 0


# Each has 100 MB, of which 60 cannot be reclaimed.
CROWDED = {
    "machine": {
        "proc/meminfo": "MemTotal: 97657 kB\nCached: 58000 kB\nAnonPages: 39063 kB\nShmem: 19531 kB\n"
    },
    "version 2": {
        f"sys/fs/cgroup/{V2}": 100 * MILLION,
        "sys/fs/cgroup/memory.stat": "anon 40000000\nfile 59000000\nshmem 20000000\n",
    },
    "version 1": {
        f"sys/fs/cgroup/memory/{V1}": 100 * MILLION,
        "sys/fs/cgroup/memory/memory.stat": "rss 0\nshmem 0\ntotal_rss 40000000\ntotal_shmem 20000000\n",
    },
}


@pytest.mark.parametrize("system", CROWDED)
def test_shared_buffer_larger_than_the_memory_that_is_left_is_refused(system, tmp_path, monkeypatch, request):
    for name, content in CROWDED[system].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "_ROOT", str(tmp_path))
    memory.machine_memory.cache_clear()
    request.addfinalizer(memory.machine_memory.cache_clear)
    example = np.zeros(MILLION, np.uint8)
    with pytest.raises(OSError, match="expected room for 41,000,000 more bytes in shared memory"):
        rb.ItemBuffer(41, example=example, shared=True)
    assert len(rb.ItemBuffer(39, example=example, shared=True)) == 0

    (tmp_path / "proc").mkdir(exist_ok=True)
    with (tmp_path / "proc/meminfo").open("a") as file:
        file.write("SwapFree: 2000 kB\n")
    assert len(rb.ItemBuffer(41, example=example, shared=True)) == 0


class Job:
    """A made-up control group of 100 MB. It counts what its process allocates from now on, and `other` bytes."""

    def __init__(self, root, monkeypatch):
        self.folder, self.other, self.looks = root / "sys/fs/cgroup", 0, 0
        self.folder.mkdir(parents=True)
        (self.folder / V2).write_text(str(100 * MILLION))
        self.used = lambda: tracemalloc.get_traced_memory()[0]
        counts = memory._counts

        def counts_now(path):
            if not path.endswith("memory.stat"):
                return counts(path)
            self.looks += 1
            return {"anon": self.other + self.used()}

        monkeypatch.setattr(memory, "_ROOT", str(root))
        monkeypatch.setattr(memory, "_counts", counts_now)

    def fill_until_refused(self, buffer, entry):
        """Add `entry(0)`, `entry(1)`, ... Assert that the group never passes its limit, and is mostly used."""
        with pytest.raises(ValueError, match="bytes of memory"):
            for number in range(buffer.capacity):
                buffer.add(entry(number))
                assert self.other + self.used() < 100 * MILLION, "The system would have killed the process."
        assert len(buffer) == number and self.other + self.used() > 70 * MILLION


@pytest.fixture
def job(tmp_path, monkeypatch):
    memory.machine_memory.cache_clear()
    tracemalloc.start()
    yield Job(tmp_path / "system", monkeypatch)
    tracemalloc.stop()
    memory.machine_memory.cache_clear()


def noise(number):
    return np.random.default_rng(number).integers(2**63, size=12_500)  # 100,000 bytes


def test_noise_that_outgrows_what_is_left_of_the_job_is_refused_and_the_rest_stays(job):
    buffer, job.other = rb.ItemBuffer(2000, compress=True), 60 * MILLION
    job.fill_until_refused(buffer, noise)
    np.testing.assert_array_equal(buffer.get(buffer.ids()[-1]).data, noise(len(buffer) - 1))
    job.other = 0
    buffer.add(noise(0))


@pytest.mark.parametrize("episode", [1, 1000])
def test_rows_and_first_observations_are_refused_once_other_data_has_taken_their_room(job, episode):
    buffer = rb.ReplayBuffer(450, example=rb.Step(noise(0), 0, 0.0, noise(0), False))
    # The system counts rows, and the room for first observations, only once they are written.
    job.other, job.used = 60 * MILLION, lambda: 100_000 * (len(buffer) + len(buffer) // episode)
    job.fill_until_refused(
        buffer, lambda n: rb.Step(noise(n + n // episode), 0, 0.0, noise(n + n // episode + 1), False)
    )


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"compress": True, "shared": True}], ids=str)
def test_a_load_is_refused_before_it_outgrows_what_is_left_of_the_job(job, options, tmp_path):
    buffer = rb.ItemBuffer(300)
    buffer.extend(np.stack([noise(number) for number in range(300)]))
    buffer.save(tmp_path / "saved")
    del buffer
    # Here the group's counts lag, as they may: they do not move during the load.
    job.other, job.used = 75 * MILLION, lambda: 0
    with pytest.raises(ValueError, match="bytes of memory"):
        rb.load(tmp_path / "saved", **options)
    job.other = 40 * MILLION
    assert len(rb.load(tmp_path / "saved", **options)) == 300


@pytest.mark.parametrize("compress", [False, True])
def test_a_buffer_that_has_stopped_growing_is_never_refused_and_reads_no_file(job, compress):
    buffer, items = rb.ItemBuffer(100, compress=compress), np.stack([noise(number) for number in range(110)])
    buffer.extend(items)
    job.other, job.looks = 100 * MILLION, 0
    buffer.extend(items)
    assert buffer.num_added == 220 and job.looks == 0


@pytest.mark.parametrize(
    "files",
    [
        CROWDED["version 2"] | {"sys/fs/cgroup/memory.swap.max": 5 * MILLION},
        CROWDED["version 1"] | {"sys/fs/cgroup/memory/memory.memsw.limit_in_bytes": 105 * MILLION},
    ],
)
def test_only_the_swap_that_a_job_may_use_counts_as_spare(files, tmp_path, monkeypatch):
    for name, content in (files | {"proc/meminfo": "SwapFree: 9000000 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "_ROOT", str(tmp_path))
    assert memory.spare_memory() == 45 * MILLION

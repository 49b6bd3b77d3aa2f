"""The memory limit of a job's control group, on made-up /proc and /sys folders."""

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
    monkeypatch.setattr(memory, "Path", lambda path: tmp_path / path.lstrip("/"))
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
    monkeypatch.setattr(memory, "Path", lambda path: tmp_path / path.lstrip("/"))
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

"""Running code that might hang, crash or take all the memory, so that each shows as a failed test."""

import faulthandler
import os
import pickle
import resource
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

CAN_CAP_MEMORY = sys.platform == "linux"


@contextmanager
def memory_cap(nbytes=2 << 30):
    """Make an allocation fail once the process has grown by `nbytes`. Does nothing unless `CAN_CAP_MEMORY`."""
    if not CAN_CAP_MEMORY:
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_AS)
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + nbytes
    resource.setrlimit(resource.RLIMIT_AS, (min([cap, *(limit for limit in before if limit > 0)]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def run_limited(function, *args, cpu_seconds, **environment):
    """Call a test module's function in a new process under `memory_cap`, and return its result.

    The limit is on CPU time, which a busy machine does not use up. A process that sleeps gets ten times as long.
    """
    search = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", "from support.limits import _serve; _serve()"],
        input=pickle.dumps((function.__code__.co_filename, function.__name__, args, cpu_seconds)),
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(search)},
        capture_output=True,
        timeout=10 * cpu_seconds + 60,
    )
    ending = signal.Signals(-result.returncode).name if result.returncode < 0 else "an error"
    assert result.returncode == 0, f"ended by {ending}:\n{result.stderr.decode(errors='replace')[-4000:]}"
    return pickle.loads(result.stdout)


def _serve():
    file, name, args, cpu_seconds = pickle.load(sys.stdin.buffer)
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    function = runpy.run_path(file)[name]
    faulthandler.register(signal.SIGXCPU, chain=True)
    limit = int(sum(os.times()[:2])) + 1 + cpu_seconds
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit + 5))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with memory_cap():
        pickle.dump(function(*args), output)

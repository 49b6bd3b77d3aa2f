"""`make sanitize` runs the sanitized core, and notices the faults that it is there to notice."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from replaybank.host import calls

LIBRARY = os.environ.get("REPLAYBANK_SANITIZED")
pytestmark = pytest.mark.skipif(LIBRARY is None, reason="This is for `make sanitize`.")

# The faults are planted in the store's own bookkeeping, so that the real core commits them.
SCRIPT = """
import uncached_arrays
import numpy as np
import replaybank as rb
from replaybank.host.buffer import engine_of

buffer = rb.ItemBuffer(4, example=np.float32(0))
store = engine_of(buffer).store
{fault}
buffer.add(np.float32(1))
"""


def test_every_compiled_module_is_the_sanitized_one_and_numpy_caches_no_memory():
    compiled = {path.resolve() for path in Path(calls.__file__).parent.rglob("*.so")}
    assert Path(calls.__file__).resolve() in compiled
    for path in compiled:
        code = path.read_bytes()
        assert path.is_relative_to(LIBRARY) and b"__asan_report" in code and b"__ubsan_handle" in code, path
    assert np._core.multiarray.get_handler_name() == "uncached"


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("", None),
        ("store.cursors['slot'] = 4", "heap-buffer-overflow"),
        ("store.rows.__setstate__(np.zeros(3, np.uint8).__reduce__()[2])", "heap-use-after-free"),
        ("store.cursors['head'] = 2**63 - 1", "signed integer overflow"),
    ],
    ids=["no fault", "one row too far", "a small array that was freed", "an overflow"],
)
def test_a_planted_fault_ends_the_process_with_a_report(fault, report):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(fault=fault)], capture_output=True, text=True
    )
    if report is None:
        assert (result.returncode, result.stderr) == (0, "")
    else:
        assert result.returncode != 0 and report in result.stderr and "append_row" in result.stderr

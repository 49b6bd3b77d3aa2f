"""What importing the package loads, checked in a fresh interpreter."""

import subprocess
import sys

import replaybank as rb
import replaybank.jax as rbx

SCRIPT = """
import sys
import replaybank as rb

def loaded():
    return {"jax", "torch", "numba"} & sys.modules.keys()

assert not loaded(), loaded()
buffer = rb.ItemBuffer(4)
buffer.add(1.5)
buffer.sample(2)
assert loaded() <= {"numba"}, loaded()

import jax

assert jax.jit(lambda batch: batch.data.sum())(buffer.sample(2)) == 3
"""


def test_import_is_light_and_jax_loaded_later_still_knows_the_records():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_both_modules_give_the_same_records_and_options():
    for name in ["Step", "Batch", "Transitions", "Windows", "Uniform", "Prioritized", "Recent", "Hindsight"]:
        assert getattr(rbx, name) is getattr(rb, name)

"""What importing the package loads, checked in a fresh interpreter."""

import os
import shutil
import subprocess
import sys

import replaybank as rb
import replaybank.jax as rbx

SCRIPT = """
import sys
import replaybank as rb

def loaded():
    return {"jax", "torch"} & sys.modules.keys()

assert not loaded(), loaded()
buffer = rb.ItemBuffer(4)
buffer.add(1.5)
buffer.sample(2)
assert not loaded(), loaded()

import jax

assert jax.jit(lambda batch: batch.data.sum())(buffer.sample(2)) == 3
"""


def test_import_is_light_and_jax_loaded_later_still_knows_the_records():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_both_modules_give_the_same_records_and_options():
    for name in ["Step", "Batch", "Transitions", "Windows", "Uniform", "Prioritized", "Recent", "Hindsight"]:
        assert getattr(rbx, name) is getattr(rb, name)


def test_a_checkout_whose_core_is_not_built_says_what_to_run(tmp_path):
    shutil.copytree(rb.__path__[0], tmp_path / "replaybank", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    command, variables = (
        [sys.executable, "-c", "import replaybank"],
        os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])},
    )
    error = subprocess.run(command, env=variables, capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("ImportError") and str(tmp_path) in error and "pip install -e ." in error


def test_pytorch_without_ml_dtypes_names_the_extra():
    script = "import sys; sys.modules['ml_dtypes'] = None; import replaybank.torch"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs the 'torch' extra" in result.stderr

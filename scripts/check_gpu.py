"""Run the tests and benchmarks that need a real GPU: `python scripts/check_gpu.py [FOLDER FOR THE FIGURES]`.

It installs nothing. Use a Python that has CUDA builds of PyTorch and JAX, Cython, pytest-xdist and the test tools.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [
    "tensors/test_cuda.py",
    "tensors/test_module.py",
    "onpolicy/test_on_tensors.py",
    "buffers/test_steps.py",
]
ROWS = ["PyTorch: add", "PyTorch: 64 chunks", "PyTorch: compile", "PyTorch: rollout", "JAX: add 64 envs"]


def main() -> int:
    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. Run this with a Python that has a CUDA build of it.")
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src"), "REPLAYBANK_TEST_DEVICE": "cuda"}

    def run(*arguments: str) -> int:
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=variables).returncode

    if run("setup.py", "--quiet", "build_ext", "--inplace"):
        return 1
    failed = run("-m", "pytest", "--numprocesses", "8", *(f"tests/{name}" for name in TESTS))
    out = sys.argv[1] if len(sys.argv) > 1 else "out/bench-gpu"
    return run("-m", "benchmarks", "--device", "gpu", "--out", out, "--only", *ROWS) or failed


if __name__ == "__main__":
    sys.exit(main())

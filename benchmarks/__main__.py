"""The command line."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Row, run_row
from benchmarks.rows import all_rows


def choose_device(kind: str, frameworks: set[str]) -> str:
    """Make the frameworks use a device of this kind, and return its name. Raise `LookupError` if one has none."""
    if kind == "cpu":
        # Left alone, JAX takes a GPU if it finds one. It reads this when a row first imports it.
        os.environ["JAX_PLATFORMS"] = "cpu"
        return "CPU"
    if "torch" in frameworks:
        import torch

        if not torch.cuda.is_available():
            raise LookupError("PyTorch finds no GPU. Install a build for yours, or choose rows with --only.")
        if "jax" not in frameworks:
            return torch.cuda.get_device_name()
        # By default JAX takes three quarters of the GPU's memory, and keeps it through the PyTorch rows.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if jax.default_backend() != "gpu":
        raise LookupError('JAX finds no GPU. Install a build for yours, such as "jax[cuda12]".')
    return jax.devices()[0].device_kind


def main(argv: Sequence[str] | None = None, rows: Sequence[Row] | None = None) -> int:
    """Run the chosen rows. Returns 1 if any failed or, with `--strict`, missed its target."""
    rows = all_rows() if rows is None else rows
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time replaybank and its peers."
    )
    several = {"action": "extend", "nargs": "+", "default": []}
    parser.add_argument("--only", metavar="TEXT", help="rows whose name holds any of these texts", **several)
    parser.add_argument(
        "--group", choices=sorted({row.group for row in rows}), help="default: all", **several
    )
    parser.add_argument("--list", action="store_true", help="name the rows and run nothing")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the rows work")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="for JAX and PyTorch rows")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a missed target too")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="default: %(default)s")
    args = parser.parse_args(argv)

    chosen = [
        row
        for row in rows
        if (not args.group or row.group in args.group)
        and (not args.only or any(text.lower() in row.name.lower() for text in args.only))
    ]
    if not chosen:
        parser.error("no row matches. --list names them all.")
    if args.list:
        for row in chosen:
            print(f"{row.group:12}{row.name:72}{report.target(row)}".rstrip())
        return 0

    chosen = [row for row in chosen if args.device == "gpu" or not row.gpu_only]
    if not chosen:
        parser.error("the chosen rows need --device gpu.")
    try:
        device = choose_device(args.device, {row.framework for row in chosen})
    except LookupError as error:
        parser.error(f"--device gpu: {error}")

    results = []
    for number, row in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {row.name}", flush=True)
        results.append(run_row(row, quick=args.quick, device=args.device))
        print(report.details(results[-1]), flush=True)
    print(f"\n{report.summary(results, args.quick)}\n")
    for path in report.write(results, report.machine(device), args.quick, args.out):
        print(f"Wrote {path}")
    return int(any(result.error or (args.strict and result.holds is False) for result in results))


if __name__ == "__main__":
    sys.exit(main())

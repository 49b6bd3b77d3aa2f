"""Keeping a save from replacing a checkpoint's 64-bit values by the 32-bit ones that JAX made of them."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.checkpoint.files import CheckpointError
from replaybank.checkpoint.manifest import Description
from replaybank.checkpoint.reading import Checkpoint
from replaybank.checkpoint.structure import NARROWED
from replaybank.core.leaves import Field


def refuse_rounding(folder: Path, old: Description, new: Description) -> None:
    """Refuse to replace `old` by a JAX buffer that could have been loaded from it, if that load changed a value."""
    is_from_jax = new.generator is None
    if not is_from_jax or old.layout is None or new.layout is None or old.kind != new.kind:
        return
    if [field.shape for field in old.layout.fields] != [field.shape for field in new.layout.fields]:
        return
    narrowed = {
        wide.dtype: narrow.dtype
        for wide, narrow in zip(old.layout.fields, new.layout.fields, strict=True)
        if NARROWED.get(wide.dtype.name) == narrow.dtype.name
    }
    if not narrowed:
        return
    records = old.records
    payload = [(old.layout.fields[number], at) for number, at in records.payload.items()]

    def check(rows: np.ndarray, columns: list[tuple[Field, int]]) -> None:
        for field, at in columns:
            if field.dtype in narrowed:
                values = blocks.column(rows, field, at)
                with np.errstate(all="ignore"):
                    kept = np.array_equal(values, values.astype(narrowed[field.dtype]), equal_nan=True)
                if not kept:
                    raise ValueError(
                        f"{folder}: expected to keep the {field.dtype} values of {field.path} that this checkpoint "
                        f"holds, got a buffer that has them rounded to {narrowed[field.dtype]}. It was left alone: "
                        "save to another path, or set jax_enable_x64 before the load."
                    )

    def visit(_: np.ndarray, rows: np.ndarray, wholes: np.ndarray) -> None:
        check(rows, payload + records.frames)
        check(wholes, records.wholes)

    with suppress(CheckpointError):  # A damaged checkpoint has no values to keep, and the save repairs it.
        Checkpoint(folder, None, None, cut=False).pour(records.splitting(visit), None, 1)

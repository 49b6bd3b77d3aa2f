"""One table for each field. Fields that shared a table would have to be joined for a write and split after a read."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from replaybank.core.leaves import Field, Shape
from replaybank.device.backend import Tables
from replaybank.torch.backend import TorchBackend
from replaybank.torch.dtypes import INTEGERS, torch_dtype

# Other dtypes are kept as integers of their size. PyTorch cannot scatter some, such as uint32 and the float8s, and
# compiled code takes 16-bit floats through float32, which changes the bits of a NaN.
_KEPT_AS_THEY_ARE = (torch.bool, torch.uint8, torch.float32, torch.float64, torch.complex64, torch.complex128)


class Packing:
    """See `device.backend.Packing`. After its row of zeros, a table has one that takes the writes to `NOWHERE`."""

    INDEX: ClassVar[np.dtype] = np.dtype(np.int64)
    FLAGS: ClassVar[np.dtype] = np.dtype(np.uint8)

    def __init__(self, fields: Sequence[Field], groups: Sequence[Any]) -> None:
        self.groups = list(groups)
        self._shapes = [field.shape for field in fields]
        self._dtypes = [torch_dtype(field.path, field.dtype) for field in fields]
        self._stored = list(map(stored_dtype, self._dtypes))

    def tables(self, xp: TorchBackend, rows: int) -> Tables:
        return tuple(self.blank_rows(xp, table, (rows + 2,)) for table in range(len(self.groups)))

    def blank_rows(self, xp: TorchBackend, table: int, lead: Shape) -> Tensor:
        return xp.table(lead + self._shapes[table], self._stored[table])

    def pack(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        return list(map(_as, arrays, self._stored))

    def read(
        self, xp: TorchBackend, tables: Tables, numbers: Sequence[int], index: Tensor, runs: bool
    ) -> list[Tensor]:
        return [_as(xp.take(tables[number], index), self._dtypes[number]) for number in numbers]

    def write(self, xp: TorchBackend, tables: Tables, index: Tensor, arrays: dict[int, Tensor]) -> Tables:
        for number, array in arrays.items():
            xp.put(tables[number], index, _as(array, self._stored[number]))
        return tables


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _KEPT_AS_THEY_ARE else INTEGERS[dtype.itemsize]


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)

from typing import Any

import numpy as np

def backward_pass(
    arrays: list[Any], gamma: float, trace_decay: float, clips: tuple[float, float, float] | None = None
) -> tuple[np.ndarray, np.ndarray] | None: ...

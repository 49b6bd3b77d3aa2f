"""Copies from a prefetch thread to a CUDA device, which run beside the learner's kernels."""

import ctypes
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from replaybank.host.prefetch import PrefetchThread

_CAPTURE_MODE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED in cuda.h
# Each prefetch thread keeps its streams, since the allocator reuses memory only on the stream that had it.
_STREAMS = threading.local()


def _stream_on(device: torch.device) -> torch.cuda.Stream:
    streams: dict[Any, torch.cuda.Stream] = vars(_STREAMS)
    index = torch.cuda.current_device() if device.index is None else device.index
    if index not in streams:
        torch.cuda.init()
        _ignore_other_threads_captures()
        # PyTorch hands out the streams of a small pool in turn. Those of high priority are a pool apart from
        # the stream on which graphs are captured.
        streams[index] = torch.cuda.Stream(index, priority=-1)
    return streams[index]


def copy_beside_learner(
    tensors: Sequence[torch.Tensor], device: torch.device, thread: PrefetchThread
) -> list[torch.Tensor]:
    """Move tensors to a CUDA device, from within `thread`. The results are ready for use on any stream.

    Those in the computer's memory are copied on a stream of the thread's own, so the copy does not queue behind the
    learner's work. The thread waits for it, without the GIL, so the learner's stream never has to.
    """
    stream = _stream_on(device)
    with torch.cuda.stream(stream):
        copies = {
            number: tensor.pin_memory().to(device, non_blocking=True)
            for number, tensor in enumerate(tensors)
            if tensor.is_cpu
        }
    stream.synchronize()

    def mark_in_use() -> None:
        # Otherwise a freed batch's memory could get the next copy while queued kernels have yet to read it.
        user = torch.cuda.current_stream(stream.device)
        for copy in copies.values():
            copy.record_stream(user)

    mark_in_use()  # The rest of the sampling function may compute with them.
    thread.on_delivery.append(mark_in_use)
    return [
        copies[number] if number in copies else tensor.to(device) for number, tensor in enumerate(tensors)
    ]


def _ignore_other_threads_captures() -> None:
    """Let this thread allocate and wait while another captures a CUDA graph.

    By default, either would fail and spoil the capture. PyTorch has no call for the driver's switch.
    """
    if torch.version.hip:  # ROCm also calls its devices "cuda", and has another driver.
        return
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    if status := driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))):
        raise RuntimeError(f"CUDA refused to set the prefetch thread's capture mode, with error {status}.")
